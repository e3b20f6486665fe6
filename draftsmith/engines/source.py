"""The seam between the trainer and wherever hidden states come from."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from draftsmith.data.pack import Features, Pack
from draftsmith.teacher import Teacher

PACKS_AHEAD = 4


@dataclass(frozen=True)
class Request:
    """Some rows of a pack, ascending. Either list may be empty."""

    pack: Pack
    aux_rows: np.ndarray
    final_rows: np.ndarray
    # The ranks of a sequence-parallel group each request their own rows of the same pack, under one name.
    name: str = ""  # no other pack of this process group's life has it
    reader: int = 0
    readers: int = 1

    @classmethod
    def whole(cls, pack: Pack, name: str = "") -> "Request":
        rows = np.arange(len(pack.tokens))
        return cls(pack, rows, rows, name)


class FeatureSource(Protocol):
    teacher: Teacher

    def request(self, request: Request) -> Callable[[], Features]:
        """Calling the result waits for the features.

        Training and validation each make their requests from a thread of their own, at most
        PACKS_AHEAD + 1 packs early, and the main thread waits for each one's in order.
        """
