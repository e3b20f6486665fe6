"""A row's values as text, lists and objects, however loosely they were saved, and the limits on a row."""

import json
import math
import re
from collections.abc import Iterator
from typing import Any

from draftsmith.data.unusable import UnusableRow

MAX_NESTING, MAX_ROW_CHARACTERS = 64, 1 << 24
TOO_DEEP = f"nested more than {MAX_NESTING} deep"
TOO_LONG = f"longer than {MAX_ROW_CHARACTERS:,} characters"
NOT_TEXT = "holds an image or another part that is not text"

TEXT_PARTS = ("text", "input_text", "output_text")
MEDIA = re.compile(
    r"(input_)?(image|img|video|audio)s?(_?(url|path|file|bytes|base64)s?)?|pixel_values", re.IGNORECASE
)


def as_fields(value: Any, what: str) -> dict:
    """Without those that are null, or NaN, which is how pandas saves a gap."""
    value = decoded(value)
    if not isinstance(value, dict):
        raise UnusableRow(f"{what} is not an object")
    fields = {
        key: item
        for key, item in value.items()
        if item is not None and not (isinstance(item, float) and math.isnan(item))
    }
    for key in filter(MEDIA.fullmatch, fields):
        if fields[key] not in ("", [], "[]"):
            raise UnusableRow(NOT_TEXT, key)
    return fields


def as_list(value: Any, what: str) -> list:
    value = decoded(value)
    if not isinstance(value, list | dict):
        raise UnusableRow(f"expected a list of {what}")
    return value if isinstance(value, list) else [value]


def as_ids(value: Any) -> list[int]:
    ids = as_list(value, "token ids")
    if not set(map(type, ids)) <= {int}:
        raise UnusableRow("token ids are not whole numbers")
    return ids


def as_text(content: Any) -> str:
    if isinstance(content, str):
        return _encodable(content)
    if type(content) in (int, float):
        return str(content)
    parts = content if isinstance(content, list) else [content]
    return _encodable("".join(part if isinstance(part, str) else _text_of(part) for part in parts))


def is_parts(content: Any) -> bool:
    """Tells content parts from a tool's result that happens to be a list or an object."""
    parts = content if isinstance(content, list) else [content]
    kinds = [str(part.get("type")) for part in parts if isinstance(part, dict)]
    return any(MEDIA.fullmatch(kind) or (kind in TEXT_PARTS and parts is content) for kind in kinds)


def as_json(value: Any) -> Any:
    """Unchanged, but refused if it would crash a template or a tokenizer."""
    for leaf in _leaves(value):
        if isinstance(leaf, str):
            _encodable(leaf)
        elif not isinstance(leaf, int | float | None):
            raise UnusableRow("content is not text", type(leaf).__name__)
    return value


def first_given(fields: dict, keys: tuple[str, ...]) -> Any:
    for key in keys:
        if key in fields and fields[key] not in ("", []):
            return fields[key]
    return None


def decoded(value: Any) -> Any:
    """Columns of mixed type are often stored as JSON text."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError:
        return value
    except RecursionError:
        raise UnusableRow(TOO_DEEP) from None


def within_limits(row: Any) -> Any:
    """The row, or the UnusableRow that says which limit it exceeds."""
    try:
        characters = sum(len(leaf) for leaf in _leaves(row) if isinstance(leaf, str))
    except UnusableRow as problem:
        return problem
    return row if characters <= MAX_ROW_CHARACTERS else UnusableRow(TOO_LONG)


def _leaves(value: Any) -> Iterator[Any]:
    """Every key and plain value, level by level. One number stands for a list of token ids."""
    level = [value]
    for _ in range(MAX_NESTING + 1):
        below: list = []
        for item in level:
            if isinstance(item, str):  # first, as the most common
                yield item
            elif isinstance(item, dict):
                below += (*item, *item.values())
            elif isinstance(item, list):
                is_ids = item and type(item[0]) is int and set(map(type, item)) == {int}
                below += item[:1] if is_ids else item
            else:
                yield item
        if not (level := below):
            return
    raise UnusableRow(TOO_DEEP)


def _text_of(part: Any) -> str:
    if not isinstance(part, dict):
        raise UnusableRow("content is not text", type(part).__name__)
    part = as_fields(part, "a part")
    if (kind := str(part.get("type") or "text")).lower() not in TEXT_PARTS:
        raise UnusableRow(NOT_TEXT, kind)
    if not isinstance(part.get("text"), str):
        raise UnusableRow("content is not text", f"an object with {', '.join(part) or 'no fields'}")
    return part["text"]


def _encodable(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise UnusableRow("text is not valid UTF-8") from None
    return text
