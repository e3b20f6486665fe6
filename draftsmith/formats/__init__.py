"""Draft checkpoints on disk: every published layout in, the layouts that the engines serve out."""

from draftsmith.formats.read import Checkpoint, load_draft, read_draft, read_targets_own, without_copies
from draftsmith.formats.write import convert, write_draft

__all__ = [
    "Checkpoint",
    "convert",
    "load_draft",
    "read_draft",
    "read_targets_own",
    "without_copies",
    "write_draft",
]
