"""The config.json of an export, with each setting under every key that vLLM or SGLang reads it from."""

from typing import Any

import torch

from draftsmith.formats.keys import FORMAT_VERSION
from draftsmith.models.config import DraftConfig
from draftsmith.target.info import TargetInfo


def portable_config(
    config: DraftConfig, target: TargetInfo, dtype: torch.dtype, made_for: str | None
) -> dict[str, Any]:
    keys = _eagle3(config) if config.algorithm == "eagle3" else _block(config)
    dtype_name = str(dtype).removeprefix("torch.")
    own: dict[str, Any] = {"format_version": FORMAT_VERSION, "target_fingerprint": made_for}
    if has_unequal_windows(config):
        own["windows"] = list(config.windows)
    return {
        **keys,
        "model_type": "qwen3" if config.qk_norm else "llama",
        "vocab_size": config.vocab_size,
        "hidden_size": config.hidden_size,
        "intermediate_size": config.intermediate_size,
        "num_hidden_layers": config.layers,
        "num_attention_heads": config.heads,
        "num_key_value_heads": config.kv_heads,
        "head_dim": config.head_dim,
        "hidden_act": "silu",
        "rms_norm_eps": config.norm_eps,
        "attention_bias": config.attention_bias,
        "tie_word_embeddings": False,
        "target_hidden_size": config.target_hidden_size,
        "num_target_layers": config.target_layers,
        **_positions(config),
        "bos_token_id": getattr(target.config, "bos_token_id", None),
        "eos_token_id": getattr(target.config, "eos_token_id", None),
        "dtype": dtype_name,
        "torch_dtype": dtype_name,
        "draftsmith": own,
    }


def has_unequal_windows(config: DraftConfig) -> bool:
    return len(set(config.windows) - {None}) > 1


def _positions(config: DraftConfig) -> dict[str, Any]:
    window = max(filter(None, config.windows), default=None)
    keys = {
        "max_position_embeddings": config.max_positions,
        "rope_parameters": config.rope,
        "rope_theta": config.rope["rope_theta"],  # transformers 4 reads only this and `rope_scaling`
        "layer_types": ["sliding_attention" if size else "full_attention" for size in config.windows],
        "sliding_window": window,
        "use_sliding_window": window is not None,
    }
    if config.rope["rope_type"] != "default":
        keys["rope_scaling"] = config.rope
    if "partial_rotary_factor" in config.rope:
        keys["partial_rotary_factor"] = config.rope["partial_rotary_factor"]
    if config.interleaved_rope:
        keys |= {"is_neox_style": False, "rope_is_neox_style": False}
    return keys


def _outputs(config: DraftConfig) -> list[int]:
    """The layers whose outputs the draft reads."""
    return [boundary - 1 for boundary in config.aux_layers]


def _eagle3(config: DraftConfig) -> dict[str, Any]:
    return {
        "architectures": ["Eagle3Qwen3ForCausalLM" if config.qk_norm else "LlamaForCausalLMEagle3"],
        # Null makes SGLang use the target's head.
        "draft_vocab_size": config.draft_vocab_size if config.own_head else None,
        # vLLM reads the first list and SGLang the second, and they count differently.
        "eagle_aux_hidden_state_layer_ids": list(config.aux_layers),
        "eagle_config": {"use_aux_hidden_state": True, "eagle_aux_hidden_state_layer_ids": _outputs(config)},
        "num_aux_hidden_states": len(config.aux_layers),
        "fc_norm": config.fc_norm,
        "norm_output": config.norm_output,
        "norm_before_fc": config.norm_before_fc,
        "norm_before_residual": config.norm_before_residual,
        "ttt_length": config.depth,
    }


def _block(config: DraftConfig) -> dict[str, Any]:
    backbone = {
        "target_layer_ids": _outputs(config),
        "mask_token_id": config.mask_token_id,
        "sample_from_anchor": config.sample_from_anchor,
    }
    keys: dict[str, Any]
    if config.algorithm == "dspark":
        keys = {
            "architectures": ["Qwen3DSparkModel"],
            "block_size": config.depth,
            **backbone,
            "markov_rank": config.markov_rank,
            "markov_head_type": config.markov_head_type,
            "enable_confidence_head": config.confidence_head,
            "confidence_head_with_markov": config.confidence_with_markov,
        }
    else:
        keys = {"architectures": ["DFlashDraftModel"], "block_size": config.slots, "dflash_config": backbone}
    if config.algorithm == "dflash2":
        keys["architectures"] = ["DFlash2DraftModel"]
        keys["dflash_config"] |= {
            "conv_kernel_size": config.conv_taps,
            "conv_group_size": config.conv_group_size,
            "selector_rank": config.selector_rank,
            "selector_top_k": config.selector_top_k,
        }
    if config.own_head:
        keys |= {"draft_vocab_size": config.draft_vocab_size, "has_own_lm_head": True}
    if config.causal is not None:
        keys["is_causal"] = config.causal
    return keys
