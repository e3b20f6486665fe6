"""What a token cache knows of its rows: which are held out, and which have a copy on the other side.

split.safetensors has an entry for each row of the sources. held-out.jsonl has a line for each held-out row,
which is blank unless the row is a chat.
"""

import itertools
import json
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save

from draftsmith.atomic import replacing, write_whole
from draftsmith.data.copies import RowTable, turn_keys
from draftsmith.data.messages import PROMPT_ID_KEYS
from draftsmith.data.rows import Chat, parse_row
from draftsmith.data.sources import Row, read_rows
from draftsmith.data.tokenise import RowTokeniser
from draftsmith.data.unusable import UnusableRow
from draftsmith.data.values import decoded
from draftsmith.errors import UserError
from draftsmith.recipe.schema import DataSection, Recipe

VERSION = 1
TABLE, CHATS = "split.safetensors", "held-out.jsonl"


class Split:
    """Raises OSError, ValueError, KeyError or SafetensorError unless both files are whole."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        with safe_open(folder / TABLE, "np") as table:
            if table.metadata() != _header(folder):
                raise ValueError(f"{TABLE} has another version, or {CHATS} is cut short")
            self.samples = table.get_tensor("samples")
            self.is_held_out, self.is_shared = table.get_tensor("is_held_out"), table.get_tensor("is_shared")

    def whole_keys(self) -> np.ndarray:
        with safe_open(self.folder / TABLE, "np") as table:
            return table.get_tensor("whole_keys")

    def held_out_lines(self, wanted: np.ndarray) -> Iterator[bytes]:
        """The chats among the wanted rows, as JSON Lines."""
        with (self.folder / CHATS).open("rb") as file:
            yield from filter(bytes.strip, itertools.compress(file, wanted[self.is_held_out]))


def source_rows(data: DataSection, recipe: Recipe) -> Iterator[Row]:
    yield from read_rows(data.train, data.max_rows, recipe)
    yield from read_rows(data.validation, None, recipe)


def write_split(folder: Path, table: RowTable, rows: Iterable[Row] | None) -> None:
    """Reads `rows` as far as the last held-out one. `rows` is None for data that holds no chats."""
    samples, whole_keys = np.asarray(table.samples), table.whole_keys()
    is_held_out = (samples > 0) & np.fromfile(folder / "held_out.bin", bool)[np.cumsum(samples) - 1]
    with replacing(folder / CHATS) as partial, partial.open("w", encoding="utf-8") as file:
        if rows is not None:
            held_out = itertools.compress(rows, is_held_out)
            for key in whole_keys[is_held_out]:
                file.write(_as_line(next(held_out, None), key))
    columns = {
        "samples": samples,
        "whole_keys": whole_keys,
        "is_held_out": is_held_out,
        "is_shared": table.copies_of(is_held_out) | table.copies_of(~is_held_out),
    }
    write_whole(folder / TABLE, save(columns, _header(folder)))


def recover_table(folder: Path, rows: Iterable[Row], tokeniser: RowTokeniser) -> RowTable:
    """For a cache that has tokens but no split, as the first release wrote them.

    Such a cache knows each sample's row only by its number, which files share. Today's readers may treat a
    row otherwise, so one is tokenised again only if its samples cannot be told from the next file's.
    """
    numbers = np.fromfile(folder / "numbers.bin", np.int64)
    with (folder / "dropped.jsonl").open(encoding="utf-8") as file:
        places = {json.loads(line)["place"] for line in file}
    dropped = {int(place.rpartition(":")[2]) for place in places}  # in case the files have moved
    table, done = RowTable(), 0
    for row, following in itertools.pairwise(itertools.chain(rows, [None])):
        assert row
        count = sum(1 for _ in itertools.takewhile(row.number.__eq__, map(int, numbers[done:])))
        is_file_end = following is not None and following.number <= row.number
        if f"{row.source}:{row.number}" in places:
            count = 0
        elif count and is_file_end and (count > 1 or row.number in dropped):
            count = min(count, len(tokeniser(row).samples))
        table.add(count, turn_keys(parse_row(row.value)) if count else [])
        done += count
    if not done == len(numbers) == (folder / "held_out.bin").stat().st_size:
        raise ValueError("the samples do not match the rows")
    return table


def _header(folder: Path) -> dict[str, str]:
    return {"version": str(VERSION), "chat_bytes": str((folder / CHATS).stat().st_size)}


def _as_line(row: Row | None, key: int) -> str:
    try:
        parsed = parse_row(row.value) if row else None
    except UnusableRow:
        parsed = None
    if row is None or parsed is None or turn_keys(parsed)[-1] != key:
        raise UserError("The data changed while it was being read. Run the command again.")
    if not isinstance(parsed, Chat):
        return "\n"
    value = decoded(row.value)
    if value.get("category") is None:  # `eval` groups its results by this
        value = value | {"category": Path(row.source).name}
    if any("prompt_token_ids" in message for message in parsed.messages):  # bulky, and of no use to `eval`
        messages = [{key: m[key] for key in m if key not in PROMPT_ID_KEYS} for m in parsed.messages]
        value = value | {"messages": messages}
    return json.dumps(value, default=str) + "\n"
