"""One target of each kind that the sweep has found trouble with, and what the sweep cannot see."""

import json

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, TrOCRConfig

from draftsmith.engines.advice import check_streams
from draftsmith.errors import UserError
from draftsmith.plan.target import EmptyTarget
from draftsmith.recipe.schema import Recipe, TargetSection
from draftsmith.target.embedding_and_head import check_head, load_embedding_and_head
from draftsmith.target.info import read_target
from draftsmith.target.model import load_target
from draftsmith.token_tree import lay_out
from draftsmith.train.job import describe, describe_shapes
from tests.families import save_family
from tests.target import sweep
from tests.target.shrink import REACH, save_shrunk

TOKENS = torch.arange(3, 43)[None]
LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}


@pytest.mark.parametrize(
    ("model_type", "changes", "runs"),
    [
        ("gemma4_text", {"num_kv_shared_layers": 2}, "one by one"),
        ("glm_moe_dsa", {}, "one by one"),
        ("deepseek_v4", {}, "one by one"),
        ("inkling2_loop", {}, "one by one"),
        ("phi3", {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": REACH}, "one by one"),
        ("llama4_text", {"attention_chunk_size": None, "layer_types": ["full_attention"] * 4}, "one by one"),
    ],
)
def test_a_target_goes_through_every_command_as_transformers_runs_it(model_type, changes, runs, tmp_path):
    assert sweep.try_target(model_type, tmp_path, **changes)[-2] == runs


@pytest.mark.parametrize(
    ("model_type", "message"),
    [
        ("gemma3n_text", "4 residual streams of Gemma3nForCausalLM"),
        ("qwen4_text", "4 residual streams of Qwen4ForCausalLM"),
        ("modernbert-decoder", "head of ModernBertDecoderForCausalLM"),
    ],
)
def test_the_plan_and_the_run_refuse_alike_before_any_weights_load(model_type, message, tmp_path):
    (refusal,) = sweep.try_target(model_type, tmp_path)
    assert message in refusal


@pytest.mark.parametrize("start", [describe, describe_shapes])
@pytest.mark.parametrize(("model_type", "backend"), [("deepseek_v4", "vllm"), ("glm5_next", "sglang")])
def test_an_engine_that_would_send_other_streams_is_refused(model_type, backend, start, tmp_path):
    save_shrunk(model_type, tmp_path)
    recipe = Recipe(
        target={"model": str(tmp_path)},
        data={"train": "x"},
        engine={"backend": backend},
        output_dir=tmp_path / "run",
    )
    with pytest.raises(UserError, match="cannot capture"):
        start(recipe)


def test_a_decoders_own_matrices_are_not_taken_for_part_of_the_head(tmp_path):
    TrOCRConfig(decoder_layers=2).save_pretrained(tmp_path)
    section = TargetSection(model=str(tmp_path))
    check_head(section, read_target(section))


def inputs_of(modules, model):
    seen = []
    for module in modules:
        module.register_forward_pre_hook(
            lambda _, a, k: seen.append(a[0] if a else k["hidden_states"]), with_kwargs=True
        )
    with torch.no_grad():
        model(input_ids=TOKENS, use_cache=False)
    return seen


def test_streams_on_their_own_axis_are_averaged(tmp_path):
    save_shrunk("deepseek_v4", tmp_path)
    target = load_target(TargetSection(model=str(tmp_path)), "cpu")
    (streams,) = inputs_of([target.layers[2]], target.model)
    assert not torch.allclose(streams[:, :, 0], streams[:, :, 1], atol=1e-3)
    torch.testing.assert_close(target.run(TOKENS, [2])[0], sum(streams.unbind(2)) / 4)


@pytest.mark.parametrize("model_type", ["qwen4", "qwen4_moe", "qwen4_exp"])
def test_qwen4_gives_what_its_attention_reads(model_type, tmp_path):
    save_shrunk(model_type, tmp_path)
    target = load_target(TargetSection(model=str(tmp_path)), "cpu")
    check_streams(target.info)
    attentions = [getattr(layer, "self_attn", None) or layer.linear_attn for layer in target.layers[1:3]]
    expected = torch.cat(inputs_of(attentions, target.model), -1)
    torch.testing.assert_close(target.run(TOKENS, [1, 2], with_final=False)[0], expected)


def test_a_looped_layer_counts_once_a_pass(tmp_path):
    save_shrunk("inkling2_loop", tmp_path)
    target = load_target(TargetSection(model=str(tmp_path)), "cpu")
    first_pass, _, after_loop = inputs_of(target.layers[1:3], target.model)
    torch.testing.assert_close(target.run(TOKENS, [1, 3])[0], torch.cat([first_pass, after_loop], -1))


def test_the_plan_counts_each_layers_own_heads(tmp_path):
    save_shrunk("gemma4_text", tmp_path)
    section = TargetSection(model=str(tmp_path))
    sliding, full = REACH * 2 * 2 * 16, 100 * 2 * 2 * 32  # rows, keys and values, heads, channels
    assert EmptyTarget(section, read_target(section), False).kv_cache_bytes(100) == 2 * (sliding + full) * 4


def test_the_plan_counts_an_indexers_scores(tmp_path):
    save_shrunk("glm_moe_dsa", tmp_path)
    section, rows, heads = TargetSection(model=str(tmp_path)), 2000, 8
    tree, _ = lay_out([np.arange(rows)])
    assert EmptyTarget(section, read_target(section), True).prefill(tree) > rows * rows * heads * 4


@pytest.mark.parametrize("model_type", ["kimi_k2", "deepseek_v3"])
def test_own_code_that_no_longer_imports_gives_way_to_transformers(model_type, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder = tmp_path / model_type
    logits = AutoModelForCausalLM.from_pretrained(save_family("deepseek_v3", folder))(TOKENS).logits
    (folder / "old_config.py").write_text(
        "from transformers import PreTrainedConfig\nclass C(PreTrainedConfig): ...\n"
    )
    (folder / "old_model.py").write_text("from transformers.utils import removed_long_ago\n")
    config = json.loads((folder / "config.json").read_text()) | {"model_type": model_type}
    config["auto_map"] = {"AutoConfig": "old_config.C", "AutoModelForCausalLM": "old_model.M"}
    (folder / "config.json").write_text(json.dumps(config))
    section = TargetSection(model=str(folder), trust_remote_code=True)
    final = load_target(section, "cpu").run(TOKENS)[1]
    torch.testing.assert_close(
        load_embedding_and_head(section, "cpu").teacher.logits(final), logits, **sweep.CLOSE
    )

    (folder / "config.json").write_text(json.dumps(config | {"model_type": "new", "architectures": ["New"]}))
    with pytest.raises(UserError, match="cannot be imported, and transformers has no class"):
        read_target(section)
