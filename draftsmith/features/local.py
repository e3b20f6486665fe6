"""Hidden states from the target in the training process."""

from collections.abc import Callable
from functools import partial
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from draftsmith.features.source import HiddenStates, StatesRequest
from draftsmith.ops.device import to_device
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
        inputs = to_device(np.stack([pack.tokens, pack.positions]), self.prefill.target.device)
        passes = self.prefill.passes(pack.lengths.tolist())
        outputs = [
            self.prefill.run(part[:1], part[1:], lengths, self.aux_layers, with_final)
            for part, lengths in zip(inputs.split(list(map(sum, passes)), 1), passes, strict=True)
        ]
        aux, final = zip(*outputs, strict=True)
        final_states = _take(final, request.final_rows) if with_final else None
        return HiddenStates(_take(aux, request.aux_rows), final_states)


def _take(parts: tuple[Tensor, ...], rows: np.ndarray) -> Tensor:
    states = (parts[0] if len(parts) == 1 else torch.cat(parts, 1))[0]
    return states if len(rows) == len(states) else states.index_select(0, to_device(rows, states.device))
