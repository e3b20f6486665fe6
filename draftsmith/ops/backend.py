"""Which fast paths a run uses."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from draftsmith.ops.attention import DEFAULT_KERNELS, allow_kernels
from draftsmith.ops.compiler import set_compilation
from draftsmith.recipe.schema import TrainSection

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

    @contextmanager
    def in_use(self) -> Iterator[None]:
        set_compilation(self.compile)
        allow_kernels(self.attention)
        try:
            yield
        finally:
            set_compilation(False)
            allow_kernels(DEFAULT_KERNELS)
