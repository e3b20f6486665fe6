"""Whole runs in one process."""

import json
import logging
import signal

import pytest
import torch
from filelock import FileLock
from safetensors.torch import load_file
from transformers import MambaConfig, MambaForCausalLM

from benchmarks.workloads import SEPARATE_ALGORITHMS
from draftsmith.cli import main
from draftsmith.data.corpus import prepare
from draftsmith.errors import Interrupted, UserError
from draftsmith.features.local import LocalSource
from draftsmith.run.pipeline import train
from draftsmith.run_directory import RunDirectory
from draftsmith.train import checkpoints
from draftsmith.train.trainer import Trainer
from tests import tiny
from tests.families import save_family
from tests.runs import masters_of, metrics_of, recipe_with, write_chats


def signal_during_step(monkeypatch, number, step):
    calls, real_step = [], Trainer.step

    def interrupted(self, *arguments):
        calls.append(None)
        if len(calls) == step:
            signal.raise_signal(number)
        real_step(self, *arguments)

    monkeypatch.setattr(Trainer, "step", interrupted)


def run_json(capsys, *arguments):
    capsys.readouterr()
    with pytest.raises(SystemExit) as stop:
        main([*map(str, arguments), "--json"])
    assert stop.value.code == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("algorithm", SEPARATE_ALGORITHMS)
def test_a_trained_draft_gives_the_targets_text_in_fewer_passes(algorithm, recipe_file, tiny_target, capsys):
    options = ["data.regenerate=true", "regenerate.max_new_tokens=16", "data.max_rows=6", "draft.layers=1"]
    options += [
        f"draft.algorithm={algorithm}",
        "train.max_steps=50",
        "train.lr=0.01",
        "loss.terms={ce: 1}",
        "train.precision=fp32",
    ]
    recipe = recipe_with(recipe_file, *options, "data.validation_fraction=0")
    draft = train(recipe)
    assert "vllm serve" in capsys.readouterr().out
    arguments = ("--draft", draft, "--prompts", RunDirectory.of(recipe).regenerated, "--max-new-tokens", 16)
    result = run_json(capsys, "eval", "--target", tiny_target, *arguments)
    assert result["identical"] == result["answers"] == 6
    assert result["acceptance_length"] > 2 and result["target_passes"] < 0.6 * result["tokens"]


@pytest.mark.parametrize(
    ("family", "algorithm"),
    list(zip(["gemma2", "gpt2", "granite", "qwen3_5_moe"], SEPARATE_ALGORITHMS, strict=True)),
)
def test_each_rarer_family_trains_exports_and_decodes(family, algorithm, recipe_file, tmp_path, capsys):
    target = save_family(family, tmp_path / "target")
    draft = train(
        recipe_with(
            recipe_file, f"target.model={target}", f"draft.algorithm={algorithm}", "train.max_steps=1"
        )
    )
    assert (
        not {"num_experts", "kv_lora_rank", "linear_key_head_dim"}
        & json.loads((draft / "config.json").read_text()).keys()
    )
    arguments = ("--draft", draft, "--prompts", tmp_path / "chats.jsonl", "--limit", 1, "--max-new-tokens", 6)
    assert run_json(capsys, "eval", "--target", target, *arguments)["identical"] == 1


@pytest.mark.gpu
@pytest.mark.parametrize("algorithm", SEPARATE_ALGORITHMS)
def test_a_compiled_bf16_run_follows_float32(algorithm, recipe_file, tmp_path):
    losses = {}
    for precision in ("fp32", "bf16"):
        options = [f"train.precision={precision}", f"output_dir={tmp_path / precision}", "draft.layers=1"]
        run = train(recipe_with(recipe_file, f"draft.algorithm={algorithm}", *options)).parent
        losses[precision] = [line["loss"] for line in metrics_of(run)]
    assert losses["bf16"] == pytest.approx(losses["fp32"], rel=0.03)


def test_samples_are_cut_to_a_target_with_few_positions(recipe_file, tmp_path):
    target = tiny.save_target(tmp_path / "target", "gpt2", max_position_embeddings=48)
    recipe = recipe_with(recipe_file, f"target.model={target}", "train.max_steps=5")
    train(recipe)
    assert prepare(recipe).lengths.max() == 48


