"""A tiny random model of any type in transformers, made by shrinking its default config."""

import torch
import transformers
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from draftsmith.target.info import showing_head
from tests import tiny

LAYERS = 4
# Windows, top-k and the like bite from here on: past the start-up probes, but within the sweep's samples.
REACH = 32
MAX_PARAMETERS = 3_000_000


def each(value, keys):
    return dict.fromkeys(keys.split(), value)


# For whichever of these keys a config has.
SIZES = {
    **each(LAYERS, "num_hidden_layers n_layer num_layers"),
    **each(272, "vocab_size vocab_size_per_layer_input"),
    **each(264, "unpadded_vocab_size"),
    **each(2048, "max_position_embeddings n_positions original_max_position_embeddings"),
    **each(64, "hidden_size n_embd ple_embed_dim ngram_vocab_size_base"),
    **each(48, "intermediate_size intermediate_size_mlp dense_intermediate_size ffn_hidden_size"),
    **each(48, "first_dense_intermediate_size"),
    **each(16, "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size"),
    **each(16, "expert_ffn_hidden_size moe_hidden_size moe_shared_expert_intermediate_size"),
    **each(16, "head_dim swa_head_dim v_head_dim qk_head_dim query_pre_attn_scalar index_head_dim"),
    **each(16, "indexer_head_dim kv_lora_rank q_lora_rank o_lora_rank mamba_head_dim chunk_size"),
    **each(8, "qk_nope_head_dim qk_rope_head_dim rotary_dim hc_lowrank loop_gate_rank ssm_state_size"),
    **each(8, "linear_head_dim linear_key_head_dim linear_value_head_dim hidden_size_per_layer_input"),
    **each(8, "index_n_heads indexer_n_heads mamba_num_heads index_block_size block_multiple_of"),
    **each(4, "num_attention_heads n_head swa_num_attention_heads linear_num_heads linear_num_value_heads"),
    **each(4, "num_experts num_local_experts n_routed_experts moe_num_experts index_kpool index_topk_blocks"),
    **each(2, "num_key_value_heads swa_num_key_value_heads linear_num_key_heads o_groups n_groups"),
    **each(2, "num_experts_per_tok num_experts_per_token moe_topk zero_expert_num hc_sinkhorn_iters"),
    **each(2, "n_layers_per_attn_res_block split_ngram_parts heads_per_ngram loop_num_passes"),
    **each(1, "n_group topk_group first_k_dense_replace num_dense_layers"),
    **each(64, "projector_hidden_size out_hidden_size vision_hidden_size projection_dim"),
    **each(REACH, "sliding_window sliding_window_size local_attention attention_chunk_size floor_scale"),
    **each(REACH, "index_topk indexer_budget log_scaling_n_floor rel_extent"),
    **each(0.1, "initializer_range"),
}
TOWER_SIZES = SIZES | {
    **each(1, "num_hidden_layers depth num_layers encoder_layers num_res_blocks"),
    **each(4, "num_heads num_key_value_heads encoder_attention_heads num_position_embeddings"),
    **each(64, "out_hidden_size embed_dim d_model output_dim text_hidden_size output_proj_dims mm_embed_dim"),
    **each(64, "encoder_ffn_dim downsample_hidden_size vision_output_dim projection_intermediate_size"),
    **each(64, "projector_input_dim projector_output_dim position_embedding_size mm_posemb_size"),
    **each(32, "base_channels codebook_size"),
    **each(4, "patch_size"),
    **each(16, "image_size min_image_size max_image_size max_img_size"),
}
MROPE = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 1.0, "mrope_section": [4, 2, 2]}
# What no rule gives, by the model type of the config that takes it.
CHANGES = {
    "cohere_compass_text": {"rope_parameters": {"full_attention": MROPE | {"mrope_section": [4, 2, 2]}}},
    "deepseek_v4": {
        "index_topk": REACH // 4,
        "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": REACH},
    },
    "emu3": {"vocabulary_map": {"<|extra_200|>": 1, "<image>": 271}},
    "emu3_vqgan": {"channel_multiplier": [1], "attn_resolutions": []},
    "gemma3n_text": {"num_kv_shared_layers": 0, "activation_sparsity_pattern": [0.0] * LAYERS},
    "gemma4_text": {"moe_intermediate_size": 16, "top_k_experts": 2},
    "glm5_next_text": {"qk_rope_head_dim": 0, "qk_nope_head_dim": 16},
    "hunyuan_vl_text": {"rope_parameters": MROPE},
    "inkling2_loop_text": {
        "n_layers_per_attn_res_block": 1,
        "loop_layer_index_start": 1,
        "loop_layer_index_end": 2,
    },
    "inkling_vision": {"num_hidden_layers": 2},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"head_dim": 8},
    "minimax_m3_vl_text": {"layer_types": ["full_attention", "minimax_m3_sparse"] * 2, "index_n_heads": 2},
    "muse_spark_audio": {"patch_sizes": [4], "hidden_sizes": [64], "depths": [1]},
    "qwen2_5_vl_text": {"rope_parameters": MROPE},
    "qwen4_exp_text": {
        "ple_layer_ids": [1],
        "indexer_kv_heads": 1,
        "indexer_compress_ratio": 4,
        **{key: SIZES[key] for key in ("indexer_n_heads", "indexer_head_dim", "indexer_budget")},
    },
    "radio": {"video_temporal_patch_size": 2},
}


