"""Tiny targets that ship an MTP head, whose layer is transformers' own and is stored as the makers do."""

import json
from copy import deepcopy
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.modeling_layers import MtpLayer

from tests import tiny

ROPE = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.25}
# vLLM's CPU kernels need heads of at least 32 channels.
SHAPE = tiny.SHAPE | {"num_hidden_layers": 2, "hidden_size": 64, "head_dim": 32, "rope_parameters": ROPE}
QWEN = {"layer_types": ["linear_attention", "full_attention"], "full_attention_interval": 2}
QWEN |= {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
QWEN |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
QWEN3_5 = QWEN | {"rope_parameters": ROPE | {"mrope_section": [2, 1, 1], "mrope_interleaved": True}}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
QWEN_EXPERTS = EXPERTS | {"num_experts": 6, "shared_expert_intermediate_size": 64}
GLM = EXPERTS | {"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "routed_scaling_factor": 2.5}
GLM |= {"attention_bias": True, "use_qk_norm": True, "rope_parameters": ROPE | {"partial_rotary_factor": 0.5}}
FAMILIES = {
    "qwen3_5": QWEN3_5,
    "qwen3_5_moe_text": QWEN3_5 | QWEN_EXPERTS,
    "qwen3_next": QWEN | QWEN_EXPERTS | {"norm_topk_prob": False},
    "glm4_moe": GLM,
}
TOWER = {"hidden_size": 64, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 64}
QWEN_NAMES = {"enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden", "eh_proj": "fc"}
QWEN_NAMES |= {"post_norm": "norm", "mtp_block": "layers.0"}
GLM_NAMES = {"post_norm": "shared_head.norm", "mtp_block": ""}


def make_target(family, **changes):
    torch.manual_seed(0)
    shape, loader = deepcopy(SHAPE | FAMILIES[family] | changes), AutoModelForCausalLM
    if family == "qwen3_5":
        shape, loader = {"text_config": shape, "vision_config": TOWER}, AutoModelForImageTextToText
    return _roughened(loader.from_config(AutoConfig.for_model(family, **shape), dtype=torch.float32))


def make_head(model):
    decoder = model.get_decoder()
    head = MtpLayer(deepcopy(decoder.config), type(decoder.layers[1]), type(decoder.norm), 1)
    for weight in head.parameters():
        if weight.dim() > 1:
            weight.data.normal_(std=0.1)
    return _roughened(head)


def _roughened(module):
    """Fresh norms have gain 1, which would hide one applied twice or as w in place of 1 + w."""
    for tensor in module.state_dict().values():
        if tensor.dim() == 1:
            tensor += 0.2 * torch.randn_like(tensor)
    return module.eval().requires_grad_(False)


def save(folder, model, head=None):
    """Qwen3.5's experts stay stacked, and the others' are stored one by one."""
    model.save_pretrained(folder)
    tiny.make_tokenizer().save_pretrained(folder)
    if head is None:
        return str(folder)
    is_glm, stored = model.config.model_type == "glm4_moe", {}
    for name, tensor in head.state_dict().items():
        part, rest = name.split(".", 1)
        part = (GLM_NAMES if is_glm else QWEN_NAMES).get(part, part)
        name = ".".join(filter(None, ["model.layers.2" if is_glm else "mtp", part, rest]))
        if tensor.dim() < 3 or "qwen3_5" in model.config.model_type:
            stored[name] = tensor
            continue
        experts, _, kind = name.rpartition(".")
        for index, matrix in enumerate(tensor):
            kinds = ["down_proj"] if kind == "down_proj" else ["gate_proj", "up_proj"]
            for each, rows in zip(kinds, matrix.chunk(len(kinds)), strict=True):
                stored[f"{experts}.{index}.{each}.weight"] = rows.clone()
    if is_glm:
        stored["model.layers.2.shared_head.head.weight"] = model.lm_head.weight.clone()
        stored["model.layers.2.embed_tokens.weight"] = model.get_input_embeddings().weight.clone()
    change_tensors(folder, stored)
    return str(folder)


def save_with_head(family, folder, **changes):
    model = make_target(family, **changes)
    return save(folder, model, make_head(model))


def change_tensors(folder, changes):
    path = Path(folder, "model.safetensors")
    tensors = {
        name: tensor.clone() for name, tensor in (load_file(path) | changes).items() if tensor is not None
    }
    save_file(tensors, path, {"format": "pt"})


def change_config(folder, **changes):
    path = Path(folder, "config.json")
    config = json.loads(path.read_text())
    config.get("text_config", config).update(changes)
    path.write_text(json.dumps(config))
