"""Rows streamed from files, folders, globs and the Hub."""

import glob
import gzip
import hashlib
import itertools
import json
import re
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import IO, Any

import numpy as np

from draftsmith.data.rows import MAX_NESTING, TOO_DEEP, UnusableRow
from draftsmith.errors import UserError

MAX_ROW_CHARACTERS = 1 << 26
SUFFIXES = (".jsonl", ".json", ".ndjson", ".jsonl.gz", ".json.gz", ".ndjson.gz", ".parquet")
HUB_ID = re.compile(r"(hf://)?(?P<name>\w[\w.-]*/[\w.-]+)(:(?P<config>[^@]+))?(@(?P<split>.+))?")
BETWEEN_ROWS = re.compile(r"[\s,]*")


@dataclass(frozen=True)
class Row:
    source: str
    number: int  # from 1: the line of a JSON Lines file, else the place among the rows
    value: Any  # an UnusableRow where the line could not be read, which `parse_row` raises


def read_rows(sources: list[str], max_rows: int | None = None, seed: int = 0) -> Iterator[Row]:
    """Rows in the order of the sources. A source that does not exist is refused before any is read."""
    parts = _find(sources)
    rows = itertools.chain.from_iterable(map(_read, parts))
    return rows if max_rows is None else itertools.compress(rows, _draw(parts, max_rows, seed))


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
        path = Path(source).expanduser()
        matches = [path] if path.exists() else sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
        files = [file for match in matches for file in (_files_in(match) if match.is_dir() else [match])]
        looks_local = source.lower().endswith((*SUFFIXES, ".gz", ".csv", ".txt")) or path.parent.exists()
        if files:
            parts += dict.fromkeys(files)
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


def _files_in(folder: Path) -> list[Path]:
    return sorted(
        file
        for file in folder.rglob("*")
        if file.name.lower().endswith(SUFFIXES)
        and file.is_file()
        and not any(name.startswith(".") for name in file.relative_to(folder).parts)
    )


def _draw(parts: list[Path | str], count: int, seed: int) -> np.ndarray:
    """Which rows to keep: the same share of every file, chosen by a hash of each row's content.

    So reordering a file keeps the same rows, and a larger count keeps all those of a smaller one.
    """
    hashes, ranks = [], []
    for part in parts:
        digests = (hashlib.sha256(ascii((seed, row.value)).encode()).digest() for row in _read(part))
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
        values = _read_json(part)
    source = str(part)
    try:
        for number, value in values:
            yield Row(source, number, UnusableRow(TOO_DEEP) if _is_too_deep(value) else value)
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise UserError(f"Cannot read {source}: {error}") from None


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        nested = [item for item in level if isinstance(item, (dict, list))]
        if not nested:
            return False
        level = [child for item in nested for child in (item.values() if isinstance(item, dict) else item)]
    return True


def _read_json(path: Path) -> Iterator[tuple[int, Any]]:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    # Bytes that are not UTF-8 become lone surrogates, which cost their own row only.
    with opener(path, "rt", encoding="utf-8-sig", errors="surrogateescape") as file:
        head = file.read(4096).lstrip()
        file.seek(0)
        is_indented = head.partition("\n")[0].strip() == "{"
        yield from enumerate(_values(file), 1) if head.startswith("[") or is_indented else _lines(file)


def _lines(file: IO[str]) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise ValueError(f"line {number} is longer than {MAX_ROW_CHARACTERS:,} characters.")
        if line := line.lstrip("\ufeff").strip():  # files joined end to end keep their byte-order marks
            try:
                yield number, json.loads(line)
            except ValueError as error:
                yield number, UnusableRow("not valid JSON in UTF-8", str(error).replace("line 1 ", ""))
            except RecursionError:
                yield number, UnusableRow(TOO_DEEP)


def _values(file: IO[str]) -> Iterator[Any]:
    """The items of a JSON array, or indented objects one after another, holding one at a time."""
    decode = json.JSONDecoder().raw_decode
    text = file.read(1 << 16).lstrip()
    in_array = text.startswith("[")
    at, number = int(in_array), 1
    while True:
        at = BETWEEN_ROWS.match(text, at).end()  # type: ignore[union-attr]
        if in_array and text.startswith("]", at):
            in_array, at = False, at + 1
            continue
        try:
            value, at = decode(text, at)
        except RecursionError:
            raise ValueError(f"row {number} is {TOO_DEEP}.") from None
        except json.JSONDecodeError as error:
            text, at = text[at:], 0
            if len(text) <= MAX_ROW_CHARACTERS and (more := file.read(max(len(text), 1 << 16))):
                text += more
                continue
            if not text and not in_array:
                return
            limit = (
                f", or is over {MAX_ROW_CHARACTERS:,} characters" if len(text) > MAX_ROW_CHARACTERS else ""
            )
            raise ValueError(f"row {number} is cut short or is not valid JSON{limit}: {error.msg}.") from None
        yield value
        number += 1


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
