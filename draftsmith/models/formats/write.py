"""Export a draft: write it aside, read it back, and only then move it into place."""

import hashlib
import io
import json
import shutil
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from draftsmith.errors import UserError
from draftsmith.files import flush, move_into_place
from draftsmith.models.config import DraftConfig
from draftsmith.models.formats.card import model_card
from draftsmith.models.formats.files import CONFIG, MASK_EMBEDDING, WEIGHTS, read_json
from draftsmith.models.formats.portable import portable_config
from draftsmith.models.formats.read import read_draft
from draftsmith.models.formats.tensors import check_tensors, to_portable_names
from draftsmith.spec import TargetInfo

CARD = "README.md"
CARD_DIGEST = "draftsmith_card_sha256"  # in the weights' metadata, where it also marks them as an export

# By prefix, the fields of a DraftConfig that only some algorithms read.
BLOCK_DRAFTS = ("dflash", "dflash2", "dspark")
READERS = {
    ("fc_norm", "norm_output", "norm_before_"): ("eagle3",),
    ("mask_token_id", "sample_from_anchor", "causal"): BLOCK_DRAFTS,
    ("markov_", "confidence_"): ("dspark",),
    ("conv_", "selector_"): ("dflash2",),
}


def write_draft(
    folder: str | Path,
    config: DraftConfig,
    tensors: Mapping[str, Tensor],
    target: TargetInfo,
    facts: Mapping[str, object] | None = None,
    dtype: torch.dtype = torch.bfloat16,
) -> None:
    """Write `tensors`, a draft's `state_dict()`, ready to serve. `facts` are rows for the model card."""
    folder = Path(folder)
    check_destination(folder)
    tensors = {
        name: tensor.detach().to("cpu", dtype if tensor.is_floating_point() else torch.int64, copy=True)
        for name, tensor in tensors.items()
    }
    try:
        check_tensors(config, tensors)
        folder.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".export-", dir=folder if folder.exists() else folder.parent) as aside:
            staged = Path(aside) / "draft"
            _write_files(staged, config, tensors, target, facts or {}, dtype)
            _check_same(config, read_draft(str(staged), target).config)
            if folder.exists():
                _replace_files(staged, folder)
            else:
                move_into_place(staged, folder)
    except (UserError, OSError, SafetensorError) as error:
        raise UserError(f"Cannot export the draft to {folder}. {error}") from None


def check_destination(folder: Path) -> None:
    """Refuse a folder that holds a model other than an earlier export."""
    if folder.exists() and not folder.is_dir():
        raise UserError(f"Cannot export the draft to {folder}: that is a file. Choose another folder.")
    ours = {WEIGHTS, MASK_EMBEDDING} if _card_digest(folder) else set()
    if (folder / CONFIG).exists() and "draftsmith" in read_json(folder / CONFIG):
        ours.add(CONFIG)
    # An engine reads every safetensors file in the folder, whatever its name.
    for pattern in (CONFIG, MASK_EMBEDDING, "*.safetensors", "pytorch_model*.bin"):
        for path in folder.glob(pattern):
            if path.name not in ours:
                raise UserError(
                    f"{path} is not from an export by Draftsmith. Move it, or choose another folder."
                )


def _write_files(
    folder: Path,
    config: DraftConfig,
    tensors: dict[str, Tensor],
    target: TargetInfo,
    facts: Mapping[str, object],
    dtype: torch.dtype,
) -> None:
    folder.mkdir()
    parameters = sum(tensor.numel() for tensor in tensors.values() if tensor.is_floating_point())
    (folder / CARD).write_text(model_card(config, target, parameters, facts), encoding="utf-8")
    (folder / CONFIG).write_text(json.dumps(portable_config(config, target, dtype), indent=2) + "\n")
    stored = {name: tensor.contiguous() for name, tensor in to_portable_names(config, tensors).items()}
    if config.own_mask_embedding:
        saved = {"embedding": stored.pop("mask_embedding"), "mask_token_id": config.mask_token_id}
        torch.save(saved, content := io.BytesIO())  # given a path, torch would not say that the disk is full
        (folder / MASK_EMBEDDING).write_bytes(content.getvalue())
    save_file(stored, folder / WEIGHTS, metadata={"format": "pt", CARD_DIGEST: _digest(folder / CARD)})
    shutil.copymode(folder / CONFIG, folder / WEIGHTS)  # safetensors ignores the umask


def _check_same(config: DraftConfig, read_back: DraftConfig) -> None:
    unread = tuple(
        name for names, readers in READERS.items() if config.algorithm not in readers for name in names
    )
    written, found = asdict(config), asdict(read_back)
    # Reading spells out RoPE's defaults and raises the position limit to the target's.
    written["rope"] = {key: config.rope.get(key, value) for key, value in read_back.rope.items()}
    written["max_positions"] = max(config.max_positions, read_back.max_positions)
    for name, value in written.items():
        if found[name] != value and not name.startswith(unread):
            raise UserError(f"Its layout cannot hold {name}={value}: that reads back as {found[name]}.")


def _replace_files(staged: Path, folder: Path) -> None:
    """Other files stay, as does a card that was edited. New weights never lie beside an old config."""
    card, config = folder / CARD, folder / CONFIG
    for path in staged.iterdir():  # a full disk may show only now, and must before anything old has gone
        flush(path)
    if card.exists() and _digest(card) != _card_digest(folder):
        (staged / CARD).unlink()
    if config.exists() and config.read_bytes() != (staged / CONFIG).read_bytes():
        config.unlink()
    if not (staged / MASK_EMBEDDING).exists():
        (folder / MASK_EMBEDDING).unlink(missing_ok=True)
    for name in (WEIGHTS, MASK_EMBEDDING, CARD, CONFIG):
        if (staged / name).exists():
            move_into_place(staged / name, folder / name)


def _card_digest(folder: Path) -> str | None:
    try:
        with safe_open(folder / WEIGHTS, "pt") as weights:
            return (weights.metadata() or {}).get(CARD_DIGEST)
    except (OSError, SafetensorError):
        return None


def _digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()
