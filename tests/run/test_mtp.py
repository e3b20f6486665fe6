"""Whole runs that tune a target's own MTP head."""

import json

import pytest
import torch
from peft import LoraConfig, get_peft_model

from draftsmith.errors import UserError
from draftsmith.formats import convert, read_draft
from draftsmith.run.capture import capture
from draftsmith.run.pipeline import train
from draftsmith.run_directory import RunDirectory
from draftsmith.train.job import describe, describe_shapes
from tests import mtp_targets
from tests.features.helpers import Engine, Master, require_mooncake, using
from tests.run.test_best_draft import assert_same_draft
from tests.run.test_run import run_json
from tests.runs import metrics_of, recipe_with, write_recipe

MTP = ["draft.algorithm=mtp", "train.precision=fp32"]


def test_tuning_wins_back_what_a_fine_tune_cost(tmp_path, capsys):
    model = mtp_targets.make_target("qwen3_5", initializer_range=0.05)
    base = mtp_targets.save(tmp_path / "base", model, mtp_targets.make_head(model))
    path = write_recipe(tmp_path, base)
    options = [
        *MTP,
        "data.regenerate=true",
        "regenerate.max_new_tokens=16",
        "data.max_rows=6",
        "train.lr=0.01",
    ]
    options += ["data.validation_fraction=0", "train.max_steps=30", "loss.terms={ce: 1}"]
    stock = train(recipe := recipe_with(path, *options))
    prompts = RunDirectory.of(recipe).regenerated

    def acceptance(target, draft):
        arguments = ("--draft", draft, "--prompts", prompts, "--max-new-tokens", 16)
        result = run_json(capsys, "eval", "--target", target, *arguments, "--limit", 3)
        assert result["identical"] == 3
        return result["acceptance_length"]

    for weight in model.get_decoder().layers.parameters():
        weight += 0.04 * torch.randn_like(weight)
    tuned = mtp_targets.save(tmp_path / "tuned", model)  # with no head, as transformers saves it
    options += [f"target.model={tuned}", f"output_dir={tmp_path / 'again'}"]
    with pytest.raises(UserError, match=r"holds no MTP head.*draft\.init_from"):
        train(recipe_with(path, *options))
    fresh = train(recipe_with(path, *options, f"draft.init_from={stock}"))
    before, stale, after = acceptance(base, stock), acceptance(tuned, stock), acceptance(tuned, fresh)
    assert min(before, after) > stale + 1


def test_every_source_of_hidden_states_gives_the_same_losses(tmp_path):
    path = write_recipe(tmp_path, mtp_targets.save_with_head("glm4_moe", tmp_path / "target"))

    def losses(name, *keys):
        run = train(
            recipe_with(path, *MTP, "train.max_steps=7", f"output_dir={tmp_path / name}", *keys)
        ).parent
        return [line["loss"] for line in metrics_of(run)]

    expected = pytest.approx(losses("local", "cache.memory_gib=0"), rel=1e-3)
    assert losses("memory", "cache.memory_gib=0.01") == expected
    capture(recipe_with(path, *MTP, f"output_dir={tmp_path / 'cache'}"))
    assert json.loads((tmp_path / "cache/features/cache.json").read_text())["aux_layers"] == []
    assert losses("cache", "engine.backend=cache") == expected
    require_mooncake()
    with Master(tmp_path) as master, Engine(recipe_with(path, *MTP), master) as engine:
        assert losses("streamed", *using(master, engine), "cache.memory_gib=0") == expected


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_a_head_with_experts_is_planned_trained_in_bf16_and_resumed(optimizer, tmp_path, capsys):
    target = mtp_targets.save_with_head("qwen3_5_moe_text", tmp_path / "target")
    path = write_recipe(tmp_path, target)
    keys = ["draft.algorithm=mtp", "draft.depth=2", "train.precision=bf16", f"train.optimizer={optimizer}"]
    job = describe(recipe_with(path, *keys))
    plan, count = run_json(capsys, "plan", path, *keys), sum(map(torch.numel, job.loaded.tensors.values()))
    assert plan["trained_parameters"] == count and plan["memory"]["masters"] == 4 * count
    assert plan["feature_bytes_per_token"] == job.target.hidden_size * job.target.dtype.itemsize
    train(recipe_with(path, *keys, "train.max_steps=1"))
    tuned = read_draft(train(recipe_with(path, *keys, "train.max_steps=2")), job.target)
    assert tuned.config.depth == 2
    for name, tensor in job.loaded.tensors.items():
        assert 0 < (tuned.tensors[name] - tensor.bfloat16()).norm() < 0.1 * tensor.norm(), name


def test_the_plan_refuses_weights_without_a_head_but_takes_a_config_alone(tmp_path):
    base = mtp_targets.save_with_head("qwen3_next", tmp_path / "base")
    tuned = mtp_targets.save(tmp_path / "tuned", mtp_targets.make_target("qwen3_next"))
    path = write_recipe(tmp_path, tuned)
    for keys in ([], [f"draft.init_from={tuned}"]):
        with pytest.raises(UserError, match="holds no MTP head"):
            describe_shapes(recipe_with(path, *MTP, *keys))
    describe_shapes(recipe_with(path, *MTP, f"draft.init_from={base}"))
    (tmp_path / "tuned/model.safetensors").unlink()
    describe_shapes(recipe_with(path, *MTP))


def test_a_lora_target_starts_from_its_bases_head(tmp_path):
    model = mtp_targets.make_target("qwen3_next")
    base = mtp_targets.save(tmp_path / "base", model, mtp_targets.make_head(model))
    lora = get_peft_model(model, LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    lora.peft_config["default"].base_model_name_or_path = base
    lora.save_pretrained(tmp_path / "lora")
    recipe = recipe_with(write_recipe(tmp_path, str(tmp_path / "lora")), *MTP, "train.max_steps=0")
    target = describe(recipe).target
    exported, shipped = (read_draft(source, target).tensors for source in (train(recipe), base))
    torch.testing.assert_close(exported, shipped, rtol=0, atol=0)


def test_a_checkpoint_holds_the_whole_head(tmp_path):
    target = mtp_targets.save_with_head("glm4_moe", tmp_path / "target")
    recipe = recipe_with(write_recipe(tmp_path, target), *MTP, "train.max_steps=1")
    export = train(recipe)
    convert(str(RunDirectory.of(recipe).checkpoint(1)), tmp_path / "converted", recipe.target)
    assert_same_draft(tmp_path / "converted", export)
