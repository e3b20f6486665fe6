"""Attention over a context whose rows are spread over ranks: Ulysses inside, a ring outside.

Ulysses exchanges rows for heads: keys and values once per pack, queries and outputs at each call. Round
the ring it is the queries that travel, and partial outputs that come back. A tile's queries are fewer
than a long context's keys, and the keys' gradient then never leaves its rank. A station is one Ulysses
group on the ring.
"""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from draftsmith.distributed.group import Group, SequenceGroup
from draftsmith.ops.attention import QueryRanges, choose_kernel
from draftsmith.ops.backend import Backend
from draftsmith.ops.device import to_device, upcast_dtype
from draftsmith.ops.kernels import Kernel
from draftsmith.ops.key_rows import KeyRows


class ShardedQueryRanges(QueryRanges):
    """This rank's ranges, given those of every rank of the group and the pack rows that each holds."""

    holds_whole_context = False

    def __init__(self, everyone: list[QueryRanges], rows: list[np.ndarray], group: SequenceGroup) -> None:
        own = everyone[group.all.rank]
        super().__init__(own.starts, own.stops, own.host_positions, own.keys, own.device)
        width = group.ulysses.size
        self.group, self.own_rows = group, rows[group.all.rank]
        self.stations = [everyone[first : first + width] for first in range(0, len(everyone), width)]
        self.station_rows = rows[group.ring.rank * width : (group.ring.rank + 1) * width]

    @cached_property
    def last_rows(self) -> Tensor:
        held = np.searchsorted(self.own_rows, self.keys.paths[self.stops - 1])
        return to_device(held.clip(max=len(self.own_rows) - 1), self.device)  # only a filler misses

    def share(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        ulysses, kv_heads = self.group.ulysses, keys.shape[1]
        if ulysses.size == 1:
            return keys, values
        copies = math.lcm(kv_heads, ulysses.size) // kv_heads  # so that the heads divide among the ranks
        both = torch.stack([keys, values], 2).repeat_interleave(copies, 1)
        both = _rows_for_heads(both, [len(rows) for rows in self.station_rows], ulysses)
        order = to_device(np.argsort(np.concatenate(self.station_rows)), self.device)
        return both[:, :, 0].index_select(0, order), both[:, :, 1].index_select(0, order)

    def _build_kernel(self, backend: Backend, window: int | None, offsets: range) -> Kernel:
        ring, ulysses = self.group.ring, self.group.ulysses
        keys, places = self.keys.held(np.sort(np.concatenate(self.station_rows)))
        visitors = []
        for distance in range(ring.size):
            station = self.stations[(ring.rank - distance) % ring.size]
            bounds = np.concatenate([ranges.bounds(window, offsets) for ranges in station], axis=1)
            visitors.append(_Visitor(backend, np.searchsorted(places, bounds), keys, self.device))
        counts = [len(ranges.stops) * len(offsets) for ranges in self.stations[ring.rank]]

        def kernel(queries: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
            queries = _rows_for_heads(queries, counts, ulysses)
            if ring.size == 1:
                output, lse = visitors[0](queries, keys, values)
            else:
                partials = _Ring.apply(queries, keys, values, visitors, ring)
                output, lse = backend.fused(_merge_partials, *partials)
            return _heads_for_rows(output, counts, ulysses), _heads_for_rows(lse, counts, ulysses)

        return kernel


def _rows_for_heads(tensor: Tensor, counts: list[int], group: Group) -> Tensor:
    """[own rows, heads, ...] -> [everyone's rows, own heads, ...]"""
    by_rank = tensor.unflatten(1, (group.size, -1)).transpose(0, 1).flatten(0, 1)
    return group.all_to_all(by_rank, [len(tensor)] * group.size, counts)


def _heads_for_rows(tensor: Tensor, counts: list[int], group: Group) -> Tensor:
    by_rank = group.all_to_all(tensor, counts, [counts[group.rank]] * group.size)
    return by_rank.unflatten(0, (group.size, -1)).transpose(0, 1).flatten(1, 2)


class _Visitor:
    """One station's queries against this station's keys, of which some of them may see none."""

    def __init__(self, backend: Backend, bounds: np.ndarray, keys: KeyRows, device: torch.device) -> None:
        seeing = np.flatnonzero(bounds[0] < bounds[1])
        self.count, self.seeing = bounds.shape[1], to_device(seeing, device)
        starts, stops = bounds[:, seeing]
        self.kernel = choose_kernel(backend, starts, stops, keys) if len(seeing) else None

    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        if self.kernel and len(self.seeing) == self.count:
            return self.kernel(queries, keys, values)
        output = torch.zeros_like(queries)
        lse = queries.new_full(queries.shape[:2], -torch.inf, dtype=upcast_dtype(queries))
        if self.kernel is None:
            return output, lse
        seen_output, seen_lse = self.kernel(queries.index_select(0, self.seeing), keys, values)
        return output.index_copy(0, self.seeing, seen_output), lse.index_copy(0, self.seeing, seen_lse)


def _merge_partials(outputs: Tensor, lses: Tensor) -> tuple[Tensor, Tensor]:
    """Each is [rows, stations, heads, ...]."""
    return (outputs * lses.softmax(1)[..., None]).sum(1).to(outputs.dtype), lses.logsumexp(1)


class _Ring(torch.autograd.Function):
    """One function for all the hops, so that every rank sends in the same order in both directions."""

    @staticmethod
    def forward(
        ctx: Any, queries: Tensor, keys: Tensor, values: Tensor, visitors: list[_Visitor], ring: Group
    ) -> tuple[Tensor, Tensor]:
        ctx.visitors, ctx.ring, ctx.graphs = visitors, ring, []
        ctx.keys = keys.detach()

        def attend(distance: int, visiting: list[Tensor]) -> list[Tensor]:
            with torch.set_grad_enabled(any(ctx.needs_input_grad)):
                inputs = [tensor.detach().requires_grad_() for tensor in (*visiting, keys, values)]
                partials = visitors[distance](*inputs)
            ctx.graphs.append((inputs, partials))
            return [partial.detach() for partial in partials]

        replies = _circulate(ring, [[queries]] * ring.size, [v.count for v in visitors], attend)
        outputs, lses = zip(*replies, strict=True)
        return torch.stack(outputs, 1), torch.stack(lses, 1)

    @staticmethod
    def backward(ctx: Any, outputs_grad: Tensor, lses_grad: Tensor) -> tuple[Tensor | None, ...]:
        keys_grad, values_grad = ctx.keys.new_zeros((2, *ctx.keys.shape), dtype=upcast_dtype(ctx.keys))

        def differentiate(distance: int, grads: list[Tensor]) -> list[Tensor]:
            inputs, partials = ctx.graphs.pop(0)
            if ctx.visitors[distance].kernel is None:
                return [torch.zeros_like(inputs[0])]
            queries_grad, keys_part, values_part = torch.autograd.grad(partials, inputs, grads)
            keys_grad.add_(keys_part)
            values_grad.add_(values_part)
            return [queries_grad]

        messages = [list(pair) for pair in zip(outputs_grad.unbind(1), lses_grad.unbind(1), strict=True)]
        replies = _circulate(ctx.ring, messages, [v.count for v in ctx.visitors], differentiate)
        return torch.stack([reply[0] for reply in replies]).sum(0), keys_grad, values_grad, None, None


def _circulate(
    ring: Group,
    messages: list[list[Tensor]],
    visiting_rows: list[int],
    answer: Callable[[int, list[Tensor]], list[Tensor]],
) -> list[list[Tensor]]:
    """Have message d answered by the rank d ahead. Transfers run while earlier messages are answered."""

    def send(tensors: list[Tensor], rows: int, distance: int) -> tuple[list[Tensor], list[Any], list[Tensor]]:
        outgoing = [tensor.contiguous() for tensor in tensors]  # kept until they have left
        if not distance:
            return outgoing, [], outgoing
        incoming = [tensor.new_empty(rows, *tensor.shape[1:]) for tensor in outgoing]
        return incoming, ring.start_send_recv(outgoing, incoming, distance), outgoing

    def receive(incoming: list[Tensor], works: list[Any], outgoing: list[Tensor]) -> list[Tensor]:
        for work in works:
            work.wait()
        return incoming

    arrivals = [send(message, visiting_rows[d], d) for d, message in enumerate(messages)]
    replies = [send(answer(d, receive(*arrival)), visiting_rows[0], -d) for d, arrival in enumerate(arrivals)]
    return [receive(*reply) for reply in replies]
