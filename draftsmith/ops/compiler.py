"""Compiling the small regions that lie between matmuls."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

MAX_VARIANTS = 128  # of one function: a variant per width, unroll step and grad mode


class _Alias(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


def alias(tensor: Tensor) -> Tensor:
    """The same memory, without what Dynamo would find on the tensor or through a view of it: a float32
    gradient of bf16 values, which it refuses, or a mark that the row count varies."""
    return _Alias.apply(tensor)


def run_compiled(function: Callable[..., Any], args: tuple, rows_vary: bool) -> Any:
    """Only the first dimension of each activation may vary, so ragged packs compile once."""
    for leaf in tree_leaves(args):
        if rows_vary and isinstance(leaf, Tensor) and not isinstance(leaf, nn.Parameter) and leaf.dim():
            torch._dynamo.maybe_mark_dynamic(leaf, 0)
    # Dynamo refuses a bf16 weight that has a float32 gradient. Only small ones come here.
    args = tuple(arg.clone() if isinstance(arg, nn.Parameter) else arg for arg in args)
    # Set around each call, since the setting is per thread and a GPU's backward passes have their own.
    limit, torch._dynamo.config.recompile_limit = torch._dynamo.config.recompile_limit, MAX_VARIANTS
    try:
        return _compile(function)(*args)
    finally:
        torch._dynamo.config.recompile_limit = limit


@functools.cache
def _compile(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, dynamic=False, fullgraph=True)
