"""A run that was stopped at its very last step still has that step's update checked."""

import signal

import pytest

from draftsmith.errors import Interrupted, UserError
from draftsmith.run.pipeline import train
from draftsmith.train import loop
from tests.runs import recipe_with

OPTIONS = ("train.max_steps=2", "train.save_every=1", "train.keep_checkpoints=1", "train.weight_decay=0")


def stop_at_the_last_step(recipe, last_lr, monkeypatch):
    def learning_rate(step, steps, section):
        if step + 1 < steps:
            return 1e-3
        signal.raise_signal(signal.SIGTERM)
        return last_lr

    with monkeypatch.context() as patch, pytest.raises(Interrupted, match="Saved step 2"):
        patch.setattr(loop, "learning_rate", learning_rate)
        train(recipe)


def checkpoints_of(recipe):
    return sorted(path.name for path in (recipe.output_dir / "checkpoints").iterdir())


def test_a_ruinous_last_update_is_not_exported_on_resuming(recipe_file, monkeypatch):
    recipe = recipe_with(recipe_file, *OPTIONS)
    stop_at_the_last_step(recipe, 20, monkeypatch)
    with pytest.raises(UserError, match=r"exported nothing.*resumes from step 1"):
        train(recipe)
    assert checkpoints_of(recipe) == ["diverged-00000002", "step-00000001"]


def test_a_healthy_last_update_replaces_the_checkpoint_before(recipe_file, monkeypatch):
    recipe = recipe_with(recipe_file, *OPTIONS)
    stop_at_the_last_step(recipe, 1e-3, monkeypatch)
    assert checkpoints_of(recipe) == ["step-00000001", "step-00000002"]
    assert train(recipe).is_dir() and checkpoints_of(recipe) == ["step-00000002"]
