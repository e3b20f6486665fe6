"""From records to the rows that a trainer asked for, prefetched to its device."""

import math
import mmap
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from draftsmith.data.pack import Pack
from draftsmith.features.source import HiddenStates, StatesRequest
from draftsmith.prefixes import Forest
from draftsmith.transport.record import Layout

_spare_memory: dict[int, SimpleQueue[mmap.mmap]] = {}  # a pool of free blocks, by the log2 of their size


class RowRange(NamedTuple):
    """Consecutive rows of one record."""

    record: int
    row: int  # the first, within the record
    size: int
    destination: int  # the index of the first among the rows asked for


class Records(NamedTuple):
    """Where a store has a pack's hidden states."""

    forest: Forest  # of the store's records
    indices: np.ndarray  # the record of each of the pack's documents

    @classmethod
    def whole(cls, pack: Pack) -> "Records":
        """Record i is all of document i."""
        return cls(Forest.unshared(pack.lengths), np.arange(len(pack.lengths)))

    def ranges(self, pack: Pack, rows: np.ndarray) -> list[RowRange]:
        owners, ranges = pack.owners[rows], []
        starts = np.flatnonzero((np.diff(rows, prepend=-2) != 1) | (np.diff(owners, prepend=-1) != 0))
        fields = [
            self.indices[owners[starts]],
            pack.positions[rows[starts]],
            np.diff(starts, append=len(rows)),
            starts,
        ]
        for index, position, size, destination in np.stack(fields, 1).tolist():
            for record, count in self.forest.pieces(index, position + size):
                ahead = int(self.forest.shared[record]) - position  # of the first row that is wanted
                if (row := max(-ahead, 0)) < count:
                    ranges.append(RowRange(record, row, count - row, destination + max(ahead, 0)))
        return ranges


def _host_tensor(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Its memory is reused once it is freed, since faulting in new pages costs more than filling them."""
    size = math.prod(shape) * dtype.itemsize
    if device.type == "cuda" or not size:  # torch does the same for pinned memory
        return torch.empty(shape, dtype=dtype, pin_memory=device.type == "cuda")
    spare = _spare_memory.setdefault(size.bit_length(), SimpleQueue())
    try:
        memory = spare.get_nowait()
    except Empty:
        memory = mmap.mmap(-1, 1 << size.bit_length(), mmap.MAP_PRIVATE)
        with suppress(OSError):  # the kernel has no huge pages
            memory.madvise(mmap.MADV_HUGEPAGE)
    array = np.frombuffer(memory, np.uint8, size)
    weakref.finalize(array, spare.put, memory)
    return torch.from_numpy(array).view(dtype).view(shape)


def gather(ranges: list[RowRange], records: Sequence[Tensor], device: torch.device) -> Tensor:
    """From each record's [rows, ...] tensor in host memory or a mapped file. No other row is touched."""
    return gather_slots(ranges, [records], device)[:, 0]


def gather_slots(ranges: list[RowRange], slots: Sequence[Sequence[Tensor]], device: torch.device) -> Tensor:
    """[rows, slots, ...], where each slot has its own tensor for each record."""
    rows = sum(part.size for part in ranges)
    gathered = _host_tensor((rows, len(slots), *slots[0][0].shape[1:]), slots[0][0].dtype, device)
    for record, row, size, start in ranges:
        for slot, records in enumerate(slots):
            gathered[start : start + size, slot] = records[record][row : row + size]
    return gathered.to(device, non_blocking=True)


def read_mapped(
    layout: Layout,
    request: StatesRequest,
    records: Records,
    view: Callable[[int], Tensor],
    device: torch.device,
) -> HiddenStates:
    """`view(record)` is its `layout.view`."""

    def read(rows: np.ndarray, slots: slice) -> Tensor:
        gathered = _host_tensor((len(rows), slots.stop - slots.start, layout.row_bytes), torch.uint8, device)
        for record, row, size, start in records.ranges(request.pack, rows):
            gathered[start : start + size] = view(record)[row : row + size, slots]
        return layout.decode(gathered.to(device, non_blocking=True)).flatten(1)

    aux = read(request.aux_rows, slice(0, layout.final_slot))
    has_final = len(request.final_rows) > 0
    return HiddenStates(
        aux, read(request.final_rows, slice(layout.final_slot, layout.slots)) if has_final else None
    )


def read_ranges(
    layout: Layout,
    request: StatesRequest,
    records: Records,
    fill: Callable[[int, list[RowRange]], None],
    buffer: Tensor,
    device: torch.device,
) -> HiddenStates:
    """`fill(slot, ranges)` brings those rows of one slot into the buffer, each range to its destination."""

    def read(rows: np.ndarray, slots: range) -> Tensor:
        ranges = records.ranges(request.pack, rows)
        shape = (len(rows), len(slots), layout.hidden_size)
        if device.type == "cuda":
            states = torch.empty(shape, dtype=layout.dtype, device=device)
        else:
            states = _host_tensor(shape, layout.dtype, device)
        if not ranges:
            return states.flatten(1)
        for index, slot in enumerate(slots):
            fill(slot, ranges)
            states[:, index] = layout.decode(buffer[: len(rows) * layout.row_bytes].view(len(rows), -1))
            if device.type == "cuda":  # the buffer is about to be filled again
                torch.cuda.current_stream(device).synchronize()
        return states.flatten(1)

    aux = read(request.aux_rows, range(layout.final_slot))
    final = read(request.final_rows, range(layout.final_slot, layout.slots))
    return HiddenStates(aux, final if len(final) else None)


class Prefetcher:
    """Reads in threads, and on a GPU in a stream of its own, so that neither holds up the step."""

    def __init__(self, threads: int, device: torch.device) -> None:
        self._pool = ThreadPoolExecutor(threads, "prefetch")
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def submit(self, read: Callable[[], HiddenStates]) -> Callable[[], HiddenStates]:
        future = self._pool.submit(self._run, read)

        def wait() -> HiddenStates:
            states = future.result()
            for part in (states.aux, states.final):
                if part is not None and part.is_cuda:
                    part.record_stream(torch.cuda.current_stream(part.device))
            return states

        return wait

    def _run(self, read: Callable[[], HiddenStates]) -> HiddenStates:
        if self._stream is None:
            return read()
        torch.cuda.set_device(self._stream.device)
        with torch.cuda.stream(self._stream):
            states = read()
        self._stream.synchronize()
        return states

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
