"""How a draft's arithmetic runs. The trainer chooses a backend, and gives it to the draft's modules."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from draftsmith.ops.compiler import run_compiled
from draftsmith.recipe.schema import TrainSection

T = TypeVar("T")

CPU_ROWS = 2048  # of a weight's gradient at a time, so that the matmul's result is added while in cache
TITLES = {"flex": "FlexAttention", "flash": "flash attention", "blockwise": "blockwise attention"}


@dataclass(frozen=True)
class KernelChoice:
    """With nothing set, this is the plain path."""

    compile: bool = False
    attention: tuple[str, ...] = ()  # the first that suits a call serves it, and else plain attention
    fp8: bool = False

    @classmethod
    def asked_for(cls, section: TrainSection, is_gpu: bool) -> "KernelChoice":
        compile_ = is_gpu if section.compile == "auto" else section.compile
        attention: tuple[str, ...] = ("blockwise",)
        if is_gpu and not compile_:  # FlexAttention is fused only by the compiler
            attention = ("flash",)
        elif is_gpu:
            attention = ("flex", "flash") if section.attention == "flex" else ("flash", "flex")
        return cls(compile_, attention, section.precision == "fp8")

    def __str__(self) -> str:
        attention = " or ".join(TITLES[name] for name in self.attention) or "plain attention"
        layers = "compiled layers" if self.compile else "uncompiled layers"
        return f"{attention}, {layers} and FP8" if self.fp8 else f"{attention} and {layers}"


class Watcher(Protocol):
    """Hears of each use of a trained weight in a matmul, and of that use's backward pass."""

    def open_use(self, weight: Tensor) -> None: ...

    def close_use(self, weight: Tensor) -> None: ...


@dataclass(eq=False)
class Backend:
    """The default suits decoding, which is too short to repay compiling."""

    kernels: KernelChoice = field(default_factory=lambda: KernelChoice(attention=("blockwise",)))
    # For each weight that is multiplied in FP8: the copies of its column ranges since the last update.
    fp8_copies: dict[Tensor, dict] = field(default_factory=dict)
    watcher: Watcher | None = None
    flops: int = 0  # of training's matmuls and attention so far

    def is_gpu(self, tensor: Tensor) -> bool:
        """What to branch on wherever a GPU and a CPU differ, so that the planner can rehearse either."""
        return tensor.is_cuda

    def fused(self, region: Callable[..., T], *args: Any, rows_vary: bool = True) -> T:
        """Calls `region`, compiled if the kernels say so."""
        return run_compiled(region, args, rows_vary) if self.kernels.compile else region(*args)

    def grouped_matmul(self, left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
        """`ends` cut the rows of `left` if `right` is a stack, and otherwise the dimension that is summed."""
        return torch.nn.functional.grouped_mm(left, right, offs=ends)

    def add_matmul(self, total: Tensor, left: Tensor, right: Tensor) -> None:
        """`total += left @ right`, where `total` may have the wider dtype."""
        if total.dtype == left.dtype:
            total.addmm_(left, right)
        elif self.is_gpu(total):
            torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
        else:
            for rows, left_rows in zip(total.split(CPU_ROWS), left.split(CPU_ROWS), strict=True):
                rows.add_(left_rows @ right)