def shrunk(default, sizes=SIZES):
    """The arguments that make a tiny config like `default`. What it derives from them is left to it."""
    values = default.to_dict()
    small = {key: sizes[key] for key, value in values.items() if key in sizes and value is not None}
    small |= {key: sizes[key] for key in ("num_experts", "num_experts_per_tok", "head_dim") if key in values}
    for key, value in values.items():
        if key.endswith("_token_id") and key[:3] in ("bos", "pad", "eod", "cls", "sep") and value:
            small[key] = 1
    if "eos_token_id" in values:
        small["eos_token_id"] = tiny.SHAPE["eos_token_id"]
    if "kv_lora_rank" in small:
        small["num_key_value_heads"] = small["num_attention_heads"]
        small.pop("head_dim", None)
    if "per_layer_config" in values:  # Gemma 4 derives it from this
        small["global_head_dim"] = 32
    if len(kinds := list(dict.fromkeys(values.get("layer_types") or []))) > 1 and sizes is SIZES:
        small["layer_types"] = (kinds * LAYERS)[-LAYERS:]
    for name in default.sub_configs:
        if (part := getattr(default, name, None)) is not None:
            is_text = part is default.get_text_config(decoder=True)
            small[name] = shrunk(part, SIZES if is_text else TOWER_SIZES) | {"model_type": part.model_type}
    return small | CHANGES.get(default.model_type, {})


def save_shrunk(model_type, folder, architecture=None, **changes):
    """A wrapper is built whole, so that its tensors have the names that published checkpoints do."""
    kind = transformers.CONFIG_MAPPING[model_type]
    config = kind(**shrunk(kind()) | changes)
    is_wrapper = kind in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    loader = AutoModelForImageTextToText if is_wrapper else AutoModelForCausalLM
    with torch.device("meta"):
        sizes = {name: weight.numel() for name, weight in loader.from_config(config).named_parameters()}
    assert sum(sizes.values()) < MAX_PARAMETERS, f"{max(sizes, key=sizes.get)} is still large"
    torch.manual_seed(0)
    model = loader.from_config(config, dtype=torch.float32)
    # Fresh norms have gain 1, and many gates start at 0. Either would hide a mistake.
    for parameter in model.parameters():
        if parameter.ndim == 1 or not parameter.any():
            parameter.data += 0.1 * torch.randn_like(parameter)
    showing_head(model).get_output_embeddings().weight.data[tiny.SHAPE["eos_token_id"]] = (
        0  # so that answers go on
    )
    model.save_pretrained(folder)
    if architecture:
        model.config.architectures = [architecture]
        model.config.save_pretrained(folder)
    tiny.make_tokenizer().save_pretrained(folder)
    return loader
