"""Hidden states from the target in the training process."""

from collections.abc import Callable
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from draftsmith.features.source import HiddenStates, StatesRequest
from draftsmith.ops.device import take_rows
from draftsmith.target.info import CaptureSpec
from draftsmith.target.model import Target
from draftsmith.target.prefill import Prefill


class LocalSource:
    def __init__(self, target: Target, spec: CaptureSpec, compile_: Literal["auto"] | bool = "auto") -> None:
        self.prefill, self.teacher = Prefill(target, compile_), target.teacher
        self.aux_layers = spec.aux_layers

    def request(self, request: StatesRequest) -> Callable[[], HiddenStates]:
        return partial(self._capture, request)

    def _capture(self, request: StatesRequest) -> HiddenStates:
        pack, with_final = request.pack, len(request.final_rows) > 0
        aux, final = [], []
        for first, part in self.prefill.passes(pack):
            part_aux, part_final = self.prefill.run(part, self.aux_layers, with_final)
            aux.append(_own_rows(part_aux[0], pack.shared[first]))
            final += [_own_rows(part_final[0], pack.shared[first])] if with_final else []
        final_states = take_rows(_joined(final), request.final_rows) if with_final else None
        return HiddenStates(take_rows(_joined(aux), request.aux_rows), final_states)


def _own_rows(states: Tensor, borrowed: int) -> Tensor:
    """A target that cannot share has run the borrowed rows too, and a view would keep them in memory."""
    return states[borrowed:].clone() if borrowed else states


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)
