"""Tiny random targets of many families, made offline."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tests import tiny

WINDOW = 8
SLIDING = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"] * 3}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}

# name: (model type, what differs from tiny.SHAPE); None removes a key
FAMILIES = {
    "llama": ("llama", {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", {}),
    "qwen3_moe": ("qwen3_moe", {"num_experts": 4, **EXPERTS}),
    "qwen3_5": (
        "qwen3_5",
        {
            "layer_types": ["linear_attention", "linear_attention", "full_attention"] * 2,
            "linear_key_head_dim": 8,
            "linear_value_head_dim": 8,
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 4,
            "rope_parameters": {
                "rope_type": "default",
                "rope_theta": 1e4,
                "partial_rotary_factor": 1.0,
                "mrope_section": [2, 1, 1],
                "mrope_interleaved": True,
            },
        },
    ),
    "gemma2": (
        "gemma2",
        {
            "attn_logit_softcapping": 1.0,
            "final_logit_softcapping": 2.0,
            "query_pre_attn_scalar": 6,
            **SLIDING,
        },
    ),
    "gemma3": ("gemma3", {"query_pre_attn_scalar": 6, **SLIDING}),
    "gpt_oss": ("gpt_oss", {"num_local_experts": 4, "num_experts_per_tok": 2, **SLIDING}),
    "deepseek_v3": (
        "deepseek_v3",
        {
            "head_dim": None,
            "num_key_value_heads": 4,
            "q_lora_rank": 16,
            "kv_lora_rank": 16,
            "qk_rope_head_dim": 4,
            "qk_nope_head_dim": 8,
            "v_head_dim": 8,
            "n_routed_experts": 4,
            "n_group": 1,
            "topk_group": 1,
            "first_k_dense_replace": 2,
            **EXPERTS,
        },
    ),
    "gpt2": ("gpt2", {"head_dim": None, "num_key_value_heads": None, "intermediate_size": None}),
    "granite": ("granite", {"logits_scaling": 4.0, "embedding_multiplier": 3.0}),
}
# For single tests, since many run on every one of FAMILIES.
RARER = {
    "qwen3_5_moe": (
        "qwen3_5_moe_text",
        FAMILIES["qwen3_5"][1] | {"num_experts": 4, "shared_expert_intermediate_size": 16, **EXPERTS},
    )
}
TOWER = {"hidden_size": 16, "intermediate_size": 16, "patch_size": 4}
WRAPPERS = {
    "qwen3_5": {"vision_config": TOWER | {"depth": 6, "num_heads": 2, "out_hidden_size": 32}},
    "gemma3": {
        "vision_config": TOWER | {"num_hidden_layers": 6, "num_attention_heads": 2, "image_size": 8},
        "mm_tokens_per_image": 4,
    },
}


def save_family(name, folder):
    model_type, changes = (FAMILIES | RARER)[name]
    shape = {key: value for key, value in (tiny.SHAPE | changes).items() if changes.get(key, 0) is not None}
    torch.manual_seed(0)
    if name in WRAPPERS:
        config = AutoConfig.for_model(model_type, text_config=shape, initializer_range=0.2, **WRAPPERS[name])
        model = AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
    else:
        model = AutoModelForCausalLM.from_config(
            AutoConfig.for_model(model_type, **shape), dtype=torch.float32
        )
    # Fresh norms have gain 1, which would hide one applied twice or as w in place of 1 + w.
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    tiny.make_tokenizer().save_pretrained(folder)
    return str(folder)
