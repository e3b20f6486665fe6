"""The interface between the trainer and wherever hidden states come from."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from draftsmith.data.pack import Pack
from draftsmith.target.teacher import Teacher

PACKS_AHEAD = 4


@dataclass(frozen=True)
class StatesRequest:
    """Some rows of a pack, ascending. Either list may be empty."""

    pack: Pack
    aux_rows: np.ndarray
    final_rows: np.ndarray
    # The ranks of a sequence-parallel group each request their own rows of the same pack, under one name.
    name: str = ""  # unique for the life of the process group
    reader: int = 0
    readers: int = 1
    shares_final: bool = False  # another reader may want final rows, though this one wants none

    @classmethod
    def whole(cls, pack: Pack, name: str = "") -> "StatesRequest":
        rows = np.arange(len(pack.tokens))
        return cls(pack, rows, rows, name)

    def only(self, is_chosen: np.ndarray) -> "StatesRequest":
        """The same request, for only the rows that some of the pack's documents own."""
        keeps, moved = is_chosen[self.pack.owners], np.cumsum(self.pack.rows_of(is_chosen)) - 1
        aux, final = (moved[rows[keeps[rows]]] for rows in (self.aux_rows, self.final_rows))
        return replace(
            self,
            pack=self.pack.select(is_chosen),
            aux_rows=aux,
            final_rows=final,
            shares_final=len(self.final_rows) > 0,
        )


@dataclass(frozen=True)
class HiddenStates:
    """The target's hidden states at the rows asked for. Row t belongs to token t: nothing is shifted."""

    aux: Tensor  # [rows, aux layers * hidden size], shallowest first
    final: Tensor | None  # [rows, hidden size], after the final norm; None if no row was asked for

    def by_slot(self) -> Tensor:
        """Of a whole pack: [rows, aux layers + 1, hidden size]."""
        assert self.final is not None
        return torch.cat([self.aux, self.final], 1).unflatten(1, (-1, self.final.shape[1]))


class FeatureSource(Protocol):
    teacher: Teacher

    def request(self, request: StatesRequest) -> Callable[[], HiddenStates]:
        """Calling the result waits for the hidden states.

        Training and validation each make their requests from a thread of their own, at most
        PACKS_AHEAD + 1 packs early, and the main thread waits for each one's in order.
        """
