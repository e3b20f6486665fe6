"""Tensor names across layouts, and the check that a set of tensors is exactly the draft of a config."""

import re
from collections.abc import Mapping

import torch
from torch import Tensor

from draftsmith.errors import UserError
from draftsmith.models.config import DraftConfig
from draftsmith.models.registry import tensor_shapes

RENAMES = {
    r"^(draft_model\.|model\.|logit_head\.)+": "",
    r"^final_norm\.": "norm.",
}
NOT_WEIGHTS = re.compile(r"rotary_emb\.inv_freq$|^verifier_(norm|lm_head)\.weight$")
FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


def to_own_names(kind: type[DraftConfig], stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for stored_name, tensor in stored.items():
        name = stored_name
        for pattern, replacement in (RENAMES | kind.tensor_renames).items():
            name = re.sub(pattern, replacement, name)
        if name in tensors and not torch.equal(tensors[name], tensor):
            raise UserError(f"It has two different tensors for {name}; one is {stored_name!r}.")
        if not NOT_WEIGHTS.search(name):
            tensors[name] = tensor
    return tensors


def to_portable_names(config: DraftConfig, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    stored = dict(tensors)
    if config.is_pruned:
        stored["t2d"] = _kept_mask(config, tensors["d2t"])
    return config.stored_tensors(stored)


def drop_redundant(config: DraftConfig, tensors: dict[str, Tensor]) -> None:
    """Remove `t2d`, which only repeats `d2t`, and a `d2t` that maps every token to itself."""
    mask, offsets = tensors.pop("t2d", None), tensors.get("d2t")
    if offsets is None or offsets.shape != (config.draft_vocab_size,):
        return
    if not config.is_pruned and not offsets.any():
        del tensors["d2t"]
    elif mask is not None and not torch.equal(mask.bool(), _kept_mask(config, offsets)):
        raise UserError("d2t and t2d keep different tokens, so its vocabulary map is unset or damaged.")


def check_tensors(config: DraftConfig, tensors: Mapping[str, Tensor]) -> None:
    shapes = {name: tuple(shape) for name, shape in tensor_shapes(config).items()}
    problems = {
        "Missing": [name for name in shapes if name not in tensors],
        "Unknown": [repr(name) for name in tensors if name not in shapes],
        "Misshapen": [
            f"{name} is {list(tensors[name].shape)}, not {list(shape)}"
            for name, shape in shapes.items()
            if name in tensors and tensors[name].shape != shape
        ],
    }
    if any(problems.values()):
        found = " ".join(f"{kind}: {_first_few(names)}." for kind, names in problems.items() if names)
        raise UserError(
            f"Its tensors are not those of the {config.algorithm} draft that its config describes. {found}"
        )
    for name, tensor in tensors.items():
        if name == "d2t":
            _kept_mask(config, tensor)
        elif tensor.dtype not in FLOATS:
            raise UserError(f"{name} is {tensor.dtype}. Quantised drafts are not read; use the original.")
        elif not all(extreme.isfinite() for extreme in tensor.aminmax()):
            raise UserError(f"{name} holds NaN or infinite values.")


def _kept_mask(config: DraftConfig, offsets: Tensor) -> Tensor:
    """[vocab] True for the target tokens in the draft's head. Row j of the head is token j + offsets[j]."""
    if offsets.dtype not in (torch.int32, torch.int64):
        raise UserError(f"d2t is {offsets.dtype}, not integers, so its offsets may have been rounded.")
    kept = offsets.cpu() + torch.arange(len(offsets))
    if kept[0] < 0 or kept[-1] >= config.vocab_size or (kept.diff() <= 0).any():
        raise UserError(f"d2t must hold offsets that give ascending token ids below {config.vocab_size}.")
    return torch.zeros(config.vocab_size, dtype=torch.bool).index_fill_(0, kept, True)


def _first_few(names: list[str], limit: int = 6) -> str:
    return "; ".join(names[:limit]) + (f"; and {len(names) - limit} more" if len(names) > limit else "")
