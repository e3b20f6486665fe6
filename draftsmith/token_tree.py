"""Documents laid out in rows, with each shared prefix once. With no shared prefix, they lie end to end.

A document's own rows are consecutive, and follow the rows that it borrows. The order is depth first, so the
rows that descend from a row follow it directly. Documents ABCD and ABCEF give the rows A B C D C E F.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from draftsmith.prefixes import MIN_SHARED, find_forest


@dataclass(frozen=True)
class TokenTree:
    lengths: np.ndarray  # [documents]
    tokens: np.ndarray  # [rows] int64
    positions: np.ndarray  # [rows] within any document that has the row
    paths: np.ndarray  # [places] the row of each token of the documents, as if those lay end to end

    @staticmethod
    def of_lengths(lengths: Sequence[int]) -> "TokenTree":
        """Documents that share nothing, with tokens of no meaning."""
        return lay_out([np.full(length, index) for index, length in enumerate(lengths)])[0]

    @cached_property
    def starts(self) -> np.ndarray:
        """Each document's first place."""
        return np.cumsum(self.lengths) - self.lengths

    @cached_property
    def last_rows(self) -> np.ndarray:
        return self.paths[self.starts + self.lengths - 1]

    @cached_property
    def own(self) -> np.ndarray:
        """How many rows each document adds."""
        return np.diff(self.last_rows, prepend=-1)

    @cached_property
    def shared(self) -> np.ndarray:
        """How many rows each document borrows."""
        return self.lengths - self.own

    @cached_property
    def owners(self) -> np.ndarray:
        """The first document that has each row."""
        return np.arange(len(self.lengths)).repeat(self.own)

    @cached_property
    def ends(self) -> np.ndarray:
        """For each row, the row after its last descendant."""
        ends = np.empty_like(self.tokens)
        for path in self.split(self.paths):
            ends[path] = path[-1] + 1
        return ends

    def places_of(self, rows: np.ndarray) -> np.ndarray:
        return self.starts[self.owners[rows]] + self.positions[rows]

    def documents_of(self, places: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.starts, places, side="right") - 1

    def split(self, by_place: np.ndarray) -> list[np.ndarray]:
        return np.split(by_place, self.starts[1:])

    def documents(self) -> list[np.ndarray]:
        """Each one's tokens."""
        return self.split(self.tokens[self.paths])

    def rows_of(self, is_chosen: np.ndarray) -> np.ndarray:
        """Marks the rows that some chosen document has."""
        is_used = np.zeros(len(self.tokens), bool)
        is_used[self.paths[is_chosen.repeat(self.lengths)]] = True
        return is_used

    def subtree(self, is_chosen: np.ndarray) -> "TokenTree":
        """Some of its documents. Their rows keep their order."""
        is_used = self.rows_of(is_chosen)
        paths = (np.cumsum(is_used) - 1)[self.paths[is_chosen.repeat(self.lengths)]]
        return TokenTree(self.lengths[is_chosen], self.tokens[is_used], self.positions[is_used], paths)


def lay_out(documents: Sequence[np.ndarray], min_shared: int = MIN_SHARED) -> tuple[TokenTree, np.ndarray]:
    """The tree, and the index in `documents` of each of its documents.

    The longest of those that begin alike is the trunk, so a path is made of few runs of rows.
    """
    by_length = np.argsort([-len(tokens) for tokens in documents], kind="stable")
    forest = find_forest([documents[index] for index in by_length], min_shared)
    # Documents that share nothing keep their order.
    order = sorted(forest.in_tree_order(range(len(documents))), key=lambda i: by_length[forest.roots[i]])
    own_rows = dict(
        zip(order, np.split(np.arange(forest.own.sum()), np.cumsum(forest.own[order])[:-1]), strict=True)
    )
    tree = TokenTree(
        forest.lengths[order],
        np.concatenate([documents[by_length[i]][forest.shared[i] :] for i in order]).astype(np.int64),
        np.concatenate([np.arange(forest.shared[i], forest.lengths[i]) for i in order]),
        np.concatenate([forest.join(i, own_rows.__getitem__) for i in order]),
    )
    return tree, by_length[order]
