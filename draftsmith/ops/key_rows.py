"""Where attention finds its keys, when documents share rows."""

from typing import NamedTuple

import numpy as np


class KeyRows(NamedTuple):
    """A query's range is one of places, and lies within one document. See `token_tree.py`."""

    paths: np.ndarray  # [places] the row of each
    ends: np.ndarray  # [rows] the row after each one's last descendant

    @classmethod
    def unshared(cls, rows: int) -> "KeyRows":
        return cls(np.arange(rows), np.full(rows, rows))

    @property
    def rows(self) -> int:
        return len(self.ends)

    def outer_bounds(self, starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The ranges in rows. Of the rows from low up to high, a query sees those with `high <= ends`."""
        return self.paths[starts], self.paths[stops - 1] + 1

    def held(self, rows: np.ndarray) -> tuple["KeyRows", np.ndarray]:
        """For a rank that has only these rows, in order. Also gives the places that are left."""
        places = np.flatnonzero(np.isin(self.paths, rows))
        return KeyRows(
            np.searchsorted(rows, self.paths[places]), np.searchsorted(rows, self.ends[rows])
        ), places
