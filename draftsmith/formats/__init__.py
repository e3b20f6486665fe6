"""Draft checkpoints on disk: every published layout in, the layouts that the engines serve out."""

from draftsmith.formats.conversion import convert, without_copies
from draftsmith.formats.read import Checkpoint, load_draft, read_draft
from draftsmith.formats.write import write_draft

__all__ = ["Checkpoint", "convert", "load_draft", "read_draft", "without_copies", "write_draft"]
