"""An MTP head's tensors as checkpoints hold them, and as the model does: by Qwen's names, experts stacked."""

import re
from collections.abc import Mapping

import torch
from torch import Tensor

from draftsmith.errors import UserError
from draftsmith.models.mtp.families import Family

EXPERTS = "layers.0.mlp.experts."
GLM_NAMES = {
    "pre_fc_norm_embedding.": "enorm.",
    "pre_fc_norm_hidden.": "hnorm.",
    "fc.": "eh_proj.",
    "norm.": "shared_head.norm.",
    "layers.0.mlp.shared_expert.": "mlp.shared_experts.",
    "layers.0.": "",
}


def _prefixes(family: Family, target_layers: int) -> list[tuple[str, str]]:
    """Ours and the checkpoint's. The first that fits a name applies."""
    names = {"": ""} if family.is_qwen else GLM_NAMES
    return [(own, family.prefix(target_layers) + stored) for own, stored in names.items()]


def _renamed(name: str, prefixes: list[tuple[str, str]]) -> str:
    return next(new + name.removeprefix(old) for old, new in prefixes if name.startswith(old))


def to_own(family: Family, target_layers: int, stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    prefixes = [(theirs, own) for own, theirs in _prefixes(family, target_layers)]
    tensors: dict[str, Tensor] = {}
    by_expert: dict[str, dict[int, Tensor]] = {}
    for stored_name, tensor in stored.items():
        name = _renamed(stored_name, prefixes)
        if match := re.fullmatch(rf"{re.escape(EXPERTS)}(\d+)\.(.+)", name):
            by_expert.setdefault(EXPERTS + match[2], {})[int(match[1])] = tensor
        elif name == f"{EXPERTS}gate_up_proj":
            gate, up = tensor.tensor_split(2, -2)
            tensors |= {f"{EXPERTS}gate_proj.weight": gate, f"{EXPERTS}up_proj.weight": up}
        else:
            tensors[f"{name}.weight" if name == f"{EXPERTS}down_proj" else name] = tensor
    for name, parts in by_expert.items():
        if max(parts) >= len(parts) or len({part.shape for part in parts.values()}) > 1:
            raise UserError(f"Some of its experts lack {name.removeprefix(EXPERTS)}, or differ in its shape.")
        tensors[name] = torch.stack([parts[index] for index in range(len(parts))])
    return tensors


def to_stored(
    family: Family, target_layers: int, tensors: Mapping[str, Tensor], as_stacks: bool
) -> dict[str, Tensor]:
    parts = {name: tensor for name, tensor in tensors.items() if not name.startswith(EXPERTS)}
    if as_stacks:
        gate, up, down = (tensors[f"{EXPERTS}{part}_proj.weight"] for part in ("gate", "up", "down"))
        parts |= {f"{EXPERTS}gate_up_proj": torch.cat([gate, up], 1), f"{EXPERTS}down_proj": down}
    else:
        for name in tensors.keys() - parts.keys():
            ending = name.removeprefix(EXPERTS)
            parts |= {f"{EXPERTS}{index}.{ending}": part.clone() for index, part in enumerate(tensors[name])}
    prefixes = _prefixes(family, target_layers)
    return {_renamed(name, prefixes): tensor for name, tensor in parts.items()}
