"""The run directory: one run at a time, and never over someone else's files."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from draftsmith import report
from draftsmith.errors import UserError
from draftsmith.formats.write import check_destination
from draftsmith.recipe.schema import Recipe
from draftsmith.recipe.yaml_file import RESOLVED_RECIPE, RUN_RECIPE, is_run, read_run_recipe

# What a run writes over.
OUTPUTS = (RUN_RECIPE, RESOLVED_RECIPE, "metrics.jsonl", "checkpoints", "trace.json", "split.safetensors")
TRAINING_KEYS = {"loss": True, "train": {"lr", "lr_decay", "warmup", "weight_decay", "clip", "precision"}}
CANNOT_WRITE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES)


@contextmanager
def claim(folder: Path) -> Iterator[None]:
    """Only the first rank takes the lock, but each checks, so that none starts work on a refused run."""
    lock = FileLock(folder / ".lock", timeout=0)
    try:
        _check_contents(folder)
        folder.mkdir(parents=True, exist_ok=True)
        if os.environ.get("RANK", "0") == "0":
            lock.acquire()
    except Timeout:
        raise UserError(f"Another run is using {folder}. Stop it, or choose another output_dir.") from None
    except OSError as error:
        raise UserError(f"Cannot write to {folder}: {error.strerror}. Choose another output_dir.") from None
    try:
        yield
    except OSError as error:
        if error.errno not in CANNOT_WRITE:
            raise
        raise UserError(
            f"Cannot write to {error.filename or folder}: {error.strerror}. Mend that, and the same command "
            "resumes."
        ) from None
    finally:
        lock.release()


def check_no_draft_is_replaced(folder: Path) -> None:
    """For a run that has no checkpoint to resume from."""
    draft = folder / "draft"
    if not (draft / "model.safetensors").exists():
        return
    earlier = read_run_recipe(folder)
    if not earlier or earlier.train.max_steps != 0:
        raise UserError(
            f"{draft} holds a draft, and there is no checkpoint to resume from, so training would start "
            f"again and replace it. Choose another output_dir, with draft.init_from={draft} to train it "
            "further. Or move that folder away."
        )


def check_settings_are_unchanged(recipe: Recipe, steps: int) -> None:
    """For a run that has no step left to train."""
    earlier = read_run_recipe(recipe.output_dir) or recipe
    then, now = (each.model_dump(include=TRAINING_KEYS) for each in (earlier, recipe))  # type: ignore[arg-type]
    changes = "".join(
        f"\n  {section}.{key} was {then[section][key]}, and is now {value}"
        for section, keys in now.items()
        for key, value in keys.items()
        if then[section][key] != value
    )
    if changes:
        raise UserError(
            f"This run finished at step {steps}, so new settings would train nothing:{changes}\nRaise "
            "train.epochs or train.max_steps to go on with them, or choose another output_dir to start again."
        )


def _check_contents(folder: Path) -> None:
    # Listed first: a run that starts meanwhile writes its recipe before the rest, and so is known by it.
    found = [name for name in OUTPUTS if (folder / name).exists()]
    if not is_run(folder):
        if found:
            raise UserError(
                f"{folder / found[0]} is not from a Draftsmith run. Move it, or choose another output_dir."
            )
        report.check_files(folder, *report.RESULTS)  # `eval` and `bench` may have been here first
    check_destination(folder / "draft")
