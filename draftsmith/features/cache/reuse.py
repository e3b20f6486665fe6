"""How much host memory a run takes, unasked, to keep hidden states for later epochs."""

from dataclasses import dataclass

import numpy as np

KEPT_SHARE, UNTOUCHED_SHARE = 0.5, 0.25  # of the memory that is free and not reserved


@dataclass(frozen=True)
class Reuse:
    samples: np.ndarray  # those worth keeping, the most read first
    reserved: int  # bytes that a node's ranks and engines will need besides

    def budget(self, free: int) -> int:
        return int(KEPT_SHARE * max(free - self.reserved, 0))

    def min_free(self, free: int) -> int:
        """With less than this, other jobs have taken memory since `free` was read, and no more is kept."""
        return self.reserved + int(UNTOUCHED_SHARE * max(free - self.reserved, 0))
