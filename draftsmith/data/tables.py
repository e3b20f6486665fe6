"""The rows of a CSV or TSV file, and the lines of a text file of prompts."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import IO, Any

from draftsmith.data.json_files import numbered_lines, open_text
from draftsmith.data.logs import REQUEST_KEYS
from draftsmith.data.rows import CHAT_KEYS, PROMPT_KEYS
from draftsmith.data.unusable import UnusableRow
from draftsmith.data.values import MAX_ROW_CHARACTERS, TOO_LONG

COLUMNS = (*CHAT_KEYS, *PROMPT_KEYS, *REQUEST_KEYS, "turns", "text", "input_ids", "custom_id")
SEPARATORS = ",\t;|"
MAX_TITLE_LINES = 20
NOT_UTF8 = re.compile("[\udc80-\udcff]|\0.\0")  # or UTF-16 with no byte-order mark


def read_prompts(path: Path) -> Iterator[tuple[int, Any]]:
    with open_text(path) as file:
        for number, line in enumerate(_lines(file), 1):
            if prompt := line.lstrip("\ufeff").strip():
                yield number, {"prompt": prompt}


def read_table(path: Path, paths: Collection[str]) -> Iterator[tuple[int, Any]]:
    """Each row's first line and its cells by column. `paths` are those of `data.fields`."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    named = {*paths, *(re.split(r"[.\[]", path)[0] for path in paths)}
    with open_text(path) as file:
        lines = _lines(file)
        above, separator, header = _find_header(lines, named)
        for number, cells in _records(lines, separator, above):
            if any(cell.strip() for cell in cells[len(header) :]):
                detail = f"put a cell that holds {separator!r} in double quotes"
                yield number, UnusableRow("the row has more cells than the header", detail)
            elif (
                any(map(str.strip, cells)) and _names(cells, named) != header
            ):  # as in files joined end to end
                yield number, {name: cell for name, cell in zip(header, cells, strict=False) if name and cell}


def _lines(file: IO[str]) -> Iterator[str]:
    for number, line in numbered_lines(file):
        if NOT_UTF8.search(line):
            raise ValueError(f'line {number} is not UTF-8. Save the file as UTF-8 ("CSV UTF-8" in Excel).')
        yield line


def _find_header(lines: Iterator[str], named: set[str]) -> tuple[int, str, list[str]]:
    """The first line that names a column that is read, with its number and separator."""
    first = ""
    for number, line in enumerate(itertools.islice(lines, MAX_TITLE_LINES), 1):
        first = first or line.strip()
        splits = {
            separator: _names(next(csv.reader([line], delimiter=separator)), named)
            for separator in SEPARATORS
        }
        if fitting := [each for each, names in splits.items() if {*COLUMNS, *named} & set(names)]:
            separator = max(fitting, key=lambda each: len(splits[each]))
            if twice := [name for name, uses in Counter(splits[separator]).items() if name and uses > 1]:
                raise ValueError(f"two columns are named '{twice[0]}'. Rename one.")
            return number, separator, splits[separator]
    if not first:
        return 0, ",", []
    raise ValueError(
        f"it has no header with a column such as prompt or messages: it begins with {first[:200]!r}. "
        "Add a header, or name the columns in data.fields."
    )


def _names(cells: list[str], named: set[str]) -> list[str]:
    names = (cell.lstrip("\ufeff").strip() for cell in cells)
    return [name if name in named else "_".join(name.lower().split()) for name in names]


def _records(lines: Iterator[str], separator: str, above: int) -> Iterator[tuple[int, list[str]]]:
    number, size = above + 1, 0

    def limited() -> Iterator[str]:
        nonlocal size
        for line in lines:
            if (size := size + len(line)) > MAX_ROW_CHARACTERS:
                raise ValueError(
                    f"the row at line {number} is {TOO_LONG}, or has a quote that is never closed."
                )
            yield line

    reader = csv.reader(limited(), delimiter=separator, strict=True)
    try:
        for cells in reader:
            yield number, cells
            number, size = above + reader.line_num + 1, 0
    except csv.Error as error:
        raise ValueError(
            f"the quotes of the row at line {number} do not pair up ({error}). "
            "Put such a cell in double quotes, and double the quotes inside it."
        ) from None
