"""Causal flash attention over segments of any lengths in one call: torch's own kernel, or flash-attn's.

Tensors are contiguous [rows, heads, head_dim]. A segment's last query sees all its keys, and each query
before it sees one fewer. With a window, a query sees only that many of its newest keys. A kernel returns
the output and its log-sum-exp, [rows, heads], both differentiable.
"""

import functools
from collections.abc import Callable, Sequence
from importlib.metadata import distributions
from typing import Any, NamedTuple

import numpy as np
import torch
from packaging.version import Version
from torch import Tensor

from draftsmith.ops.backend import Backend
from draftsmith.ops.device import to_device, upcast

MIN_FLASH_ATTN = Version("4.0.0b43")
# Widths of keys and values, by major compute capability. A backward pass needs at least 9.
_COMMON_WIDTHS = {(64, 64), (96, 96), (128, 128), (192, 128)}
FLASH_ATTN_WIDTHS = {9: _COMMON_WIDTHS | {(256, 256)}, 10: _COMMON_WIDTHS}

Flash = Callable[..., tuple[Tensor, Tensor]]


class Segments(NamedTuple):
    query_edges: Tensor
    key_edges: Tensor
    max_queries: int
    max_keys: int

    @classmethod
    def of(cls, queries: Sequence[int], keys: Sequence[int], device: torch.device) -> "Segments":
        query_edges, key_edges = (np.cumsum([0, *each], dtype=np.int32) for each in (queries, keys))
        # Told of one query a segment, torch's kernel takes a path for decoding that regroups the heads.
        max_queries = max(*queries, 2)
        return cls(to_device(query_edges, device), to_device(key_edges, device), max_queries, max(keys))


def find_flash(
    backend: Backend, queries: Tensor, values: Tensor, softcap: float | None = None
) -> Flash | None:
    """flash-attn's kernel if it is installed and takes such heads, else torch's if that does."""
    if not backend.is_gpu(queries) or queries.dtype not in (torch.bfloat16, torch.float16):
        return None
    major = torch.cuda.get_device_capability(queries.device)[0] if queries.is_cuda else 8
    width, value_width = queries.shape[-1], values.shape[-1]
    if (width, value_width) in FLASH_ATTN_WIDTHS.get(major, ()) and has_flash_attn():
        return functools.partial(flash_attn, softcap=softcap or 0.0)
    fits = major >= 8 and width == value_width <= 256 and width % 8 == 0
    return functools.partial(torch_flash, backend) if fits and not softcap else None


@functools.cache
def has_flash_attn() -> bool:
    """Not by importing it: flash-attn 2 installs a package of the same name, with another interface."""
    return any(Version(each.version) >= MIN_FLASH_ATTN for each in distributions(name="flash-attn-4"))


def flash_attn(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    segments: Segments,
    window: int | None,
    scale: float | None = None,
    softcap: float = 0.0,
) -> tuple[Tensor, Tensor]:
    from flash_attn.cute import flash_attn_varlen_func

    output, lse = flash_attn_varlen_func(
        queries,
        keys,
        values,
        cu_seqlens_q=segments.query_edges,
        cu_seqlens_k=segments.key_edges,
        max_seqlen_q=segments.max_queries,
        max_seqlen_k=segments.max_keys,
        softmax_scale=scale,
        causal=True,
        window_size=(window - 1, 0) if window else (None, None),
        softcap=softcap,
        return_lse=True,
    )
    return output, lse.t()


def torch_flash(
    backend: Backend,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    segments: Segments,
    window: int | None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor]:
    options = {"scale": scale, "window_size_left": window - 1 if window else -1, "window_size_right": 0}
    output, lse = _TorchFlash.apply(queries, keys, values, segments, options, backend)
    return output, lse.t()


class _TorchFlash(torch.autograd.Function):
    """`torch.nn.attention.varlen` wraps the same two operators, but drops the log-sum-exp's gradient."""

    @staticmethod
    def forward(
        ctx: Any,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        segments: Segments,
        options: dict[str, Any],
        backend: Backend,
    ) -> tuple[Tensor, Tensor]:
        output, lse, *randomness, _ = torch.ops.aten._flash_attention_forward(
            queries, keys, values, *segments, 0.0, True, False, **options
        )
        ctx.arguments, ctx.options, ctx.backend = (*segments, 0.0, True, *randomness), options, backend
        ctx.save_for_backward(queries, keys, values, output, lse)
        return output, lse

    @staticmethod
    def backward(ctx: Any, grad: Tensor, lse_grad: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, output, lse = ctx.saved_tensors
        grad = grad.contiguous()
        output = ctx.backend.fused(absorb_lse_gradient, output, grad, lse_grad.t().contiguous())
        grads = torch.ops.aten._flash_attention_backward(
            grad, *inputs, output, lse, *ctx.arguments, **ctx.options
        )
        return *grads, None, None, None


def absorb_lse_gradient(output: Tensor, grad: Tensor, lse_grad: Tensor) -> Tensor:
    """Flash kernels take no gradient for the log-sum-exp. It would be subtracted from <grad, output>,
    their only use of the output, so move the output along `grad` by that much."""
    wide = upcast(grad)
    squared = wide.square().sum(-1).clamp_min(torch.finfo(wide.dtype).tiny)
    return torch.addcmul(upcast(output), wide, (lse_grad / squared)[..., None], value=-1).to(output.dtype)
