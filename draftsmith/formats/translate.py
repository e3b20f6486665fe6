"""From the config.json of any published layout to a DraftConfig."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from draftsmith.errors import UserError
from draftsmith.formats.keys import Keys, read_keys
from draftsmith.formats.positions import read_rope, read_windows
from draftsmith.models.config import DraftConfig
from draftsmith.models.resolve import default_aux_layers
from draftsmith.recipe.schema import Algorithm
from draftsmith.target.info import TargetInfo

logger = logging.getLogger(__name__)

EAGLE3_DEPTH = 7
QWEN3_EAGLE3 = ("Qwen3Eagle3Model", "Eagle3Qwen3ForCausalLM")
ARCHITECTURES: dict[str, Algorithm] = {
    "LlamaForCausalLM": "eagle3",
    "LlamaForCausalLMEagle3": "eagle3",
    "Eagle3LlamaForCausalLM": "eagle3",
    **dict.fromkeys(QWEN3_EAGLE3, "eagle3"),
    "DFlashDraftModel": "dflash",
    "DFlash2DraftModel": "dflash2",
    "DSparkDraftModel": "dspark",
    "Qwen3DSparkModel": "dspark",
}


def check_config(config_json: dict[str, Any], target: TargetInfo) -> Keys:
    """Refuse a draft of another kind, or one for another target."""
    keys = read_keys(config_json)
    _layout(keys)
    _check_target(keys, target)
    return keys


def read_config(
    config_json: dict[str, Any],
    target: TargetInfo,
    aux_layers: Sequence[int] | None = None,
    tensors: Mapping[str, Tensor] | None = None,
) -> DraftConfig:
    """`aux_layers` overrides the checkpoint's. `tensors` settle what the config leaves unsaid."""
    keys = check_config(config_json, target)
    layout = _layout(keys)
    algorithm = layout
    if layout == "dspark" and keys.markov_rank == 0:
        algorithm = "dflash"
    elif layout == "dflash" and keys.conv_kernel_size:
        algorithm = "dflash2"

    draft_vocab_size = keys.draft_vocab_size or keys.vocab_size
    needs_head = (
        draft_vocab_size < keys.vocab_size or keys.hidden_size != target.hidden_size or keys.has_own_lm_head
    )
    # SGLang leaves Eagle3's head uninitialised if the config has a draft vocabulary and the weights lack it.
    has_head = (
        "lm_head.weight" in tensors if tensors else algorithm == "eagle3" and bool(keys.draft_vocab_size)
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
    is_neox = keys.is_neox_style or algorithm == "eagle3"
    return DraftConfig(
        algorithm=algorithm,
        target_layers=target.layers,
        target_hidden_size=target.hidden_size,
        aux_layers=_aux_layers(keys, algorithm, target, aux_layers, tensors or {}),
        vocab_size=keys.vocab_size,
        draft_vocab_size=draft_vocab_size,
        width=keys.hidden_size,
        intermediate_size=keys.intermediate_size,
        heads=keys.num_attention_heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        norm_eps=keys.rms_norm_eps,
        rope=read_rope(keys, windows, head_dim),
        max_positions=max(keys.max_position_embeddings, getattr(target.config, "max_position_embeddings", 0)),
        windows=windows,
        attention_bias=keys.attention_bias,
        interleaved_rope=not (is_neox if keys.rope_is_neox_style is None else keys.rope_is_neox_style),
        own_head=needs_head or has_head,
        own_embedding=keys.hidden_size != target.hidden_size or "embed_tokens.weight" in (tensors or {}),
        **(_eagle3(keys) if algorithm == "eagle3" else _block(keys, layout, windows)),
        **(_dspark(keys, tensors or {}) if algorithm == "dspark" else {}),
        **(_dflash2(keys) if algorithm == "dflash2" else {}),
    )


def _layout(keys: Keys) -> Algorithm:
    """The algorithm whose conventions the keys follow."""
    for algorithm in ARCHITECTURES.values():
        if keys.speculators_model_type == algorithm:
            return algorithm
    name = keys.speculators_model_type or next(iter(keys.architectures), "")
    if name not in ARCHITECTURES:
        raise UserError(f"Its architecture, {name!r}, is none of Eagle3, DFlash, DFlash2 and DSpark.")
    if name == "LlamaForCausalLM" and keys.num_hidden_layers > 1 and not keys.draft_vocab_size:
        raise UserError("It is a whole language model, not a draft.")
    return "dspark" if ARCHITECTURES[name] == "dflash" and keys.markov_rank else ARCHITECTURES[name]


def _check_target(keys: Keys, target: TargetInfo) -> None:
    for what, theirs, ours in (
        ("hidden size", keys.target_hidden_size or keys.hidden_size, target.hidden_size),
        ("vocabulary size", keys.vocab_size, target.vocab_size),
        ("layer count", keys.target_num_hidden_layers or keys.num_target_layers, target.layers),
    ):
        if theirs not in (None, ours):
            raise UserError(f"It was made for another target, of {what} {theirs}; {target.name} has {ours}.")
    if (keys.draft_vocab_size or 0) > keys.vocab_size:
        raise UserError(f"draft_vocab_size, {keys.draft_vocab_size}, exceeds vocab_size, {keys.vocab_size}.")


def _aux_layers(
    keys: Keys,
    algorithm: Algorithm,
    target: TargetInfo,
    requested: Sequence[int] | None,
    tensors: Mapping[str, Tensor],
) -> tuple[int, ...]:
    # Trainers write the lists of outputs, so those come first. The others may have been added for vLLM.
    lists = [[layer + 1 for layer in ids] for ids in (keys.target_layer_ids, keys.dspark_target_layer_ids)]
    lists += [keys.aux_hidden_state_layer_ids, keys.eagle_aux_hidden_state_layer_ids]
    stated = [tuple(sorted(layers)) for layers in (requested, *lists) if layers]

    if "fc.weight" in tensors:
        count = tensors["fc.weight"].numel() // (keys.hidden_size * target.hidden_size)
    elif keys.target_num_hidden_layers:  # TorchSpec, where `num_target_layers` counts the states
        count = keys.num_target_layers or 0
    else:
        count = len(stated[-1]) if stated else keys.num_aux_hidden_states or 0
    usual_count = 3 if algorithm == "eagle3" else keys.num_hidden_layers
    layers = stated[0] if stated else _engines_default(keys, algorithm, target, count or usual_count)

    origin = "draft.aux_layers" if requested else "its list of target layers"
    if count and len(layers) != count:
        raise UserError(
            f"fc.weight reads {count} target states, but {origin} has {len(layers)}: {list(layers)}."
        )
    if len(set(layers)) < len(layers) or layers[0] < 1 or layers[-1] >= target.layers:
        raise UserError(
            f"{origin} is {list(layers)}, but states of {target.name} are read at distinct boundaries "
            f"from 1 to {target.layers - 1}. Is it another target's draft?"
        )
    for other in set(stated) - {layers}:
        logger.warning("Using target states %s, though the draft's config also lists %s.", layers, other)
    return layers


def _engines_default(keys: Keys, algorithm: Algorithm, target: TargetInfo, count: int) -> tuple[int, ...]:
    """What an engine reads for a draft that lists no layers. Anything else would be a mere guess."""
    layers = default_aux_layers(algorithm, target.layers, count)
    if algorithm == "eagle3":
        engines, is_default = "vLLM and SGLang", layers == (2, target.layers // 2, target.layers - 3)
        remedy = '"eagle_aux_hidden_state_layer_ids" (the layers whose inputs it reads, counted from 0)'
    else:  # one state for each of the draft's layers, spread from the second layer to the third from last
        engines, is_default = "SGLang", count == keys.num_hidden_layers and count <= target.layers - 3
        remedy = '"target_layer_ids" (the layers whose outputs it reads, counted from 0)'
    if not is_default:
        raise UserError(
            f"It lists no target layers, and no engine has a default for {count} of this target's "
            f"{target.layers} layers. Add {remedy} to its config.json, in a local copy if it is on the Hub."
        )
    logger.warning(
        "The draft lists no target layers, so it reads the states entering layers %s, the default in %s. "
        "If it was trained on others, add %s to its config.json.",
        list(layers),
        engines,
        remedy,
    )
    return layers


def _eagle3(keys: Keys) -> dict[str, Any]:
    is_speculators = keys.speculators_model_type is not None
    return {
        "depth": keys.ttt_length or keys.speculative_tokens or EAGLE3_DEPTH,
        "qk_norm": keys.model_type == "qwen3" if is_speculators else keys.architectures[0] in QWEN3_EAGLE3,
        "fc_norm": keys.fc_norm or keys.use_aux_norm,
        "norm_output": keys.norm_output,
        "norm_before_fc": keys.norm_before_fc,
        "norm_before_residual": _first(keys.norm_before_residual, is_speculators),
    }


def _block(keys: Keys, layout: Algorithm, windows: tuple[int | None, ...]) -> dict[str, Any]:
    if keys.mask_token_id is None or keys.mask_token_id >= keys.vocab_size:
        raise UserError(f"mask_token_id must be a token below {keys.vocab_size}, not {keys.mask_token_id}.")
    is_speculators = keys.speculators_model_type is not None
    looks_filled_in = keys.speculative_tokens == keys.block_size - 1
    from_anchor = _first(keys.sample_from_anchor, layout == "dspark" and not looks_filled_in)
    # A flat DSpark config counts drafted tokens in `block_size`. All others count slots.
    counts_anchor = not from_anchor and (is_speculators or layout != "dspark")
    if keys.block_size <= counts_anchor:
        raise UserError("With a block_size of 1 it drafts no token.")

    causal = _first(keys.is_causal, keys.causal)
    if is_speculators:
        both_ways = _first(keys.sliding_window_non_causal, layout == "dflash2")
        causal = False if both_ways and any(windows) else None
    elif causal is None and keys.use_swa and "sliding_attention" not in (keys.layer_types or []):
        causal = False
    return {
        "depth": keys.block_size - counts_anchor,
        "qk_norm": True,
        "mask_token_id": keys.mask_token_id,
        "sample_from_anchor": from_anchor,
        "causal": causal,
    }


def _dspark(keys: Keys, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    # The engines' defaults for the confidence keys are opposite, so the weights decide.
    weight = tensors.get("confidence_head.proj.weight")
    reads_markov = weight is None or weight.numel() > keys.hidden_size
    return {
        "markov_rank": keys.markov_rank or DraftConfig.markov_rank,
        "markov_head_type": keys.markov_head_type,
        "confidence_head": _first(keys.enable_confidence_head, weight is not None),
        "confidence_with_markov": _first(keys.confidence_head_with_markov, reads_markov),
    }


def _dflash2(keys: Keys) -> dict[str, Any]:
    return {
        "conv_taps": keys.conv_kernel_size or DraftConfig.conv_taps,
        "conv_group_size": keys.conv_group_size,
        "selector_rank": keys.selector_rank,
        "selector_top_k": keys.selector_top_k,
    }


def _first(stated: bool | None, default: bool | None) -> bool | None:
    return default if stated is None else stated
