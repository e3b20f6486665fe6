"""The run directory: one run at a time, and never over someone else's files."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import yaml
from filelock import FileLock, Timeout

from draftsmith.errors import UserError
from draftsmith.files import write_whole
from draftsmith.models.formats.write import check_destination
from draftsmith.recipe import Recipe

HEADER = "# Written by Draftsmith: this run's recipe, with every default filled in.\n"
# What a run writes over, once it has written its recipe.
OUTPUTS = (
    "recipe.yaml",
    "metrics.jsonl",
    "checkpoints",
    "report.html",
    "eval.json",
    "bench.json",
    "trace.json",
)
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


def _check_contents(folder: Path) -> None:
    # Listed first: a run that starts meanwhile writes its recipe before the rest, and so is known by it.
    found, recipe_file = [name for name in OUTPUTS if (folder / name).exists()], folder / "recipe.yaml"
    if found and not (recipe_file.is_file() and recipe_file.read_bytes().startswith(HEADER.encode())):
        raise UserError(
            f"{folder / found[0]} is not from a Draftsmith run. Move it, or choose another output_dir."
        )
    check_destination(folder / "draft")


def write_recipe(recipe: Recipe) -> None:
    text = yaml.safe_dump(recipe.model_dump(mode="json"), sort_keys=False, allow_unicode=True)
    write_whole(recipe.output_dir / "recipe.yaml", (HEADER + text).encode())
