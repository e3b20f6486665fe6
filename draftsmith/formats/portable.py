"""The config.json of an export, with each setting under every key that an engine reads it from."""

from typing import Any

import torch

from draftsmith.formats.keys import FORMAT_VERSION
from draftsmith.formats.shipped import shipped_config
from draftsmith.models.config import DraftConfig, ShippedConfig
from draftsmith.target.info import TargetInfo


def portable_config(
    config: DraftConfig, target: TargetInfo, dtype: torch.dtype, made_for: str | None
) -> dict[str, Any]:
    if isinstance(config, ShippedConfig):
        return shipped_config(config, target, made_for)
    dtype_name = str(dtype).removeprefix("torch.")
    own: dict[str, Any] = {"format_version": FORMAT_VERSION, "target_fingerprint": made_for}
    if config.has_unequal_windows:
        own["windows"] = list(config.windows)
    return {
        **config.checkpoint_keys(),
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
