"""SGLang reads each export as it was meant. It cannot run drafts on a CPU, so this stops after loading."""

import json

import pytest
import torch

from draftsmith.engines.advice import serve_commands
from draftsmith.formats import write_draft
from draftsmith.models.rotary import Rotary
from tests.formats.drafts import PORTABLE, SGLANG_ONLY, make_config, make_teacher, make_tensors

pytestmark = pytest.mark.engines

NAMES = [*PORTABLE, *SGLANG_ONLY]
FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}


@pytest.fixture(scope="module")
def loaded(target, run_in, tmp_path_factory):
    folder, commands = tmp_path_factory.mktemp("sglang"), {}
    for name in NAMES:
        config = make_config(name, target)
        write_draft(
            folder / name, config, make_tensors(config, make_teacher(target)), target, dtype=torch.float32
        )
        commands[name] = serve_commands(folder / name, config, target)["sglang"]
    (folder / "commands.json").write_text(json.dumps(commands))
    run_in("sglang", "sglang_load.py", target.name, folder)
    return {name: torch.load(folder / f"{name}.pt", weights_only=True) for name in NAMES}


@pytest.mark.parametrize("name", NAMES)
def test_every_tensor_is_consumed_and_none_is_missed(name, loaded, target):
    config, found = make_config(name, target), loaded[name]
    tensors, parameters = make_tensors(config, make_teacher(target)), dict(found["parameters"])
    tensors.pop("mask_embedding", None)  # read from its own file by the running worker
    if config.is_pruned:
        assert torch.equal(found["hot_token_id"], tensors.pop("d2t") + torch.arange(config.draft_vocab_size))
    if config.algorithm == "eagle3":  # the worker fills these from the target
        del parameters["embed_tokens.weight"]
        if found["load_lm_head_from_target"]:
            del parameters["lm_head.weight"]
    unused = set(tensors)
    for key, parameter in parameters.items():
        sources = [key.removeprefix("own_").replace("layers.1.hidden_norm", "layers.1.input_layernorm")]
        for fused, parts in FUSED.items():
            if fused in key:
                sources = [key.replace(fused, part) for part in parts]
        expected = torch.cat([tensors[source] for source in sources])
        assert torch.equal(parameter[: len(expected)], expected), key  # vocabularies are padded
        unused -= set(sources)
    assert not unused


@pytest.mark.parametrize("name", NAMES)
def test_the_config_is_read_as_meant(name, loaded, target):
    config, found = make_config(name, target), loaded[name]
    assert found["aux_layers"] == list(config.aux_layers)
    assert found["windows"] == [(window or 0) - 1 for window in config.windows]
    assert found["interleaved_rope"] == config.interleaved_rope
    torch.testing.assert_close(found["rotation"], Rotary(config)(torch.arange(64)).flatten(1))
    assert found["mask_token_id"] == config.mask_token_id
    if config.algorithm != "eagle3":
        assert found["causal"] == [bool(config.causal or window) for window in config.windows]
    if config.algorithm == "dspark":
        assert (found["gamma"], found["sample_from_anchor"]) == (config.depth, config.sample_from_anchor)
    elif config.algorithm != "eagle3":
        assert found["block_size"] == config.slots
