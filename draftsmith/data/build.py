"""Writes a corpus's files, holding a few bytes a sample in memory.

tokens.bin (int32) and mask.bin (bool) hold the samples end to end, each less the part of its prompt that it
borrows (see `prefixes.py`). lengths.bin, sizes.bin, parents.bin, shared.bin (int32), numbers.bin (int64) and
held_out.bin (bool) have an entry per sample. Version 1 borrows nothing, and lacks the three files for that.
corpus.json has the version, fingerprint and summary.
split.py adds the files that describe the rows.
"""

import hashlib
import json
import os
from array import array
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from draftsmith.data.copies import RowTable
from draftsmith.data.sources import (
    Row,
    count_bytes,
    count_repeats,
    describe_reading,
    read_rows,
    skipped_files,
)
from draftsmith.data.split import source_rows, write_split
from draftsmith.data.tokenise import RowTokeniser, Tokenised, count_workers, tokenise
from draftsmith.data.unusable import Reasons, UnusableRow
from draftsmith.prefixes import PrefixIndex
from draftsmith.recipe.schema import DataSection

VERSION = 2
HELD_OUT_SHARE, MAX_HELD_OUT = 0.02, 256
TYPICAL_ROW_BYTES = 4096


def build(
    folder: Path,
    data: DataSection,
    tokeniser: RowTokeniser,
    rows: Iterable[Row] | None = None,
    given: DataSection | None = None,
) -> None:
    """`rows` stand in for those of `data.train`. The chats of `given` are added for training only."""
    table = _write_samples(folder, data, tokeniser, rows, given)
    write_split(folder, table, None if rows else source_rows(data, tokeniser.recipe))


def _write_samples(
    folder: Path,
    data: DataSection,
    tokeniser: RowTokeniser,
    rows: Iterable[Row] | None,
    given: DataSection | None,
) -> RowTable:
    with (
        (folder / "tokens.bin").open("w+b") as tokens,
        (folder / "mask.bin").open("wb") as mask,
        (folder / "dropped.jsonl").open("w", encoding="utf-8") as dropped,
    ):
        writer = _Writer(tokens, mask, dropped)
        train = map(tokeniser, rows) if rows else _tokenise(tokeniser, data.train, data.max_rows)
        writer.add(data.train, train, is_files=not rows)
        train_rows = len(writer.keys)
        if data.validation:
            writer.add(data.validation, _tokenise(tokeniser, data.validation, None))
            held_out_rows = np.arange(len(writer.keys)) >= train_rows
        else:
            held_out_rows = _hold_out(np.array(writer.keys), data.validation_fraction)
        if given:
            held_out_keys = set(np.array(writer.keys)[held_out_rows].tolist())
            extra = _tokenise(tokeniser, given.train, given.max_rows)
            writer.add_extra(row for row in extra if not row.problem and row.key not in held_out_keys)
            held_out_rows = np.pad(held_out_rows, (0, len(writer.keys) - len(held_out_rows)))
    samples = np.asarray(writer.table.samples)
    held_out = np.repeat(held_out_rows, samples[samples > 0])
    index = writer.prefixes
    columns = {
        "lengths": index.lengths,
        "sizes": writer.sizes,
        "parents": index.parents,
        "shared": index.shared,
    }
    for name, column in columns.items():
        (folder / f"{name}.bin").write_bytes(column.tobytes())
    (folder / "numbers.bin").write_bytes(writer.numbers.tobytes())
    (folder / "held_out.bin").write_bytes(held_out.tobytes())
    writer.digest.update(index.lengths.tobytes() + held_out.tobytes())
    summary = writer.summary | {"validation_samples": int(held_out.sum())}
    if not rows:
        summary |= count_repeats([data.train, data.validation], tokeniser.recipe)
    header = {"version": VERSION, "fingerprint": writer.digest.hexdigest()[:16], "summary": summary}
    (folder / "corpus.json").write_text(json.dumps(header, indent=1), "utf-8")
    return writer.table


