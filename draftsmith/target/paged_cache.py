"""Keys and values in pages, so that sequences of any lengths share a pass with no padding.

A pass is one row of tokens: first one for each decoding sequence, then pieces of prompts.
"""

import math
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from draftsmith.target.model import Target
from draftsmith.target.packed_attention import masked_attention

PAGED = "draftsmith_paged"
PAGE = 64  # positions
PAGE_GROUP = 16  # attention reads whole groups of pages, since a CPU builds a kernel for each new shape
HIDDEN = -1e30  # the score of a key that is not seen


@dataclass(eq=False)
class Stream:
    """One sequence. Its first `cached` tokens have their keys and values in `pages`."""

    tokens: np.ndarray
    cached: int = 0
    pages: list[int] = field(default_factory=list)

    def reuse_prefix(self, others: Sequence["Stream"]) -> None:
        """Start from the longest prefix that another has cached. The next pass copies pages that both use."""
        for other in others:
            limit = min(other.cached, len(self.tokens) - 1)  # the last token must run, to give logits
            differences = np.flatnonzero(other.tokens[:limit] != self.tokens[:limit])
            shared = int(differences[0]) if len(differences) else limit
            if shared > self.cached:
                self.cached, self.pages = shared, other.pages[: pages_for(shared)]


def pages_for(positions: int) -> int:
    return -(-positions // PAGE)


class PagedCache:
    """The pages in use are always the first ones, so decoding reads them where they lie."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.layers: list[list[Tensor]] = []  # keys and values, each [pages, heads, PAGE, head dim]
        self.size = 0  # the pages that a pass reads

    def run(self, streams: list[Stream], counts: list[int]) -> Tensor:
        """Run each stream's next `count` tokens, for its last final state. Other streams are lost."""
        self._arrange(streams)
        order = sorted(range(len(streams)), key=lambda index: counts[index] > 1)
        current = _Pass(self, [streams[index] for index in order], [counts[index] for index in order])
        config = self.target.decoder.config
        before, config._attn_implementation = config._attn_implementation, PAGED
        token = _current.set(current)
        try:
            # Given no mask, transformers would read the positions back from the GPU to find the documents.
            mask = torch.ones_like(current.tokens, dtype=torch.bool)
            final = self.target.run(
                current.tokens, position_ids=current.positions[None], attention_mask=mask
            )[1]
        finally:
            config._attn_implementation = before
            _current.reset(token)
        for stream, count in zip(streams, counts, strict=True):
            stream.cached += count
        ends = np.cumsum([counts[index] for index in order])[np.argsort(order)]
        return final[0, (ends - 1).tolist()]

    def _arrange(self, streams: list[Stream]) -> None:
        """Give each stream pages of its own for all of its tokens, with no gaps between them."""
        total = sum(pages_for(len(stream.tokens)) for stream in streams)
        free = set(range(total))
        moving = []
        for stream in streams:
            for index, page in enumerate(stream.pages):
                if page in free:
                    free.remove(page)
                else:
                    moving.append((stream, index))
        sources = [stream.pages[index] for stream, index in moving]
        for stream, index in moving:
            stream.pages[index] = free.pop()
        destinations = [stream.pages[index] for stream, index in moving]
        for stream in streams:
            stream.pages += [free.pop() for _ in range(pages_for(len(stream.tokens)) - len(stream.pages))]

        self.size = total + -total % PAGE_GROUP
        moves = torch.tensor([sources, destinations], dtype=torch.long, device=self.target.device)
        for layer in self.layers:
            for index, pool in enumerate(layer):
                if len(pool) < self.size:
                    layer[index] = F.pad(pool, (0, 0) * 3 + (0, self.size + self.size // 4 - len(pool)))
                if moving:
                    layer[index].index_copy_(0, moves[1], pool.index_select(0, moves[0]))


class _Pass:
    def __init__(self, cache: PagedCache, streams: list[Stream], counts: list[int]) -> None:
        self.cache, self.layer = cache, 0
        self.decoding = counts.count(1)
        self.pieces: list[tuple[slice, int, Tensor]] = []  # rows of the pass, cached positions, and pages
        tokens: list[int] = []
        positions: list[int] = []
        pages = []
        owners = np.zeros(cache.size, np.int64)
        ages = np.full(cache.size, -1)  # how far the page's first key lies behind its owner's query
        for row, (stream, count) in enumerate(zip(streams, counts, strict=True)):
            span = range(stream.cached, stream.cached + count)
            if count == 1:
                owners[stream.pages] = row
                ages[stream.pages] = stream.cached - PAGE * np.arange(len(stream.pages))
            else:
                seen = self._tensor(stream.pages[: pages_for(span.stop)])
                self.pieces.append((slice(len(tokens), len(tokens) + count), stream.cached, seen))
            tokens += stream.tokens[span.start : span.stop].tolist()
            positions += span
            pages += [stream.pages[position // PAGE] for position in span]
        self.tokens, self.positions, self.pages = map(self._tensor, ([tokens], positions, pages))
        self.offsets = self.positions % PAGE
        self.owners = self._tensor(owners)
        self.ages = self._tensor(ages[:, None] - np.arange(PAGE))[:, None, None]
        self.biases: dict[int | None, Tensor] = {}  # by window
        self.bags: dict[torch.Size, Tensor] = {}  # by the shape of the weights

    def _tensor(self, values: Any) -> Tensor:
        return torch.as_tensor(values, device=self.cache.target.device)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, window: int | None, options: dict) -> Tensor:
        """All are [rows, heads, head dim]."""
        if self.layer == len(self.cache.layers):
            shape = (self.cache.size, key.shape[1], PAGE)
            self.cache.layers.append([new.new_zeros(*shape, new.shape[2]) for new in (key, value)])
        keys, values = (pool[: self.cache.size] for pool in self.cache.layers[self.layer])
        self.layer += 1
        keys[self.pages, :, self.offsets] = key
        values[self.pages, :, self.offsets] = value

        output = query.new_empty(*query.shape[:2], value.shape[2])
        if self.decoding:
            output[: self.decoding] = self._decode(query[: self.decoding], keys, values, window, options)
        for rows, cached, pages in self.pieces:
            end = cached + rows.stop - rows.start
            seen = [
                pool.index_select(0, pages).transpose(0, 1).flatten(1, 2)[None] for pool in (keys, values)
            ]
            positions = torch.arange(seen[0].shape[2], device=query.device)
            mask = _is_seen(positions[cached:end, None] - positions, window)[None, None]
            piece = query[None, rows].transpose(1, 2)
            output[rows] = masked_attention(None, piece, seen[0], seen[1], mask, **options)[0][0]
        return output

    def _decode(
        self, query: Tensor, keys: Tensor, values: Tensor, window: int | None, options: dict
    ) -> Tensor:
        """Each page meets its owner's query, and one softmax spans an owner's pages."""
        rows, heads, width = query.shape
        query = query.reshape(rows, keys.shape[1], -1, width)
        scores = (query.index_select(0, self.owners) @ keys.mT).float()
        scores *= options.get("scaling") or width**-0.5
        if (softcap := options.get("softcap")) is not None:
            scores = torch.tanh(scores / softcap) * softcap
        if window not in self.biases:
            self.biases[window] = torch.where(_is_seen(self.ages, window), 0, HIDDEN)
        scores += self.biases[window]

        # A sink is one more key, whose value is zero.
        sinks = scores.new_full(query.shape[:3], HIDDEN)
        if options.get("s_aux") is not None:
            sinks[:] = options["s_aux"].view(sinks.shape[1:])
        owners = self.owners[:, None, None].expand(scores.shape[:3])
        peaks = sinks.scatter_reduce(0, owners, scores.amax(-1), "amax")
        scores -= peaks.index_select(0, self.owners)[..., None]
        weights = scores.div_(math.log(2)).exp2_()  # a CPU's `exp` is slow where it underflows
        totals = (sinks - peaks).exp_().scatter_add_(0, owners, weights.sum(-1))
        parts = self._weigh(weights.to(values.dtype), values).float()
        sums = parts.new_zeros(rows, *parts.shape[1:]).index_add_(0, self.owners, parts)
        return (sums / totals[..., None]).view(rows, heads, -1)

    def _weigh(self, weights: Tensor, values: Tensor) -> Tensor:
        """`weights @ values`. For so few rows, a CPU sums embedding bags in half the time of a matmul."""
        if not values.is_cpu:
            return weights @ values
        if weights.shape not in self.bags:
            rows = torch.arange(values.shape[:3].numel(), dtype=torch.int32).view(-1, 1, PAGE)
            self.bags[weights.shape] = rows.expand(-1, weights.shape[2], -1).reshape(-1, PAGE)
        bags, table = self.bags[weights.shape], values.flatten(0, 2)
        sums = F.embedding_bag(bags, table, mode="sum", per_sample_weights=weights.reshape(-1, PAGE))
        return sums.view(*weights.shape[:3], -1)


def _is_seen(age: Tensor, window: int | None) -> Tensor:
    return (age >= 0) & (age < window) if window else age >= 0


def _paged_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: int | None, **options: Any
) -> tuple[Tensor, None]:
    """The "mask" is only the layer's window."""
    query, key, value = (part[0].transpose(0, 1) for part in (query, key, value))
    return _current.get().attend(query, key, value, attention_mask, options)[None], None


_current: ContextVar[_Pass] = ContextVar("current")
AttentionInterface.register(PAGED, _paged_attention)
AttentionMaskInterface.register(PAGED, lambda local_size=None, **_: local_size)
