"""A run never takes up work that was made from something else, and never loses what it finished."""

import json
import shutil
import subprocess
import sys

import pytest
import torch
import yaml
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from draftsmith.errors import Interrupted, UserError
from draftsmith.features.local import LocalSource
from draftsmith.recipe.schema import Section
from draftsmith.run.capture import capture
from draftsmith.run.pipeline import train
from draftsmith.run_directory import RunDirectory
from draftsmith.train import loop
from tests import tiny
from tests.run.test_faults import contents
from tests.run.test_run import signal_during_step
from tests.runs import masters_of, metrics_of, recipe_with

ONE_STEP, TWO_STEPS = "train.max_steps=1", "train.max_steps=2"


def nudge(file, name):
    tensors = load_file(file)
    tensors[name] = tensors[name] * 1.5
    save_file(tensors, file, {"format": "pt"})


def checkpoints_of(run):
    return sorted(path.name for path in run.glob("checkpoints/*"))


@pytest.mark.parametrize("change", ["a middle layer", "the end tokens"])
def test_a_target_that_changed_in_its_folder_is_refused(change, recipe_file, tiny_target, tmp_path):
    target = shutil.copytree(tiny_target, tmp_path / "target")
    run = train(recipe_with(recipe_file, f"target.model={target}", ONE_STEP)).parent
    if change == "a middle layer":
        nudge(target / "model.safetensors", "model.layers.3.mlp.up_proj.weight")
    else:
        (target / "generation_config.json").write_text(json.dumps({"eos_token_id": [256, 257]}))
    before = contents(run)
    with pytest.raises(UserError, match=rf"(?s)target's weights and end tokens was.*init_from={run}/draft"):
        train(recipe_with(recipe_file, f"target.model={target}", TWO_STEPS))
    assert contents(run) == before
    train(recipe_with(recipe_file, TWO_STEPS))  # the same weights in another folder
    assert metrics_of(run)[-1]["step"] == 2


def test_new_weights_in_init_from_are_refused(recipe_file, tmp_path):
    first = train(recipe_with(recipe_file, ONE_STEP, f"output_dir={tmp_path / 'first'}"))
    train(recipe_with(recipe_file, ONE_STEP, f"draft.init_from={first}"))
    nudge(first / "model.safetensors", "fc.weight")
    with pytest.raises(UserError, match=r"fingerprint of draft\.init_from was"):
        train(recipe_with(recipe_file, TWO_STEPS, f"draft.init_from={first}"))


def test_greedy_answers_of_other_weights_are_refused_even_if_they_are_stamped_as_ours(recipe_file, tmp_path):
    options = ("data.regenerate=true", "regenerate.max_new_tokens=8", "train.max_steps=0")
    other = tiny.save_target(tmp_path / "other", seed=1)
    theirs = recipe_with(recipe_file, *options, f"target.model={other}", f"output_dir={tmp_path / 'theirs'}")
    ours = recipe_with(recipe_file, *options)
    rows = [[*map(json.loads, (train(r).parent / "regenerated.jsonl").open())] for r in (ours, theirs)]
    mixed = [own | {"messages": row["messages"]} for own, row in zip(*rows, strict=True)]
    RunDirectory.of(ours).regenerated.write_text("".join(json.dumps(row) + "\n" for row in mixed))
    with pytest.raises(UserError, match="was written by other weights"):
        train(ours)


def test_no_part_of_a_run_changes_a_recipe(recipe_file, monkeypatch):
    recipe = recipe_with(recipe_file, ONE_STEP, "data.regenerate=true", "regenerate.max_new_tokens=4")
    monkeypatch.setattr(Section, "__setattr__", lambda _, key, value: pytest.fail(f"{key} was set"))
    assert train(recipe).is_dir()


def test_a_copied_runs_recipe_means_the_copy(recipe_file, tmp_path):
    run = train(recipe_with(recipe_file, ONE_STEP)).parent
    copy, before = shutil.copytree(run, tmp_path / "copy"), contents(run)
    assert train(recipe_with(copy / "recipe.yaml", TWO_STEPS)) == copy / "draft"
    assert contents(run) == before and metrics_of(copy)[-1]["step"] == 2


def test_a_runs_recipe_holds_what_was_asked_so_that_changes_derive_anew(recipe_file, tmp_path):
    run = train(recipe_with(recipe_file, ONE_STEP)).parent
    asked = yaml.safe_load((run / "recipe.yaml").read_text())
    assert asked["draft"] == {"depth": 3} and "lr" not in asked["train"]
    warm = recipe_with(
        run / "recipe.yaml", f"draft.init_from={run / 'draft'}", f"output_dir={tmp_path / 'b'}"
    )
    rates = [RunDirectory(folder).read_recipe().train.lr for folder in (run, train(warm).parent)]
    assert rates[1] == pytest.approx(rates[0] / 5, rel=1e-2)
    other = train(recipe_with(run / "recipe.yaml", "draft.algorithm=dflash", f"output_dir={tmp_path / 'c'}"))
    assert RunDirectory(other.parent).read_recipe().draft.layers == 5


