"""Tells what Draftsmith wrote from a user's data, where both lie in one folder.

Files are judged one by one, since a run's folder may hold data too. Whatever is written before a run has
its recipe is known without that, so that the first start and every resume read the same rows.
"""

import os
import re
from pathlib import Path

from draftsmith.atomic import starts_with
from draftsmith.recipe.yaml_file import is_run

HASH = "[0-9a-f]{16}"
# Matched at the end of a path.
BY_NAME = re.compile(
    rf"""/(
        {HASH}(\.partial)?/(\w+\.bin|corpus\.json|dropped\.jsonl|held-out\.jsonl|split\.safetensors)
        | {HASH}\.(lock|states|index)
        | cache\.lock
        | held-out-[0-9a-f]{{8}}\.jsonl
        | split\.safetensors
        | [^/]+\.unused-[0-9a-f]{{8}}
        | logs/(bench|regenerate)-[\w-]+\.log
    )(\.partial)?$""",
    re.VERBOSE,
)
RUN_FILES = (
    "recipe.yaml",
    "resolved.yaml",
    "metrics.jsonl",
    "trace.json",
    "wandb-run-id",
    "regenerated.jsonl",
)
RUN_FOLDERS = ("checkpoints", "tensorboard", "wandb")
EXPORT_FILES = ("config.json", "README.md", "model.safetensors", "mask_embedding.pt")
# What each holds, within its first or last bytes.
MARKS = {
    "config.json": b'"draftsmith": {',
    "eval.json": b'"draftsmith": {',
    "bench.json": b'"draftsmith": {',
    "cache.json": b'"aux_layers": [',
    "report.html": b"<!-- Written by Draftsmith.",
}
MARKED_BYTES = 4096


def is_output(file: Path, searched: Path) -> bool:
    """`file` was found below the folder `searched`."""
    file, name = file.absolute(), file.name.removesuffix(".partial")
    folder = file.parent
    if BY_NAME.search(file.as_posix()):
        return True
    if name in MARKS:
        return _is_marked(file, MARKS[name])
    if name in EXPORT_FILES:
        return _is_marked(folder / "config.json", MARKS["config.json"])
    if (
        name == "regenerated.jsonl"
        and folder != searched.absolute()
        and starts_with(file, '{"regenerated": ')
    ):
        return True  # of a run that has not begun to train
    if name in RUN_FILES:
        return is_run(folder)
    if folder.name == "logs" and file.suffix == ".log":
        return is_run(folder.parent)
    return any(parent.name in RUN_FOLDERS and is_run(parent.parent) for parent in file.parents)


def _is_marked(path: Path, mark: bytes) -> bool:
    try:
        with path.open("rb") as file:
            head = file.read(MARKED_BYTES)
            file.seek(max(os.fstat(file.fileno()).st_size - MARKED_BYTES, 0))
            return mark in head or mark in file.read(MARKED_BYTES)
    except OSError:
        return False
