"""The rows of a JSON Lines file or a JSON array, one at a time."""

import gzip
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from draftsmith.data.unusable import UnusableRow
from draftsmith.data.values import MAX_ROW_CHARACTERS, TOO_DEEP, TOO_LONG

BETWEEN_ROWS = re.compile(r"[\s,]*")
OPENS_AS_JSON = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')
READ_CHARACTERS = 1 << 16


def read_json(path: Path) -> Iterator[tuple[int, Any]]:
    """Each row's number and value. Raises ValueError where the rest of the file cannot be read."""
    with open_text(path) as file:
        head = file.read(4096).lstrip()
        file.seek(0)
        is_indented = head.partition("\n")[0].strip() == "{"
        yield from enumerate(_items(file), 1) if head.startswith("[") or is_indented else _lines(file)


def open_text(path: Path) -> IO[str]:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    # Bytes that are not UTF-8 become lone surrogates, which in JSON cost their own row only.
    return opener(path, "rt", encoding="utf-8-sig", errors="surrogateescape")


def holds_json(path: Path) -> bool:
    """Whatever its name says."""
    if not path.is_file():  # a pipe would wait for its writer
        return False
    try:
        with open_text(path) as file:
            return bool(OPENS_AS_JSON.match(file.read(4096)))
    except (OSError, EOFError, zlib.error):
        return False


def numbered_lines(file: IO[str]) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise ValueError(f"line {number} is {TOO_LONG}. Write one chat on each line.")
        yield number, line


def _lines(file: IO[str]) -> Iterator[tuple[int, Any]]:
    for number, line in numbered_lines(file):
        if line := line.lstrip("\ufeff").strip():  # files joined end to end keep their byte-order marks
            try:
                yield number, json.loads(line)
            except ValueError as error:
                yield number, UnusableRow("not valid JSON in UTF-8", str(error).replace("line 1 ", ""))
            except RecursionError:
                yield number, UnusableRow(TOO_DEEP)


def _items(file: IO[str]) -> Iterator[Any]:
    """The items of a JSON array, or indented objects one after another."""
    decode = json.JSONDecoder().raw_decode
    text = file.read(READ_CHARACTERS).lstrip()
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
            if (room := MAX_ROW_CHARACTERS - len(text)) <= 0:
                raise ValueError(f"row {number} is {TOO_LONG}, or is not valid JSON: {error.msg}.") from None
            if more := file.read(min(max(len(text), READ_CHARACTERS), room)):
                text += more
                continue
            if not text and not in_array:
                return
            raise ValueError(f"row {number} is cut short or is not valid JSON: {error.msg}.") from None
        yield value
        number += 1
