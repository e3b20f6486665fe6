"""Small compiled regions around plain matrix products."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

Function = TypeVar("Function", bound=Callable[..., Any])

MAX_VARIANTS = 128  # of one function: a variant per width, unroll step and grad mode

_is_enabled = False
_meta_type = "meta"
_stand_in: Callable[..., Any] | None = None


def set_compilation(enabled: bool) -> None:
    """Training on a GPU turns this on. Decoding and CPU runs are too short to repay it."""
    global _is_enabled
    _is_enabled = enabled


def is_compilation_on() -> bool:
    return _is_enabled or _stand_in is not None


@contextmanager
def rehearsal(meta_type: str, stand_in: Callable[..., Any] | None = None) -> Iterator[None]:
    """For the planner. Meta tensors take the paths of this type of device, and `stand_in`, given the
    function and its arguments, runs in place of each compiled region."""
    global _meta_type, _stand_in
    _meta_type, _stand_in = meta_type, stand_in
    try:
        yield
    finally:
        _meta_type, _stand_in = "meta", None


def device_type(device: torch.device) -> str:
    """What to branch on wherever a GPU and a processor differ."""
    return _meta_type if device.type == "meta" else device.type


def compiled(function: Function, *, rows_vary: bool = True) -> Function:
    """Only the first dimension of each activation may vary, so ragged packs compile once."""

    @functools.cache
    def build() -> Callable[..., Any]:
        return torch.compile(function, dynamic=False, fullgraph=True)

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        if _stand_in:
            return _stand_in(function, *args)
        if not _is_enabled or torch.compiler.is_compiling():
            return function(*args)
        for leaf in tree_leaves(args) if rows_vary else ():
            if isinstance(leaf, Tensor) and not isinstance(leaf, nn.Parameter) and leaf.dim():
                torch._dynamo.maybe_mark_dynamic(leaf, 0)
        # Set on each call, since the setting is per thread and a GPU's backward passes have their own.
        torch._dynamo.config.recompile_limit = MAX_VARIANTS
        # Dynamo refuses a bf16 weight that has a float32 gradient. Only small ones come here.
        return build()(*(arg.clone() if isinstance(arg, nn.Parameter) else arg for arg in args))

    return cast(Function, call)


def upcast(tensor: Tensor) -> Tensor:
    return tensor.to(upcast_dtype(tensor))


def upcast_dtype(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)
