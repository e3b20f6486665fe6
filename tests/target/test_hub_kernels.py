"""Loading a target fetches no kernel from the Hub."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import PreTrainedModel

from draftsmith.errors import UserError
from draftsmith.recipe.schema import TargetSection
from draftsmith.target.hub_kernels import avoid_hub_kernels
from draftsmith.target.info import target_config
from draftsmith.target.model import load_target


def with_config(target, folder, **keys):
    file = shutil.copytree(target, folder / "target") / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | keys))
    return TargetSection(model=str(file.parent))


def test_neither_the_default_nor_the_config_turns_them_on(tiny_target, tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr(PreTrainedModel, "set_use_kernels", lambda _, use, *rest: asked.append(use))
    section = with_config(tiny_target, tmp_path, attn_implementation="kernels-community/flash-attn2")
    assert load_target(section, "cpu").has_our_attention and asked == [False]


def test_fp8_weights_are_dequantised_and_the_log_says_so(tiny_target, tmp_path, caplog):
    quantisation = {"quant_method": "fp8", "weight_block_size": [16, 16]}
    section = with_config(tiny_target, tmp_path, quantization_config=quantisation)
    file = tmp_path / "target/model.safetensors"
    tensors = load_file(file)
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        tensors[f"{name}_scale_inv"] = torch.full([size // 16 for size in tensors[name].shape], 0.5)
        tensors[name] = (2 * tensors[name]).to(torch.float8_e4m3fn)
    save_file(tensors, file, {"format": "pt"})
    weight = load_target(section, "cpu").layers[0].mlp.up_proj.weight
    assert torch.equal(weight.float(), tensors["model.layers.0.mlp.up_proj.weight"].float() / 2)
    assert "dequantised instead" in caplog.text
    for is_trusted in (False, True):
        config = target_config(section)
        avoid_hub_kernels(section.model_copy(update={"trust_remote_code": is_trusted}), config)
        assert config.quantization_config.get("dequantize", False) is not is_trusted


def test_weights_that_cannot_run_without_them_are_refused(tiny_target, tmp_path):
    section = with_config(tiny_target, tmp_path, quantization_config={"quant_method": "nvfp4"})
    with pytest.raises(UserError, match=r"nvfp4 weights.*remote code.*target\.trust_remote_code=true"):
        load_target(section, "cpu")