def test_a_target_without_attention_gets_a_draft_with_heads(recipe_file, tmp_path):
    config = MambaConfig(vocab_size=272, hidden_size=32, num_hidden_layers=3, eos_token_id=257)
    for part in (MambaForCausalLM(config), tiny.make_tokenizer()):
        part.save_pretrained(tmp_path / "target")
    draft = train(recipe_with(recipe_file, f"target.model={tmp_path / 'target'}", "train.max_steps=1"))
    assert load_file(draft / "model.safetensors")["midlayer.self_attn.q_proj.weight"].shape == (32, 64)


@pytest.mark.parametrize(
    ("number", "step", "options"),
    [
        (signal.SIGTERM, 5, ["draft.vocab_size=64"]),  # an epoch's edge
        (signal.SIGINT, 3, ["draft.algorithm=dspark", "train.optimizer=muon", "train.precision=bf16"]),
    ],
)
def test_a_signal_saves_and_the_same_command_resumes_exactly(
    number, step, options, recipe_file, tmp_path, monkeypatch
):
    straight = train(recipe_with(recipe_file, *options, f"output_dir={tmp_path / 'straight'}")).parent
    recipe = recipe_with(recipe_file, *options)
    signal_during_step(monkeypatch, number, step)
    with pytest.raises(Interrupted, match=f"Saved step {step}") as stop:
        train(recipe)
    assert stop.value.exit_code == 128 + number
    train(recipe)
    torch.testing.assert_close(masters_of(recipe.output_dir), masters_of(straight), rtol=0, atol=0)
    curves = [
        [(m["step"], m["loss"], m.get("lr")) for m in metrics_of(run)]
        for run in (straight, recipe.output_dir)
    ]
    assert curves[0] == curves[1] and len(curves[0]) == 11
    assert metrics_of(straight)[5]["epoch"] == 1


def test_neither_packing_nor_tiling_nor_validation_changes_the_weights(recipe_file, tmp_path):
    shared = ["train.precision=fp32", "train.max_steps=3"]
    first = train(recipe_with(recipe_file, *shared, "train.pack_tokens=100000")).parent
    options = [
        "train.pack_tokens=1",
        "train.tile_rows=9",
        "train.validate_every=1",
        f"output_dir={tmp_path / 'b'}",
    ]
    second = train(recipe_with(recipe_file, *shared, *options)).parent
    for one, other in zip(metrics_of(first)[1:], metrics_of(second)[1:], strict=True):
        assert one["loss"] == pytest.approx(other["loss"], rel=1e-5)
        assert one["grad_norm"] == pytest.approx(other["grad_norm"], rel=1e-4)


def test_the_saved_recipe_repeats_the_run(recipe_file, tmp_path):
    run = train(recipe_with(recipe_file, "draft.algorithm=dspark", "train.max_steps=2")).parent
    again = train(recipe_with(run / "recipe.yaml", f"output_dir={tmp_path / 'again'}")).parent
    torch.testing.assert_close(masters_of(again), masters_of(run), rtol=0, atol=0)
    train(recipe_with(run / "recipe.yaml", "train.max_steps=3"))
    assert [line["step"] for line in metrics_of(run)] == [0, 1, 2, 3]


def test_other_data_or_another_shape_is_refused_with_the_difference(recipe_file, tmp_path):
    run = train(recipe_with(recipe_file, "train.max_steps=1")).parent
    before = (run / "recipe.yaml").read_text()
    with pytest.raises(UserError, match="intermediate_size was 64, and is now 48"):
        train(recipe_with(recipe_file, "draft.intermediate_size=48"))
    write_chats(tmp_path / "chats.jsonl", seed=1)
    with pytest.raises(UserError, match="data's fingerprint was"):
        train(recipe_with(recipe_file))
    assert (run / "recipe.yaml").read_text() == before


