"""Reduces gradients over the ranks, once a step, while its last backward pass still runs."""

from collections import Counter
from typing import Any

from torch import Tensor

from draftsmith.distributed.world import World
from draftsmith.ops.matmul import gradient_buffer


class Reducer:
    """Every rank reduces the weights in one fixed order. A matrix goes as soon as it and those before it
    have no backward work left; whatever remains goes in `finish`."""

    def __init__(self, matrices: list[Tensor], others: list[Tensor], world: World) -> None:
        """`matrices` come in the order in which their backward passes are expected to end."""
        self.world, self.watched, self.weights = world, matrices, matrices + others
        self._reset()

    def open_use(self, weight: Tensor) -> None:
        self._open_uses[weight] += 1

    def close_use(self, weight: Tensor) -> None:
        self._open_uses[weight] -= 1
        if self._has_started:
            self.start()

    def start(self) -> None:
        """To be called once the step has no forward work left."""
        self._has_started = True
        while self._sent < len(self.watched) and not self._open_uses[self.watched[self._sent]]:
            self._send_next()

    def finish(self) -> None:
        """Leaves the sum over all ranks in this rank's rows of each gradient."""
        while self._sent < len(self.weights):
            self._send_next()
        for work in self._works:
            work.wait()
        for weight in self.weights:
            self.world.replicas.all_reduce(self.world.shards.own(gradient_buffer(weight)))
        self._reset()

    def _send_next(self) -> None:
        self._works += self.world.shards.start_reduce_scatter(gradient_buffer(self.weights[self._sent]))
        self._sent += 1

    def _reset(self) -> None:
        self._open_uses: Counter[Tensor] = Counter()
        self._works: list[Any] = []
        self._sent, self._has_started = 0, False
