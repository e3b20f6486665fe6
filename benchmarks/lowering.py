"""`benchmarks.counts`, with each compiled region's launches and bytes as Inductor lowers it for an H100.

python -m benchmarks.lowering [--algorithm eagle3] [--workload chat] [--precision bf16] [--detail]

It needs a CUDA build of torch, and no GPU. A kernel moves each of its buffers once, however often it
loops over them, and matmuls inside a region count as the region's.
"""

import tests.gpu_builds.driver  # noqa: F401  isort: skip  (it must load before torch)

from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import numpy as np
from torch._inductor.scheduler import Scheduler
from torch.utils._python_dispatch import _disable_current_modes

from benchmarks import counts
from benchmarks.counts import Pass
from tests.gpu_builds import cards
from tests.gpu_builds.calls import Call

_lowered: dict[str, list[Pass]] = {}  # with bytes as multiples of the floor, which serve any number of rows


def lower(region: Callable[..., Any], args: tuple, floors: list[Pass]) -> list[Pass]:
    call = Call(region, args)
    if call.layout not in _lowered:
        _lowered[call.layout] = [
            Pass(real.launches, real.bytes / floor.bytes)
            for real, floor in zip(_schedule(call), floors, strict=True)
        ]
    return [
        Pass(real.launches, real.bytes * floor.bytes)
        for real, floor in zip(_lowered[call.layout], floors, strict=True)
    ]


def _schedule(call: Call) -> list[Pass]:
    passes, generate = [], Scheduler.codegen

    def record(scheduler: Scheduler) -> None:
        moved = [node.get_read_write_buffers_sizes() for node in scheduler.nodes]
        passes.append(Pass(np.count_nonzero(moved), sum(moved)))
        generate(scheduler)

    with (
        _disable_current_modes(),
        patch.object(Scheduler, "codegen", record),
        patch.object(cards, "_build_kernel"),
    ):
        cards.build(cards.H100, call.replay)
    return passes


if __name__ == "__main__":
    with patch("torch.cuda.is_available", return_value=False):  # or AdamW would ask the pretended driver
        counts.main(__doc__, lower)
