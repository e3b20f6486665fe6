"""Rewrite a published draft in the portable layout, reading none of the target's layers."""

from collections.abc import Sequence
from pathlib import Path

from draftsmith.ends import load_ends
from draftsmith.errors import UserError
from draftsmith.models.config import DraftConfig
from draftsmith.models.formats.read import drop_shared, read_draft
from draftsmith.models.formats.write import check_destination, write_draft
from draftsmith.recipe import TargetSection
from draftsmith.spec import read_target
from draftsmith.teacher import Teacher


def convert(
    source: str, out: str | Path, target_section: TargetSection, aux_layers: Sequence[int] | None = None
) -> DraftConfig:
    """The weights keep their dtype. Returns the config of the draft as written."""
    check_destination(Path(out))
    target = read_target(target_section)
    checkpoint = read_draft(source, target, aux_layers)
    config = checkpoint.config
    has_tables = config.own_embedding or (config.own_head and not config.is_pruned)
    if has_tables and (teacher := _teacher(target_section)):
        checkpoint = drop_shared(checkpoint, teacher.embedding, teacher.head)
    dtype = checkpoint.tensors["fc.weight"].dtype
    write_draft(out, checkpoint.config, checkpoint.tensors, target, {"Converted from": source}, dtype)
    return checkpoint.config


def _teacher(section: TargetSection) -> Teacher | None:
    """None if the target has no plain tables in safetensors; the draft then keeps its own."""
    try:
        return load_ends(section.model_copy(update={"dtype": "float32"}), "cpu").teacher
    except UserError:
        return None
