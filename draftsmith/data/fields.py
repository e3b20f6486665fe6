"""`data.fields`: where a row of any other layout keeps what Draftsmith reads."""

import re
from typing import Any

from draftsmith.data.rows import CHAT_KEYS, PROMPT_KEYS
from draftsmith.data.unusable import UnusableRow
from draftsmith.data.values import as_list, decoded
from draftsmith.errors import UserError

LAYOUT_KEYS = {*CHAT_KEYS, *PROMPT_KEYS, "turns", "text", "input_ids", "request"}
MESSAGE_KEYS = ("role", "content")  # whose paths start at a message


class FieldMap:
    def __init__(self, paths: dict[str, str]) -> None:
        self.paths, self.unmatched = paths, set(paths)
        self.seen: list[str] = []  # the fields of one row, for the message

    def __call__(self, value: Any) -> Any:
        """A row in which no path leads anywhere stays as it is, so layouts can be mixed."""
        try:
            row = decoded(value) if self.paths else None
            if not isinstance(row, dict) or "vocabulary_id" in row:  # a regenerated chat
                return value
            self.seen = self.seen or list(row)
            found = self._pick(row, [key for key in self.paths if key not in MESSAGE_KEYS])
            if found.keys() & LAYOUT_KEYS:
                row = {key: item for key, item in row.items() if key not in LAYOUT_KEYS}
            row = row | found
            if self.paths.keys() & MESSAGE_KEYS:
                for key in filter(row.get, CHAT_KEYS):
                    messages = map(decoded, as_list(row[key], "messages"))
                    row[key] = [
                        m | self._pick(m, MESSAGE_KEYS) if isinstance(m, dict) else m for m in messages
                    ]
        except UnusableRow as problem:
            return problem
        return row

    def check(self) -> None:
        """Call it once every row has been seen."""
        if self.unmatched and self.seen:
            key = min(self.unmatched)
            raise UserError(
                f"data.fields.{key} is '{self.paths[key]}', which no row of data.train has. "
                f"The first row has {', '.join(self.seen)}."
            )

    def _pick(self, value: dict, keys: Any) -> dict:
        found = {key: _follow(value, self.paths[key]) for key in keys if key in self.paths}
        found = {key: item for key, item in found.items() if item is not None}
        self.unmatched -= found.keys()
        return found


def _follow(value: Any, path: str) -> Any:
    if path in value:  # a column's name may hold dots
        return value[path]
    for step in filter(None, re.split(r"[.\[\]]", path)):
        value = decoded(value)
        if isinstance(value, list) and re.fullmatch(r"-?[0-9]+", step):
            value = value[int(step)] if -len(value) <= int(step) < len(value) else None
        else:
            value = value.get(step) if isinstance(value, dict) else None
    return value
