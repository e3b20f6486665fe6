"""The run directory: one run at a time, and never over someone else's files."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import yaml
from filelock import FileLock, Timeout

from draftsmith.errors import UserError
from draftsmith.models.formats.write import check_destination
from draftsmith.recipe import Recipe

HEADER = "# Written by Draftsmith: this run's recipe, with every default filled in.\n"


@contextmanager
def claim(folder: Path) -> Iterator[None]:
    """Only the first rank takes the lock, but each checks, so that none starts work on a refused run."""
    recipe_file = folder / "recipe.yaml"
    if not (recipe_file.is_file() and recipe_file.read_bytes().startswith(HEADER.encode())):
        for path in (recipe_file, folder / "metrics.jsonl", folder / "checkpoints"):
            if path.exists():
                raise UserError(
                    f"{path} is not from a Draftsmith run. Move it, or choose another output_dir."
                )
    check_destination(folder / "draft")
    lock = FileLock(folder / ".lock", timeout=0)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if os.environ.get("RANK", "0") == "0":
            lock.acquire()
    except Timeout:
        raise UserError(f"Another run is using {folder}. Stop it, or choose another output_dir.") from None
    except OSError as error:
        raise UserError(f"Cannot write to {folder}: {error.strerror}. Choose another output_dir.") from None
    try:
        yield
    finally:
        lock.release()


def write_recipe(recipe: Recipe) -> None:
    partial = recipe.output_dir / "recipe.yaml.partial"
    text = yaml.safe_dump(recipe.model_dump(mode="json"), sort_keys=False, allow_unicode=True)
    partial.write_text(HEADER + text, encoding="utf-8")
    partial.replace(recipe.output_dir / "recipe.yaml")
