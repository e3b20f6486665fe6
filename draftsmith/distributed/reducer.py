"""Adds up gradients over the ranks, once a step, while its last backward pass still runs."""

from collections import Counter
from typing import Any

from torch import Tensor, nn

from draftsmith.distributed.world import World
from draftsmith.models.linear import Linear
from draftsmith.ops.matmul import gradient_buffer


class Reducer:
    """Every rank reduces the weights in one fixed order. A matrix goes as soon as it and those before it
    have no backward work left; whatever remains goes in `finish`."""

    def __init__(self, model: nn.Module, world: World) -> None:
        self.world = world
        matrices = {
            name: module.weight for name, module in model.named_modules() if isinstance(module, Linear)
        }
        # The context reads keys, values and `fc`, and its backward pass comes last.
        order = sorted(matrices, key=lambda name: not name.endswith(("k_proj", "v_proj", "fc")))[::-1]
        self.watched = [matrices[name] for name in order if matrices[name].requires_grad]
        watched = set(self.watched)
        self.weights = self.watched + [w for w in model.parameters() if w.requires_grad and w not in watched]
        for weight in self.watched:
            weight.watcher = self  # type: ignore[attr-defined]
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
