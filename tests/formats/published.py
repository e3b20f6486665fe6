"""The layouts that other trainers publish, spelled out key by key for the tiny target."""

import json

import torch
from safetensors.torch import save_file

from tests.formats.drafts import PRUNED, make_config, make_tensors

DECODER = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-5,
    "vocab_size": 272,
    "max_position_embeddings": 2048,
    "rope_theta": 5e5,
}
LLAMA = DECODER | {"model_type": "llama", "num_hidden_layers": 1}
QWEN3 = DECODER | {"model_type": "qwen3", "num_hidden_layers": 2, "layer_types": ["full_attention"] * 2}
SLIDING = QWEN3 | {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 12}
BACKBONE = {"mask_token_id": 258, "target_layer_ids": [1, 3]}
ZLAB = QWEN3 | {
    "architectures": ["DFlashDraftModel"],
    "block_size": 5,
    "num_target_layers": 6,
    "dflash_config": BACKBONE,
}
DEEPSPEC = QWEN3 | BACKBONE | {"architectures": ["Qwen3DSparkModel"], "block_size": 4, "num_target_layers": 6}
HEADS = {"markov_rank": 8, "enable_confidence_head": True, "confidence_head_with_markov": True}
SELECTOR = {"conv_kernel_size": 3, "conv_group_size": 8, "selector_rank": 8, "selector_top_k": 4}
SPECFORGE_EAGLE3 = LLAMA | {
    "architectures": ["LlamaForCausalLMEagle3"],
    "draft_vocab_size": 100,
    "eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 2, 3]},
}
MIDLAYER = {"layers.0.": "midlayer."}


def speculators(kind, decoder, **keys):
    block = {"aux_hidden_state_layer_ids": [2, 4], "mask_token_id": 258, "block_size": 5}
    return {
        "speculators_model_type": kind,
        "transformer_layer_config": decoder,
        "speculators_config": {"proposal_methods": [{"speculative_tokens": 4}]},
        "draft_vocab_size": 272,
        "target_hidden_size": None,
        **({"eagle_aux_hidden_state_layer_ids": [1, 3, 4]} if kind == "eagle3" else block),
        **keys,
    }


# Each: its config.json, the draft that it means, and how it renames tensors.
LAYOUTS = {
    "eagle3-original": (
        LLAMA
        | {"architectures": ["LlamaForCausalLM"], "draft_vocab_size": 100, "max_position_embeddings": 64}
        # The originals list no layers, but the engines' default needs a deeper target than the tests'.
        | {"eagle_aux_hidden_state_layer_ids": [1, 3, 5]},
        PRUNED | {"depth": 7, "aux_layers": (1, 3, 5)},
        MIDLAYER,
    ),
    "eagle3-specforge": (
        SPECFORGE_EAGLE3 | {"norm_output": True, "fc_norm": True},
        PRUNED | {"depth": 7, "fc_norm": True, "norm_output": False},
        MIDLAYER,
    ),
    "eagle3-torchspec": (
        SPECFORGE_EAGLE3 | {"norm_output": True, "use_aux_norm": True},
        PRUNED | {"depth": 7, "fc_norm": True, "norm_output": True},
        {"fc_norm.0": "aux_norm_low", "fc_norm.1": "aux_norm_mid", "fc_norm.2": "aux_norm_high"},
    ),
    "eagle3-speculators": (
        speculators("eagle3", SLIDING, norm_before_fc=True),
        {"qk_norm": True, "norm_before_residual": True, "norm_before_fc": True, "windows": (12, None)},
        {},
    ),
    "eagle3-deepspec": (
        QWEN3 | {"architectures": ["Qwen3Eagle3Model"], "target_layer_ids": [0, 1, 2, 3, 4], "ttt_length": 4},
        {"qk_norm": True, "aux_layers": (1, 2, 3, 4, 5), "windows": (None, None), "own_embedding": True},
        {},
    ),
    "dflash-zlab": (ZLAB, {}, {}),
    "dflash-zlab-sliding": (ZLAB | SLIDING | {"use_sliding_window": True}, {"windows": (12, None)}, {}),
    "dflash-swa": (
        ZLAB | {"dflash_config": BACKBONE | {"use_swa": True, "swa_window_size": 12, "block_size": 8}},
        {"windows": (12, 12), "causal": False, "depth": 7},
        {},
    ),
    "dflash-torchspec": (
        QWEN3
        | BACKBONE
        | {"architectures": ["DFlashDraftModel"], "model_type": "dflash"}
        | {"num_target_layers": 2, "target_num_hidden_layers": 6},
        {"depth": 15},
        {"fc.": "context_proj.", "hidden_norm.": "context_norm.", "norm.": "final_norm."},
    ),
    "dflash-deepspec": (DEEPSPEC | {"markov_rank": 0}, {"sample_from_anchor": True}, {}),
    "dflash-speculators": (
        speculators("dflash", SLIDING, draft_vocab_size=100, sliding_window_non_causal=False),
        PRUNED | {"windows": (12, None)},
        {},
    ),
    "dflash2-zlab": (
        ZLAB | {"architectures": ["DFlash2DraftModel"], "dflash_config": BACKBONE | SELECTOR},
        {},
        {},
    ),
    "dflash2-speculators": (
        speculators("dflash2", SLIDING, **SELECTOR),
        {"windows": (12, None), "causal": False},
        {},
    ),
    "dspark-deepspec": (DEEPSPEC | HEADS, {"own_head": True, "own_embedding": True}, {}),
    "dspark-specforge": (
        ZLAB
        | {"architectures": ["DSparkDraftModel"], "block_size": 4}
        | {"dflash_config": BACKBONE | {"projector_type": "dspark", "markov_rank": 8}},
        {"confidence_with_markov": False},
        {"markov_head.": "logit_head.markov_head."},
    ),
    "dspark-speculators": (speculators("dspark", QWEN3, **HEADS, block_size=4), {}, {}),
    "dspark-speculators-fill-in": (speculators("dspark", QWEN3, **HEADS), {"sample_from_anchor": False}, {}),
}


def make_published(name, target, teacher):
    """The config.json and stored tensors of a layout, then the config and tensors that they mean."""
    config_json, changes, renames = LAYOUTS[name]
    config = make_config(name.split("-")[0], target, **changes)
    tensors, stored = make_tensors(config, teacher), {}
    for key, tensor in tensors.items():
        prefix = next((prefix for prefix in renames if key.startswith(prefix)), "")
        stored[renames.get(prefix, "") + key.removeprefix(prefix)] = tensor
    if config.is_pruned:
        stored["t2d"] = torch.isin(torch.arange(272), tensors["d2t"] + torch.arange(100))
    return config_json, stored, config, tensors


def save(folder, config_json, stored):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config_json))
    save_file(stored, folder / "model.safetensors")
    return str(folder)
