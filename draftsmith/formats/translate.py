"""From the config.json of any published layout to a DraftConfig."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from draftsmith import wording
from draftsmith.errors import UserError
from draftsmith.formats.keys import read_keys
from draftsmith.formats.positions import read_rope, read_windows
from draftsmith.formats.shipped import find_shipped
from draftsmith.models.checkpoint_keys import CheckpointKeys, stated_or
from draftsmith.models.config import DraftConfig
from draftsmith.models.resolve import default_aux_layers
from draftsmith.target.info import TargetInfo

logger = logging.getLogger(__name__)


def check_config(config_json: dict[str, Any], target: TargetInfo) -> tuple[type[DraftConfig], CheckpointKeys]:
    """Refuse a draft of another kind, or one for another target."""
    kind, keys = read_keys(config_json)
    for what, theirs, ours in (
        ("hidden size", keys.target_hidden_size or keys.hidden_size, target.hidden_size),
        ("vocabulary size", keys.vocab_size, target.vocab_size),
        ("layer count", keys.target_num_hidden_layers or keys.num_target_layers, target.layers),
    ):
        if theirs not in (None, ours):
            raise UserError(f"It was made for another target, of {what} {theirs}; {target.name} has {ours}.")
    if (keys.draft_vocab_size or 0) > keys.vocab_size:
        raise UserError(f"draft_vocab_size, {keys.draft_vocab_size}, exceeds vocab_size, {keys.vocab_size}.")
    return kind, keys


def read_config(
    config_json: dict[str, Any],
    target: TargetInfo,
    aux_layers: Sequence[int] | None = None,
    tensors: Mapping[str, Tensor] | None = None,
) -> DraftConfig:
    """`aux_layers` overrides the checkpoint's. `tensors` settle what the config leaves unsaid."""
    if shipped := find_shipped(config_json, target):
        return shipped
    kind, keys = check_config(config_json, target)
    tensors = tensors or {}
    draft_vocab_size = keys.draft_vocab_size or keys.vocab_size
    needs_head = (
        draft_vocab_size < keys.vocab_size or keys.hidden_size != target.hidden_size or keys.has_own_lm_head
    )
    head_dim = keys.head_dim or (
        128 if keys.model_type == "qwen3" else keys.hidden_size // keys.num_attention_heads
    )
    kv_heads = keys.num_key_value_heads or keys.num_attention_heads
    if not head_dim or head_dim % 2 or keys.num_attention_heads % kv_heads:
        raise UserError(
            f"Its config gives {keys.num_attention_heads} heads of {head_dim} channels over {kv_heads} key "
            "heads. The channels must be even, and the key heads must divide the heads."
        )
    windows = read_windows(keys)
    return kind.from_checkpoint(
        keys,
        tensors,
        target_layers=target.layers,
        target_hidden_size=target.hidden_size,
        aux_layers=_aux_layers(keys, kind, target, aux_layers, tensors),
        vocab_size=keys.vocab_size,
        draft_vocab_size=draft_vocab_size,
        hidden_size=keys.hidden_size,
        intermediate_size=keys.intermediate_size,
        heads=keys.num_attention_heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        norm_eps=keys.rms_norm_eps,
        rope=read_rope(keys, windows, head_dim),
        max_positions=max(keys.max_position_embeddings, target.setting("max_position_embeddings", 0)),
        windows=windows,
        attention_bias=keys.attention_bias,
        interleaved_rope=not stated_or(keys.rope_is_neox_style, keys.is_neox_style),
        own_head=needs_head or "lm_head.weight" in tensors,
        own_embedding=keys.hidden_size != target.hidden_size or "embed_tokens.weight" in tensors,
    )


def _aux_layers(
    keys: CheckpointKeys,
    kind: type[DraftConfig],
    target: TargetInfo,
    requested: Sequence[int] | None,
    tensors: Mapping[str, Tensor],
) -> tuple[int, ...]:
    # Trainers write the lists of outputs, so those come first. The others may have been added for an engine.
    lists = [[layer + 1 for layer in ids] for ids in keys.layer_outputs.values()]
    lists += keys.layer_boundaries.values()
    stated = [tuple(sorted(layers)) for layers in (requested, *lists) if layers]

    if "fc.weight" in tensors:  # every published layout has this name for the matrix that reads them
        count = tensors["fc.weight"].numel() // (keys.hidden_size * target.hidden_size)
    elif keys.target_num_hidden_layers:  # TorchSpec, where `num_target_layers` counts the aux layers
        count = keys.num_target_layers or 0
    else:
        count = len(stated[-1]) if stated else keys.num_aux_hidden_states or 0
    usual_count = kind.defaults.aux_states or keys.num_hidden_layers
    layers = stated[0] if stated else _engines_default(keys, kind, target, count or usual_count)

    origin = "draft.aux_layers" if requested else "its list of target layers"
    if count and len(layers) != count:
        read = wording.count(count, "target layer")
        raise UserError(f"fc.weight reads {read}, but {origin} has {len(layers)}: {list(layers)}.")
    if len(set(layers)) < len(layers) or layers[0] < 1 or layers[-1] >= target.layers:
        raise UserError(
            f"{origin} is {list(layers)}, but the aux layers of {target.name} must be distinct and "
            f"from 1 to {target.layers - 1}. Is it another target's draft?"
        )
    for other in set(stated) - {layers}:
        logger.warning("Using aux layers %s, though the draft's config also lists %s.", layers, other)
    return layers


def _engines_default(
    keys: CheckpointKeys, kind: type[DraftConfig], target: TargetInfo, count: int
) -> tuple[int, ...]:
    """What an engine reads for a draft that lists no layers. Anything else would be a guess."""
    layers, remedy = default_aux_layers(kind, target.layers, count), kind.layers_key
    if not (engines := kind.engines_with_default_layers(target.layers, count, keys.num_hidden_layers)):
        raise UserError(
            f"It lists no target layers, and no engine has a default for {count} of this target's "
            f"{target.layers} layers. Add {remedy} to its config.json, in a local copy if it is on the Hub."
        )
    logger.warning(
        "The draft lists no target layers, so it reads the hidden states entering layers %s, the default in "
        "%s. If it was trained on others, add %s to its config.json.",
        list(layers),
        engines,
        remedy,
    )
    return layers
