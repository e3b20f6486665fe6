"""Attention from plain matmuls. It needs no compiler, and is what the fused kernels are checked against."""

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from draftsmith.ops.device import to_device, upcast
from draftsmith.ops.key_rows import KeyRows


class Chunked:
    """A few queries at a time, and again in the backward pass, so that memory is bounded at any length."""

    MAX_SCORES = 1 << 26

    def __init__(self, starts: np.ndarray, stops: np.ndarray, keys: KeyRows) -> None:
        (self.starts, self.stops), self.ends = keys.outer_bounds(starts, stops), keys.ends

    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        span = int(self.stops.max() - self.starts.min())
        size = max(1, self.MAX_SCORES // (queries.shape[1] * span))
        chunks = [
            checkpoint(
                self._attend, first, chunk, keys, values, use_reentrant=False, preserve_rng_state=False
            )
            for first, chunk in zip(range(0, len(queries), size), queries.split(size), strict=True)
        ]
        outputs, lses = zip(*chunks, strict=True)
        return torch.cat(outputs), torch.cat(lses)

    def _attend(self, first: int, queries: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        starts, stops = (bounds[first : first + len(queries)] for bounds in (self.starts, self.stops))
        low, high = int(starts.min()), int(stops.max())
        span = torch.arange(low, high, device=queries.device)
        lows, highs = (to_device(bounds, span.device)[:, None] for bounds in (starts, stops))
        is_hidden = (span < lows) | (span >= highs) | (highs > to_device(self.ends[low:high], span.device))
        grouped = upcast(queries).unflatten(1, (keys.shape[1], -1)) * queries.shape[-1] ** -0.5
        scores = torch.einsum("nkgd,tkd->nkgt", grouped, upcast(keys[low:high]))
        scores = scores.masked_fill(is_hidden[:, None, None], -torch.inf)
        output = torch.einsum("nkgt,tkd->nkgd", scores.softmax(-1).to(values.dtype), values[low:high])
        return output.flatten(1, 2), scores.logsumexp(-1).flatten(1)
