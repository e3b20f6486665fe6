"""Which rows are copies of each other.

Answers play no part, since they are regenerated for training and ignored by `eval`. Two chats are copies if
they ask the same for as long as both go on, so a chat that was cut short is a copy of the whole one.
"""

import hashlib
import json
from array import array

import numpy as np

from draftsmith.data.rows import Chat, Completion, Text, Tokens


def turn_keys(row: Chat | Text | Tokens) -> list[int]:
    """For each turn, a hash of all that was asked up to it. The last stands for the whole row."""
    if not isinstance(row, Chat):
        content = (
            [row.prompt] if isinstance(row, Completion) else row.text if isinstance(row, Text) else row.ids
        )
        return [int.from_bytes(hashlib.sha256(json.dumps(content).encode()).digest()[:7])]
    digest, keys = hashlib.sha256(json.dumps(row.tools, sort_keys=True).encode()), []
    for message in row.messages:
        if message["role"] != "assistant":
            digest.update(json.dumps([message["role"], message["content"]]).encode())
        if message["role"] in ("user", "tool"):
            keys.append(int.from_bytes(digest.digest()[:7]))
    return keys


class RowTable:
    """A few numbers for each row of the sources, in order. A dropped row has no samples."""

    def __init__(self) -> None:
        self.samples, self._turns, self._keys = array("i"), array("i"), array("q")

    def add(self, samples: int, keys: list[int]) -> None:
        keys = keys if samples else [-1]  # equal to no hash
        self.samples.append(samples)
        self._turns.append(len(keys))
        self._keys.extend(keys)

    def whole_keys(self) -> np.ndarray:
        return np.asarray(self._keys)[np.cumsum(self._turns) - 1]

    def copies_of(self, chosen: np.ndarray) -> np.ndarray:
        """Marks the other rows that are a copy of a chosen one."""
        keys, turns, whole = np.asarray(self._keys), np.asarray(self._turns), self.whole_keys()
        is_start_of_chosen = is_among(whole, keys[np.repeat(chosen, turns)])
        starts_with_chosen = np.logical_or.reduceat(is_among(keys, whole[chosen]), np.cumsum(turns) - turns)
        return ~chosen & (is_start_of_chosen | starts_with_chosen)


def is_among(keys: np.ndarray, known: np.ndarray) -> np.ndarray:
    """As `np.isin`, which would hold several copies of both."""
    known = np.sort(np.append(known, np.iinfo(np.int64).max))
    return known[np.searchsorted(known, keys)] == keys
