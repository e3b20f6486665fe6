"""Rewrite a published draft in the portable layout, reading none of the target's layers."""

from collections.abc import Sequence
from pathlib import Path

from draftsmith.errors import UserError
from draftsmith.formats.card import is_hub_id
from draftsmith.formats.read import Checkpoint, drop_shared, read_draft
from draftsmith.formats.write import check_destination, write_draft
from draftsmith.models.config import DraftConfig
from draftsmith.recipe.schema import TargetSection
from draftsmith.target.embedding_and_head import load_embedding_and_head
from draftsmith.target.info import read_target


def convert(
    source: str, out: str | Path, target_section: TargetSection, aux_layers: Sequence[int] | None = None
) -> DraftConfig:
    """The weights keep their dtype. Returns the config of the draft as written."""
    check_destination(Path(out))
    target = read_target(target_section)
    checkpoint = without_copies(read_draft(source, target, aux_layers), target_section)
    facts = {"Converted from": source} if is_hub_id(source) else {}
    write_draft(
        out, checkpoint.config, checkpoint.tensors, target, facts, checkpoint.dtype, checkpoint.made_for
    )
    return checkpoint.config


def without_copies(checkpoint: Checkpoint, section: TargetSection) -> Checkpoint:
    """Published drafts often ship the target's embedding or head, which then are not the draft's own."""
    config = checkpoint.config
    if not (config.own_embedding or (config.own_head and not config.is_pruned)):
        return checkpoint
    try:
        teacher = load_embedding_and_head(section.model_copy(update={"dtype": "float32"}), "cpu").teacher
    except UserError:  # the target has no unquantised embedding and head in safetensors to compare with
        return checkpoint
    return drop_shared(checkpoint, teacher)
