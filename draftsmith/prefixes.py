"""Which samples begin alike, so that a shared prefix is computed and stored once.

A sample *borrows* its first rows from an earlier one, its parent, and *owns* the rest. The last token that
the two have in common is not borrowed, so every row has one next token, and every sample owns a row.
"""

from array import array
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

MIN_SHARED = 64  # rows; a template's first few tokens would not repay gathering their keys
MAX_BRANCHES = 1 << 15  # that an index remembers, so its memory does not grow with the corpus

Piece = tuple[int, int]  # an owner, and how many of its own rows are used


@dataclass(frozen=True)
class Forest:
    lengths: np.ndarray
    parents: np.ndarray  # the owner of the last borrowed row, which has a lower index, or -1
    shared: np.ndarray  # how many rows are borrowed

    @staticmethod
    def unshared(lengths: np.ndarray) -> "Forest":
        return Forest(lengths, np.full(len(lengths), -1), np.zeros_like(lengths))

    @staticmethod
    def concatenate(forests: Sequence["Forest"]) -> "Forest":
        firsts = np.cumsum([0, *(len(each.lengths) for each in forests[:-1])])
        parents = [
            np.where(each.parents < 0, -1, each.parents + first)
            for each, first in zip(forests, firsts, strict=True)
        ]
        lengths, shared = [each.lengths for each in forests], [each.shared for each in forests]
        return Forest(*map(np.concatenate, (lengths, parents, shared)))

    @cached_property
    def own(self) -> np.ndarray:
        return self.lengths - self.shared

    @cached_property
    def roots(self) -> np.ndarray:
        """The owner of each sample's first row."""
        roots = np.where(self.parents < 0, np.arange(len(self.parents)), self.parents)
        while (roots[roots] != roots).any():
            roots = roots[roots]
        return roots

    def pieces(self, sample: int, length: int | None = None) -> list[Piece]:
        """Where its rows are, from the first on."""
        pieces, stop = [], int(self.lengths[sample]) if length is None else length
        while sample >= 0:
            if (start := int(self.shared[sample])) < stop:
                pieces.append((sample, stop - start))
            sample, stop = int(self.parents[sample]), min(start, stop)
        return pieces[::-1]

    def join(self, sample: int, own: Callable[[int], np.ndarray]) -> np.ndarray:
        """A value for each of its rows, given those of each owner's own rows."""
        return np.concatenate([own(owner)[:rows] for owner, rows in self.pieces(sample)])

    def in_tree_order(self, samples: Iterable[int]) -> list[int]:
        """Depth first, so that each shares most with the one before it."""
        return sorted(samples, key=lambda sample: [(owner, -rows) for owner, rows in self.pieces(sample)])

    def count_rows(self, samples: Iterable[int], reach: dict[int, int] | None = None) -> int:
        """The rows that they have between them, beyond those of `reach`, which is extended to hold them."""
        reach, added = {} if reach is None else reach, 0
        for sample in samples:
            for owner, rows in self.pieces(sample):
                more = max(rows - reach.get(owner, 0), 0)
                reach[owner], added = reach.get(owner, 0) + more, added + more
        return added

    def with_owners(self, samples: np.ndarray) -> np.ndarray:
        """The samples in their order, each after all those that it borrows from."""
        places = np.full(len(self.lengths), len(samples))
        places[samples[::-1]] = np.arange(len(samples))[::-1]
        for sample in np.flatnonzero(self.parents >= 0)[::-1]:
            places[self.parents[sample]] = min(places[self.parents[sample]], places[sample])
        return np.argsort(places, kind="stable")[: (places < len(samples)).sum()]


class PrefixIndex:
    """A radix tree of the samples added so far. `last_tokens(sample, count)` reads an earlier one's own."""

    def __init__(self, last_tokens: Callable[[int, int], np.ndarray], min_shared: int = MIN_SHARED) -> None:
        self.last_tokens, self.min_shared = last_tokens, min_shared
        self.lengths, self.parents, self.shared = array("i"), array("i"), array("i")
        # By a root's first tokens, or by (owner, position, token) where a branch leaves its owner.
        self._branches: OrderedDict[bytes | tuple[int, int, int], int] = OrderedDict()

    def add(self, tokens: np.ndarray) -> int:
        """Returns how many rows it borrows."""
        parent, shared = -1, 0
        branch: bytes | tuple[int, int, int] | None = None
        if len(tokens) > self.min_shared:
            branch = tokens[: self.min_shared + 1].astype(np.int32).tobytes()
        while branch and branch in self._branches:
            self._branches.move_to_end(branch)
            parent = self._branches[branch]
            start = self.shared[parent]
            common = start + common_length(
                tokens[start:], self.last_tokens(parent, self.lengths[parent] - start)
            )
            shared = common - 1
            branch = (parent, common, int(tokens[common])) if common < len(tokens) else None
        if branch is not None:
            self._branches[branch] = len(self.lengths)
            if len(self._branches) > MAX_BRANCHES:
                self._branches.popitem(last=False)
        self.lengths.append(len(tokens))
        self.parents.append(parent)
        self.shared.append(shared)
        return shared

    def forest(self) -> Forest:
        return Forest(*(np.array(each, np.int64) for each in (self.lengths, self.parents, self.shared)))


def common_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differs = first[:length] != second[:length]
    return int(differs.argmax()) if differs.any() else length


def find_forest(documents: Sequence[np.ndarray], min_shared: int = MIN_SHARED) -> Forest:
    index = PrefixIndex(lambda sample, count: documents[sample][-count:], min_shared)
    for tokens in documents:
        index.add(tokens)
    return index.forest()
