"""Draft checkpoints on disk: every published layout in, the layouts that the engines serve out."""

from draftsmith.engines.support import min_versions, serve_commands, serve_notes, serving_problems
from draftsmith.formats.conversion import convert, without_copies
from draftsmith.formats.read import Checkpoint, load_draft, read_draft
from draftsmith.formats.translate import read_config
from draftsmith.formats.write import write_draft

__all__ = [
    "Checkpoint",
    "convert",
    "load_draft",
    "min_versions",
    "read_config",
    "read_draft",
    "serve_commands",
    "serve_notes",
    "serving_problems",
    "without_copies",
    "write_draft",
]
