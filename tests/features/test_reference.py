"""The start-up probe compares the aux layers' values with the target's first layers."""

import json
import logging
from functools import partial

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from draftsmith.engines.transformers import stage
from draftsmith.errors import UserError
from draftsmith.features.mooncake import reference
from draftsmith.recipe.schema import TargetSection
from draftsmith.target.info import CaptureSpec, read_target
from draftsmith.target.model import load_model
from tests.families import FAMILIES, save_family
from tests.features.helpers import Engine, opened, using
from tests.runs import recipe_with

TOKENS = np.array([7, 200, 31, 7, 99, 5, 18, 250, 64, 1, 77, 120])


def whole_model(folder):
    section = TargetSection(model=folder, dtype="float32")
    spec = CaptureSpec(read_target(section), (1, 3, 4))
    model = load_model(section, spec.target, attn_implementation="eager")
    with torch.no_grad():
        states = model(input_ids=torch.tensor(TOKENS)[None], output_hidden_states=True).hidden_states
    run = partial(reference.shallow_states, section, spec, model.get_input_embeddings().weight, TOKENS)
    return run, [state[0] for state in states]


@pytest.mark.parametrize("family", FAMILIES)
def test_the_first_layers_alone_give_the_whole_models_states(family, tmp_path, caplog):
    caplog.set_level(logging.INFO, "draftsmith")
    run, expected = whole_model(save_family(family, tmp_path))
    torch.testing.assert_close(run(), expected[:5], atol=1e-4, rtol=1e-4)


def test_a_large_target_is_checked_at_its_first_aux_layer_or_said_not_to_be(tiny_target, monkeypatch, caplog):
    run, _ = whole_model(str(tiny_target))
    monkeypatch.setattr(reference, "MAX_PARAMETERS_TO_OTHERS", 0)
    assert len(run()) == 2
    monkeypatch.setattr(reference, "MAX_PARAMETERS_TO_FIRST", 0)
    with caplog.at_level(logging.INFO, "draftsmith"):
        assert run() == [] and "not checked" in caplog.text


def test_weights_in_blocks_of_fp8_are_scaled(tmp_path):
    run, expected = whole_model(save_family("deepseek_v3", tmp_path))
    weights, config = load_file(tmp_path / "model.safetensors"), tmp_path / "config.json"
    for key in [key for key in weights if key.endswith(("o_proj.weight", "down_proj.weight"))]:
        blocks = weights[key].unflatten(1, (-1, 8)).unflatten(0, (-1, 4))
        scales = blocks.abs().amax((1, 3), keepdim=True) / 448
        weights[key] = (blocks / scales).view_as(weights[key]).to(torch.float8_e4m3fn)
        weights[f"{key}_scale_inv"] = scales[:, 0, :, 0]
    save_file(weights, tmp_path / "quantised")
    (tmp_path / "quantised").replace(tmp_path / "model.safetensors")
    quantisation = {"quant_method": "fp8", "weight_block_size": [4, 8]}
    config.write_text(json.dumps(json.loads(config.read_text()) | {"quantization_config": quantisation}))
    section, spec, *others = run.args
    states = run.func(section, CaptureSpec(read_target(section), spec.aux_layers), *others)
    assert 0 < (states[1] - expected[1]).norm() / expected[1].norm() < 0.05


def tap_another_layer(shift):
    start = stage.Stage.__init__

    def shifted(self, target, section, spec, compile_):
        start(self, target, section, spec, compile_)
        self.tapped[1] += shift

    stage.Stage.__init__ = shifted


@pytest.mark.parametrize("shift", [-1, 1])
def test_an_engine_that_is_one_layer_off_is_refused(shift, recipe_file, master):
    with (
        Engine(recipe_with(recipe_file), master, first=partial(tap_another_layer, shift)) as engine,
        pytest.raises(UserError, match=r"for aux layer 3 are \d+% away"),
        opened(recipe_with(recipe_file, *using(master, engine)))[0],
    ):
        pass
