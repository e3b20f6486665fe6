"""Rows streamed from files, folders, globs and the Hub."""

import glob
import hashlib
import itertools
import os
import re
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from draftsmith.data.json_files import read_json
from draftsmith.data.values import within_limits
from draftsmith.errors import UserError
from draftsmith.run_directory import is_output

SUFFIXES = (".jsonl", ".json", ".ndjson", ".jsonl.gz", ".json.gz", ".ndjson.gz", ".parquet")
HUB_ID = re.compile(r"(hf://)?(?P<name>\w[\w.-]*/[\w.-]+)(:(?P<config>[^@]+))?(@(?P<split>.+))?")
DRAW_SEED = 0  # not `train.seed`, so that runs with other seeds share their data


@dataclass(frozen=True)
class Row:
    source: str
    number: int  # from 1: the line of a JSON Lines file, else the place among the rows
    value: Any  # an UnusableRow where the row could not be read, which `parse_row` raises


def read_rows(sources: list[str], max_rows: int | None = None) -> Iterator[Row]:
    """Rows in the order of the sources. A source that does not exist is refused before any is read."""
    parts = _find(sources)
    rows = itertools.chain.from_iterable(map(_read, parts))
    return rows if max_rows is None else itertools.compress(rows, _draw(parts, max_rows))


def identify(sources: list[str]) -> list[str]:
    """Strings that change when the content of the sources does."""
    identities = []
    for part in _find(sources):
        if isinstance(part, str):
            identities.append(_load_hub(part)._fingerprint)
            continue
        try:
            with part.open("rb") as file:
                identities.append(hashlib.file_digest(file, "sha256").hexdigest())
        except OSError as error:
            raise UserError(f"Cannot read {part}: {error.strerror}.") from None
    return identities


def count_bytes(sources: list[str]) -> int:
    """The size as stored, a guide to how much work the sources are."""
    parts = _find(sources)
    return sum(
        part.stat().st_size if isinstance(part, Path) else _load_hub(part).data.nbytes for part in parts
    )


def _find(sources: list[str]) -> list[Path | str]:
    """Files as paths, Hub ids as strings."""
    parts: list[Path | str] = []
    for source in sources:
        if not source:
            raise UserError("The name of a data source is empty. Give a file, folder, glob or Hub id.")
        path = Path(os.path.expanduser(source))  # noqa: PTH111 (pathlib's fails on an unknown user)
        try:
            base, matches = _matches(path)
        except OSError as error:
            raise UserError(f"Cannot read {source}: {error.strerror}.") from None
        found = [file for match in matches for file in (_files_in(match) if match.is_dir() else [match])]
        # A file's own name asks for it, also at the end of a pattern.
        files = [file for file in found if file.name == path.name or not is_output(file, base)]
        looks_local = source.lower().endswith((*SUFFIXES, ".gz", ".csv", ".txt")) or path.parent.exists()
        if files:
            parts += dict.fromkeys(files)
        elif found:
            raise UserError(
                f"{source} holds only files that Draftsmith wrote, such as {found[0]}. "
                "To read one as data, name the file itself."
            )
        elif matches:
            raise UserError(f"The folder {source} holds no data: no name ends in {', '.join(SUFFIXES)}.")
        elif HUB_ID.fullmatch(source) and (source.startswith("hf://") or not looks_local):
            parts.append(source)
        else:
            raise UserError(
                f"No file or folder matches {source} (from {Path.cwd()}). For Hub data, write hf://owner/name."
            )
    for part in parts:
        if isinstance(part, Path) and not part.is_file():
            raise UserError(f"{part} is not a regular file. Data is read more than once, so save it to one.")
    return parts


def _matches(path: Path) -> tuple[Path, list[Path]]:
    """The part of the path that exists, taken as it is, brackets and all; and what the rest matches there."""
    base = next(each for each in (path, *path.parents) if each.exists())
    names = glob.glob(str(path.relative_to(base)), root_dir=base, recursive=True)  # noqa: PTH207
    return base, [path] if base == path else sorted(base / name for name in names)


def _files_in(folder: Path) -> list[Path]:
    return sorted(
        file
        for file in folder.rglob("*")
        if file.name.lower().endswith(SUFFIXES)
        and file.is_file()
        and not any(name.startswith(".") for name in file.relative_to(folder).parts)
    )


def _draw(parts: list[Path | str], count: int) -> np.ndarray:
    """Which rows to keep: the same share of every file, chosen by a hash of each row's content.

    So reordering a file keeps the same rows, and a larger count keeps all those of a smaller one.
    """
    hashes, ranks = [], []
    for part in parts:
        digests = (hashlib.sha256(ascii((DRAW_SEED, row.value)).encode()).digest() for row in _read(part))
        hashes.append(np.fromiter((int.from_bytes(digest[:8]) for digest in digests), np.uint64))
        ranks.append(hashes[-1].argsort(kind="stable").argsort() / max(len(hashes[-1]), 1))
    order = np.lexsort((np.concatenate(hashes), np.concatenate(ranks)))
    keep = np.zeros(len(order), bool)
    keep[order[:count]] = True
    return keep


def _read(part: Path | str) -> Iterator[Row]:
    values: Iterable[tuple[int, Any]]
    if isinstance(part, str):
        values = enumerate(map(_without_nulls, _load_hub(part)), 1)
    elif part.suffix.lower() == ".parquet":
        values = enumerate(map(_without_nulls, _read_parquet(part)), 1)
    else:
        values = read_json(part)
    source = str(part)
    try:
        for number, value in values:
            yield Row(source, number, within_limits(value))
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise UserError(f"Cannot read {source}: {error}") from None


def _read_parquet(path: Path) -> Iterator[dict]:
    import pyarrow.parquet

    with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
        for batch in file.iter_batches(batch_size=256):
            yield from batch.to_pylist()


@cache
def _load_hub(source: str) -> Any:
    match = HUB_ID.fullmatch(source)
    assert match
    try:
        import datasets

        return datasets.load_dataset(match["name"], match["config"], split=match["split"] or "train")
    except Exception as error:  # the Hub, its HTTP client and each file reader have their own kinds
        raise UserError(
            f"{source} is not a file or folder (from {Path.cwd()}), and loading it as Hub data "
            f"(owner/name[:config][@split]) failed: {error}"
        ) from None


def _without_nulls(value: Any) -> Any:
    """Arrow gives each object every key that any row has, which would add arguments to tool calls."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list) and value and isinstance(value[0], dict | list):
        return [_without_nulls(item) for item in value]
    return value