def _tokenise(tokeniser: RowTokeniser, sources: list[str], max_rows: int | None) -> Iterator[Tokenised]:
    size = count_bytes(sources)
    workers = count_workers(min(size, max_rows * TYPICAL_ROW_BYTES) if max_rows else size)
    console = Console(stderr=True)
    columns = SpinnerColumn(), TextColumn("Tokenising: {task.completed:,} rows"), TimeElapsedColumn()
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        rows = read_rows(sources, max_rows, tokeniser.recipe)
        yield from progress.track(tokenise(tokeniser, rows, workers))


def _hold_out(keys: np.ndarray, fraction: float | None) -> np.ndarray:
    """The rows with the smallest keys. Chats with the same first message stay on one side if they can."""
    count = round(len(keys) * (HELD_OUT_SHARE if fraction is None else fraction))
    count = min(count, MAX_HELD_OUT) if fraction is None else max(count, int(fraction > 0))
    count = min(count, len(keys) - 1)
    order = keys.argsort(kind="stable")
    held_out = keys < keys[order[count]]
    if held_out.sum() < count / 2:
        held_out[order[:count]] = True
    return held_out


def _read_end(file: IO[bytes], ends: array, sample: int, count: int) -> np.ndarray:
    file.flush()
    return np.frombuffer(os.pread(file.fileno(), 4 * count, ends[sample] - 4 * count), np.int32)


class _Writer:
    def __init__(self, tokens: IO[bytes], mask: IO[bytes], dropped: IO[str]) -> None:
        self.tokens, self.mask, self.dropped = tokens, mask, dropped
        self.sizes, self.numbers, self.keys = array("i"), array("q"), array("q")
        self._ends = array("q")  # in tokens.bin
        self.prefixes = PrefixIndex(partial(_read_end, tokens, self._ends))
        self.table = RowTable()
        self.digest = hashlib.sha256()
        counts = ["rows", "samples", "tokens", "supervised_tokens", "cut", "without_tool_calls", "dropped"]
        counts.append("without_reasoning")
        self.summary: dict[str, Any] = dict.fromkeys(counts, 0) | {"reasons": Reasons()}

    def add(self, sources: list[str], rows: Iterable[Tokenised], is_files: bool = True) -> None:
        before = len(self.keys)
        for row in rows:
            self.summary["rows"] += 1
            self.table.add(len(row.samples), row.turn_keys)
            if row.problem:
                self._drop(f"{row.source}:{row.number}", row.problem)
            else:
                self._keep(row)
        if len(self.keys) == before:
            reasons = self.summary["reasons"]
            lacking = "usable rows" if reasons else "rows"
            skipped = describe_reading({"skipped_files": skipped_files(sources) if is_files else []})
            raise reasons.error(" ".join([f"There are no {lacking} in {', '.join(sources)}.", *skipped]))

    def add_extra(self, rows: Iterable[Tokenised]) -> None:
        for row in rows:
            self.summary["rows"] += 1
            self.table.add(len(row.samples), row.turn_keys)
            self._keep(row)

    def _keep(self, row: Tokenised) -> None:
        self.keys.append(row.key)
        self.summary["cut"] += row.is_cut
        self.summary["without_tool_calls"] += row.loses_calls
        self.summary["without_reasoning"] += row.loses_reasoning
        for tokens, mask in row.samples:
            first = min(self.prefixes.add(tokens), int(mask.argmax()))
            for file, values in ((self.tokens, tokens), (self.mask, mask)):
                file.write(values[first:].tobytes())
                self.digest.update(values.tobytes())
            self.sizes.append(len(tokens) - first)
            self._ends.append(self.tokens.tell())
            self.numbers.append(row.number)
            self.summary["samples"] += 1
            self.summary["tokens"] += len(tokens)
            self.summary["supervised_tokens"] += int(np.count_nonzero(mask))

    def _drop(self, place: str, problem: UnusableRow) -> None:
        entry = {"place": place, "reason": problem.reason, "detail": problem.detail}
        self.dropped.write(json.dumps(entry) + "\n")
        self.summary["dropped"] += 1
        self.summary["reasons"].add(place, problem)