def test_a_failed_save_leaves_the_checkpoint_before_and_damage_is_named(recipe_file, monkeypatch):
    recipe = recipe_with(recipe_file, "train.save_every=2", "train.keep_checkpoints=1", "train.max_steps=6")
    folder, real_save = recipe.output_dir / "checkpoints", checkpoints.save_file

    def fill_disk(state, path, metadata):
        real_save(state, path, metadata)
        if "00004" in path.parent.name:
            raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(UserError, match="No space left"):
        patch.setattr(checkpoints, "save_file", fill_disk)
        train(recipe)
    assert [path.parent.name for path in folder.glob("*/*")] == ["step-00000002"]
    train(recipe)
    assert [line["step"] for line in metrics_of(recipe.output_dir)] == list(range(7))
    (shard,) = folder.glob("*/*")
    shard.write_bytes(shard.read_bytes()[:-10])
    with pytest.raises(UserError, match=r"step-00000006.* is damaged"):
        train(recipe)


def test_the_run_directory_is_guarded(recipe_file, tmp_path):
    recipe = recipe_with(recipe_file)
    recipe.output_dir.mkdir()
    with FileLock(recipe.output_dir / ".lock"), pytest.raises(UserError, match="Another run is using"):
        train(recipe)
    (recipe.output_dir / "recipe.yaml").write_text("mine")
    with pytest.raises(UserError, match=r"recipe\.yaml is not from a Draftsmith run"):
        train(recipe)
    assert (recipe.output_dir / "recipe.yaml").read_text() == "mine"
    with pytest.raises(UserError, match="Cannot write to"):
        train(recipe_with(recipe_file, f"output_dir={tmp_path / 'chats.jsonl' / 'run'}"))


@pytest.mark.parametrize("is_always", [False, True])
def test_samples_with_nan_states_are_skipped_and_many_in_a_row_stop_the_run(
    is_always, recipe_file, monkeypatch
):
    real_capture = LocalSource._capture

    def spoil(self, request):
        features = real_capture(self, request)
        if request.name.startswith("train"):
            features.aux[slice(None) if is_always else 3, 5] = torch.nan
        return features

    monkeypatch.setattr(LocalSource, "_capture", spoil)
    recipe = recipe_with(recipe_file, "train.pack_tokens=100000", "cache.memory_gib=0")  # spoils each capture
    if is_always:
        with pytest.raises(UserError, match="hidden states are not finite"):
            train(recipe)
    else:
        assert all(
            tensor.isfinite().all() for tensor in load_file(train(recipe) / "model.safetensors").values()
        )
        assert [(m["skipped_samples"], m["skipped_steps"]) for m in metrics_of(recipe.output_dir)[1:]] == [
            (1, 0)
        ] * 10


def test_answers_from_another_model_are_reported_before_training(recipe_file, caplog):
    with caplog.at_level(logging.WARNING):
        train(recipe_with(recipe_file, "train.max_steps=0"))
    assert "set data.regenerate=true" in caplog.text


def test_tensorboard_and_wandb_get_the_metrics(recipe_file):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run = train(recipe_with(recipe_file, "train.max_steps=2", "train.trackers=[tensorboard, wandb]")).parent
    events = EventAccumulator(str(run / "tensorboard")).Reload()
    assert [event.value for event in events.Scalars("loss")] == pytest.approx(
        [m["loss"] for m in metrics_of(run)]
    )
    (log,) = run.glob("wandb/offline-run-*/*.wandb")
    assert b"validation/acceptance_per_position/3" in log.read_bytes()


def test_fp8_follows_bf16_and_a_profile_is_written(recipe_file, tmp_path):
    losses = {}
    for precision in ("bf16", "fp8"):
        options = [f"train.precision={precision}", f"output_dir={tmp_path / precision}", "train.profile=true"]
        run = train(recipe_with(recipe_file, "draft.algorithm=dflash", "draft.layers=1", *options)).parent
        losses[precision] = [line["loss"] for line in metrics_of(run)[1:]]
    assert losses["fp8"] != losses["bf16"] and losses["fp8"] == pytest.approx(losses["bf16"], rel=0.02)
    assert losses["fp8"][-1] < 0.9 * losses["fp8"][0]
    assert "_ProjectInFp8Backward" in (run / "trace.json").read_text()