def test_a_finished_run_refuses_new_settings_and_records_none(recipe_file):
    run = train(recipe_with(recipe_file, ONE_STEP)).parent
    before = contents(run)
    with pytest.raises(UserError, match=r"(?s)would train nothing.*train\.lr was .*, and is now 0\.5"):
        train(recipe_with(recipe_file, ONE_STEP, "train.lr=0.5"))
    assert contents(run) == before
    train(recipe_with(recipe_file, ONE_STEP, "train.log_every=7"))
    assert RunDirectory(run).read_recipe().train.log_every == 1


def test_epochs_and_max_steps_never_ignore_each_other_in_silence(recipe_file, caplog):
    run = train(recipe_with(recipe_file, "train.epochs=1")).parent  # the file says 10 steps
    assert metrics_of(run)[-1]["step"] == 5 and "train.epochs is not used" not in caplog.text
    train(recipe_with(recipe_file, "train.epochs=3", "train.max_steps=6"))
    assert metrics_of(run)[-1]["step"] == 6 and "train.epochs is not used" in caplog.text


def test_a_cache_teaches_what_the_target_does_however_long_the_run(recipe_file, tmp_path):
    options = (
        "train.max_steps=100",
        "train.tokens_per_step=40",
        "train.log_every=50",
        "train.precision=fp32",
    )
    online = train(recipe_with(recipe_file, *options, f"output_dir={tmp_path / 'online'}")).parent
    cached = recipe_with(recipe_file, *options, "engine.backend=cache", "train.ramp=0")
    capture(cached)
    ends = [metrics_of(run)[-1]["validation"]["loss"] for run in (train(cached).parent, online)]
    assert ends[0] == pytest.approx(ends[1], rel=1e-2)
    with pytest.raises(UserError, match=r"train\.ramp .* no longer exists"):
        recipe_with(recipe_file, "train.ramp=0.5")


def test_a_draft_without_checkpoints_is_not_trained_over(recipe_file):
    train(recipe_with(recipe_file, "train.max_steps=0"))  # which leaves nothing to lose
    run = train(recipe_with(recipe_file, TWO_STEPS)).parent
    shutil.rmtree(run / "checkpoints")
    before = contents(run)
    with pytest.raises(UserError, match="no checkpoint to resume from"):
        train(recipe_with(recipe_file, ONE_STEP))
    assert contents(run) == before


@pytest.mark.parametrize(("feed", "is_signalled"), [("train", False), ("train", True), ("validation", False)])
def test_when_the_source_fails_the_last_finished_step_is_saved(
    feed, is_signalled, recipe_file, tmp_path, monkeypatch
):
    options = ("train.pack_tokens=100000", "train.max_steps=5", "train.validate_every=3")
    straight = train(recipe_with(recipe_file, *options, f"output_dir={tmp_path / 'straight'}")).parent
    real, failing = LocalSource._capture, {"train": "train-0-3", "validation": "validation-0-1"}[feed]

    def capture_or_fail(source, request):
        if request.name == failing:
            raise ConnectionError("the engine has gone")
        return real(source, request)

    with monkeypatch.context() as patch, pytest.raises(Interrupted if is_signalled else ConnectionError):
        patch.setattr(LocalSource, "_capture", capture_or_fail)
        if is_signalled:
            signal_during_step(patch, 15, 4)
        train(recipe_with(recipe_file, *options))
    assert checkpoints_of(tmp_path / "run") == ["step-00000003"]
    resumed = train(recipe_with(recipe_file, *options)).parent
    torch.testing.assert_close(masters_of(resumed), masters_of(straight), rtol=0, atol=0)


@pytest.mark.parametrize("steps", [1, 8])
@pytest.mark.parametrize("lr", ["1e30", "20"])
@pytest.mark.parametrize("held_out", [0, 0.125])
def test_a_ruined_draft_is_never_exported(steps, lr, held_out, recipe_file):
    options = (f"train.max_steps={steps}", f"data.validation_fraction={held_out}", "train.weight_decay=0")
    with pytest.raises(UserError, match=r"exported nothing.*Lower train\.lr\. The run then starts again"):
        train(recipe_with(recipe_file, *options, f"train.lr={lr}"))
    assert not (recipe_file.parent / "run/draft").exists()
    assert metrics_of(train(recipe_with(recipe_file, *options)).parent)[-1][
        "validation" if held_out else "loss"
    ]


