"""The one attention primitive: a range of context keys and a few private keys, in one softmax."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from draftsmith.ops import kernels
from draftsmith.ops.backend import Backend
from draftsmith.ops.device import to_device, upcast
from draftsmith.ops.flash import find_flash
from draftsmith.ops.key_rows import KeyRows
from draftsmith.ops.plain import Chunked


class QueryRanges:
    """Range n sees the context's places from starts[n], where its document begins, up to stops[n]. The token
    after them is at positions[n]. A round's range stops at its anchor."""

    holds_whole_context = True

    def __init__(
        self,
        starts: np.ndarray,
        stops: np.ndarray,
        positions: np.ndarray,
        keys: KeyRows,
        device: torch.device,
    ) -> None:
        self.starts, self.stops, self.host_positions = starts, stops, positions
        self.keys, self.device = keys, device
        self._kernels: dict[tuple, Callable[..., tuple[Tensor, Tensor]]] = {}

    @cached_property
    def positions(self) -> Tensor:
        return to_device(self.host_positions, self.device)

    @cached_property
    def last_rows(self) -> Tensor:
        return to_device(self.keys.paths[self.stops - 1], self.device)

    def bounds(self, window: int | None, offsets: range) -> np.ndarray:
        """Starts and stops of one query per range and offset, at the range's position plus that offset."""
        starts, stops = self.starts.repeat(len(offsets)), self.stops.repeat(len(offsets))
        if window:
            starts = np.maximum(starts, stops + np.tile(offsets, len(self.stops)) - window + 1)
        return np.stack([starts, stops])

    def kernel(self, backend: Backend, window: int | None, offsets: range) -> kernels.Kernel:
        key = (window, offsets) if window else (len(offsets),)
        if key not in self._kernels:
            self._kernels[key] = self._build_kernel(backend, window, offsets)
        return self._kernels[key]

    def block_kernel(
        self, backend: Backend, window: int | None, offsets: range, causal: bool
    ) -> Callable[..., tuple[Tensor, Tensor]]:
        """FlexAttention over the context and over the private keys, of which each query brings one."""
        key = (window, offsets, causal)
        if key not in self._kernels:
            starts, stops = self.bounds(window, offsets)
            queries = np.arange(len(starts))
            firsts = queries - queries % len(offsets)
            private = np.stack([firsts, queries + 1 if causal else firsts + len(offsets)])
            flex = kernels.Flex(backend, starts, stops, self.keys, self.device, private)
            self._kernels[key] = _metered(backend, starts, stops, flex)
        return self._kernels[key]

    def share(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """The keys and values of these ranges' own rows, in the form that kernels take."""
        return keys, values

    def _build_kernel(self, backend: Backend, window: int | None, offsets: range) -> kernels.Kernel:
        starts, stops = self.bounds(window, offsets)
        return choose_kernel(backend, starts, stops, self.keys)


def choose_kernel(backend: Backend, starts: np.ndarray, stops: np.ndarray, keys: KeyRows) -> kernels.Kernel:
    """The choice waits for the first call, since it depends on the heads."""
    kernel = None

    def build(queries: Tensor, values: Tensor) -> kernels.Kernel:
        for name in backend.kernels.attention:
            flash = find_flash(backend, queries, values) if name == "flash" else None
            if flash and kernels.Runs.suit(starts, stops, keys):
                return kernels.Runs(starts, stops, keys, queries.device, flash)
            if name == "blockwise" and not backend.is_gpu(queries):
                return kernels.Blockwise(backend, starts, stops, keys)
            if name == "flex":
                return kernels.Flex(backend, starts, stops, keys, queries.device)
        return Chunked(starts, stops, keys)

    def chosen(queries: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        nonlocal kernel
        kernel = kernel or build(queries, values)
        return kernel(queries, keys, values)

    return _metered(backend, starts, stops, chosen)


def _metered(
    backend: Backend, starts: np.ndarray, stops: np.ndarray, kernel: Callable[..., tuple[Tensor, Tensor]]
) -> Callable[..., tuple[Tensor, Tensor]]:
    pairs = int((stops - starts).sum())

    def metered(queries: Tensor, *keys_and_values: Tensor) -> tuple[Tensor, Tensor]:
        if torch.is_grad_enabled():
            backend.flops += 12 * pairs * queries.shape[1] * queries.shape[2]
        return kernel(queries, *keys_and_values)

    return metered


def pad_context(backend: Backend, heads: Tensor) -> Tensor:
    """Keys or values at the length that FlexAttention takes, so that no call has to pad them again."""
    if backend.kernels.attention[:1] != ("flex",):
        return heads
    return kernels.pad_heads(heads, kernels.Flex.key_rows(len(heads)))


def attend(
    backend: Backend,
    queries: Tensor,
    context: tuple[Tensor, Tensor],
    ranges: QueryRanges,
    window: int | None,
    offsets: range,
    private: tuple[Tensor, Tensor] | None = None,
    causal: bool = False,
) -> Tensor:
    """Each range has a slot at its position plus each offset. Queries are [ranges * slots, heads, head_dim];
    private keys and values, seen only from their own range, are [ranges, count, kv heads, head_dim].
    If causal, slot j sees the private keys up to j."""
    if private is None:
        return ranges.kernel(backend, window, offsets)(queries, *context)[0].flatten(1)
    is_block = private[0].shape[1] == len(offsets) > 1
    if is_block and ranges.holds_whole_context and "flex" in backend.kernels.attention:
        kernel = ranges.block_kernel(backend, window, offsets, causal)
        return kernel(queries, *context, *(each.flatten(0, 1) for each in private))[0].flatten(1)
    output, lse = ranges.kernel(backend, window, offsets)(queries, *context)
    queries, output, lse = (each.unflatten(0, (-1, len(offsets))) for each in (queries, output, lse))
    return backend.fused(_merge_private, queries, output, lse, *private, causal).flatten(0, 1).flatten(1)


def _merge_private(
    queries: Tensor, output: Tensor, lse: Tensor, keys: Tensor, values: Tensor, causal: bool
) -> Tensor:
    slots, kv_heads = queries.shape[1], keys.shape[2]

    def grouped(tensor: Tensor) -> Tensor:  # -> [ranges, kv heads, slots * heads per kv head, last]
        return upcast(tensor.unflatten(2, (kv_heads, -1)).transpose(1, 2).flatten(2, 3))

    scores = _matmul(grouped(queries), upcast(keys).permute(0, 2, 3, 1)) * queries.shape[-1] ** -0.5
    if causal:
        slot = torch.arange(slots, device=scores.device)
        is_ahead = slot > slot.repeat_interleave(scores.shape[2] // slots)[:, None]
        scores = scores.masked_fill(is_ahead, -torch.inf)
    # The whole context counts as one more key, whose score is its log-sum-exp.
    scores = torch.cat([grouped(lse[..., None]), scores], -1)
    shares = (scores - scores.logsumexp(-1, keepdim=True)).exp()  # over so few, compiling `softmax` warns
    context_share, private_shares = shares.split([1, keys.shape[1]], -1)
    merged = _matmul(private_shares, upcast(values).transpose(1, 2)).addcmul(context_share, grouped(output))
    return merged.to(queries.dtype).unflatten(2, (slots, -1)).transpose(1, 2).flatten(2, 3)


def _matmul(left: Tensor, right: Tensor) -> Tensor:
    if torch.compiler.is_compiling() and left.shape[-2] <= 16:  # too thin for a matrix kernel; fuse it
        return (left[..., None] * right[..., None, :, :]).sum(-2)
    return left @ right
