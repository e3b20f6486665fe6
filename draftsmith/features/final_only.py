"""Hidden states for a draft that reads no aux layer, but the target's final state."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from draftsmith.features.source import FeatureSource, HiddenStates, StatesRequest
from draftsmith.ops.device import take_rows


class FinalOnlySource:
    """Each row is captured, stored and sent once, whether it makes context, teaches, or both."""

    def __init__(self, source: FeatureSource) -> None:
        self.source, self.teacher = source, source.teacher

    def request(self, request: StatesRequest) -> Callable[[], HiddenStates]:
        rows = np.union1d(request.aux_rows, request.final_rows)
        wait = self.source.request(replace(request, aux_rows=rows[:0], final_rows=rows))

        def split() -> HiddenStates:
            states = wait().final
            assert states is not None
            aux, final = (
                take_rows(states, np.searchsorted(rows, each))
                for each in (request.aux_rows, request.final_rows)
            )
            return HiddenStates(aux, final if len(final) else None)

        return split