@pytest.mark.parametrize("lr", [1e30, 20])
def test_after_divergence_the_run_resumes_from_its_last_healthy_checkpoint(
    lr, recipe_file, tmp_path, monkeypatch
):
    options = ("train.max_steps=20", "train.save_every=1", "train.keep_checkpoints=1", "train.weight_decay=0")
    straight = train(recipe_with(recipe_file, *options, f"output_dir={tmp_path / 'straight'}")).parent
    assert checkpoints_of(straight) == ["step-00000020"]
    real = loop.learning_rate
    with monkeypatch.context() as patch, pytest.raises(UserError, match="resumes from step 3"):
        patch.setattr(loop, "learning_rate", lambda step, *rest: lr if step >= 3 else real(step, *rest))
        train(recipe_with(recipe_file, *options))
    resumed = train(recipe_with(recipe_file, *options)).parent
    assert metrics_of(resumed)[-1]["validation"] == metrics_of(straight)[-1]["validation"]


def test_a_ruined_checkpoint_is_set_aside_and_not_exported(recipe_file):
    recipe = recipe_with(recipe_file, TWO_STEPS, "train.save_every=1")
    run = train(recipe).parent
    [shard] = run.glob("checkpoints/step-00000002/*")
    with safe_open(shard, "pt") as stored:
        header = stored.metadata()
    save_file({key: 1e30 * tensor for key, tensor in load_file(shard).items()}, shard, header)
    with pytest.raises(UserError, match="resumes from step 1"):
        train(recipe)
    assert checkpoints_of(run) == ["diverged-00000002", "step-00000001"]


def test_no_secret_reaches_the_run_directory_or_wandb(recipe_file):
    secrets = ["engine.args=--hf-token swordfish --seed 1", "regenerate.urls=http://me:swordfish@127.0.0.1:1"]
    command = [sys.executable, "-m", "draftsmith", "train", recipe_file, ONE_STEP, "train.trackers=[wandb]"]
    subprocess.run([*command, *secrets], check=True, capture_output=True)
    run = recipe_file.parent / "run"
    assert list(run.glob("wandb/*/*.wandb"))
    assert [path for path, content in contents(run).items() if b"swordfish" in content] == []
    with pytest.raises(UserError, match=r"engine\.args has \*\*\* in place of a secret"):
        train(recipe_with(run / "recipe.yaml", "engine.backend=vllm"))


def test_a_run_inside_its_data_folder_regenerates_and_resumes(recipe_file, tmp_path):
    options = (f"data.train={tmp_path}", "data.regenerate=true", "regenerate.max_new_tokens=4")
    for length in (ONE_STEP, TWO_STEPS):
        run = train(recipe_with(recipe_file, *options, length)).parent
        assert len((run / "regenerated.jsonl").read_text().splitlines()) == 24


def test_a_step_is_saved_before_it_is_validated(recipe_file, monkeypatch):
    real, seen = loop.Loop._validate, []

    def validate(self, *arguments):
        self.checkpoints.wait()
        seen.append((self.step, max(self.checkpoints.run.saved_steps(), default=0)))
        return real(self, *arguments)

    monkeypatch.setattr(loop.Loop, "_validate", validate)
    train(recipe_with(recipe_file, "train.max_steps=3", "train.save_every=2", "train.validate_every=2"))
    assert seen == [(0, 0), (2, 2), (3, 3)]


@pytest.mark.parametrize("is_warm_start", [False, True])
def test_a_good_draft_that_training_spoils_is_not_exported(is_warm_start, recipe_file, tmp_path):
    good = ("train.max_steps=30", "loss.terms={ce: 1}", "train.lr=0.03")
    draft = train(recipe_with(recipe_file, *good))
    before = contents(draft), (draft.parent / "resolved.yaml").read_text()
    warm_start = (f"draft.init_from={draft}", f"output_dir={tmp_path / 'next'}", "train.max_steps=2")
    further = warm_start if is_warm_start else ("train.max_steps=31", "train.lr_decay=wsd")
    with pytest.raises(UserError, match=r"exported nothing, because the draft validates worse than at step"):
        train(recipe_with(recipe_file, *good, *further, f"train.lr={0.3 if is_warm_start else 2}"))
    assert (contents(draft), (draft.parent / "resolved.yaml").read_text()) == before
    assert train(recipe_with(recipe_file, *good)) == draft and not (tmp_path / "next/draft").exists()


def test_a_copied_recipe_does_not_make_its_folder_a_run(recipe_file, tmp_path):
    run, folder = train(recipe_with(recipe_file, ONE_STEP)).parent, tmp_path / "mine"
    folder.mkdir()
    recipe = recipe_with(shutil.copy(run / "recipe.yaml", folder))
    (folder / "metrics.jsonl").write_text("mine\n")
    with pytest.raises(UserError, match=r"metrics\.jsonl is not from a Draftsmith run"):
        train(recipe)
    (folder / "metrics.jsonl").unlink()
    assert train(recipe) == folder / "draft"
