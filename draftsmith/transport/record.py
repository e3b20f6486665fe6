"""A sample's record: the layout of its hidden states in every store, and their name.

A record is [slots, rows, row bytes], and leaves out the first rows if another record has them.
 The slots are the aux layers, shallowest first, then the final state.
So a pipeline stage writes one stretch, and a run of rows is one range per slot. Engines load this module in
their own environments, so it imports only numpy and torch.
"""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn
MAX_FP8 = torch.finfo(FP8).max
SCALE_BYTES = 4


@dataclass(frozen=True)
class Layout:
    aux_layers: tuple[int, ...]
    hidden_size: int
    dtype: torch.dtype
    fp8: bool = False  # a row is then its 8-bit values, and one float32 scale

    @property
    def final_slot(self) -> int:
        return len(self.aux_layers)

    @property
    def slots(self) -> int:
        return len(self.aux_layers) + 1

    @property
    def row_bytes(self) -> int:
        return self.hidden_size + SCALE_BYTES if self.fp8 else self.hidden_size * self.dtype.itemsize

    @property
    def token_bytes(self) -> int:
        return self.slots * self.row_bytes

    def first_slot(self, first_layer: int) -> int:
        """Of the stage that starts at this layer. Its own i-th state goes to this slot plus i."""
        return bisect_left(self.aux_layers, first_layer)

    def offset(self, rows: int, slot: int, row: int = 0) -> int:
        return (slot * rows + row) * self.row_bytes

    def view(self, record: Tensor, rows: int) -> Tensor:
        """Bytes that start with a record, as [rows, slots, row bytes]."""
        return record.as_strided(
            (rows, self.slots, self.row_bytes), (self.row_bytes, self.offset(rows, 1), 1)
        )

    def write(self, record: Tensor, rows: int, first_slot: int, states: Tensor, row: int = 0) -> None:
        """`states` is [some of the rows, consecutive slots, hidden size]."""
        count = states.shape[1]
        stretch = record[self.offset(rows, first_slot) : self.offset(rows, first_slot + count)]
        encoded = self.encode(states).transpose(0, 1)
        stretch.view(count, rows, self.row_bytes)[:, row : row + len(states)].copy_(encoded)

    def encode(self, states: Tensor) -> Tensor:
        if not self.fp8:
            return states.to(self.dtype).view(torch.uint8)
        states = states.float()
        scales = (states.abs().amax(-1, keepdim=True) / MAX_FP8).clamp_min(1e-30)
        values = (states / scales).clamp(-MAX_FP8, MAX_FP8).to(FP8)
        return torch.cat([values.view(torch.uint8), scales.view(torch.uint8)], -1)

    def decode(self, stored: Tensor) -> Tensor:
        if not self.fp8:
            return stored.view(self.dtype)
        values, scales = stored.split([self.hidden_size, SCALE_BYTES], -1)
        scales = scales.clone(memory_format=torch.contiguous_format).view(torch.float32)
        return (values.view(FP8).float() * scales).to(self.dtype)


def prefix_names(tokens: Sequence[int] | np.ndarray) -> np.ndarray:
    """A 64-bit hash of every prefix: the running sum of splitmix64 over (position, token)."""
    mixed = np.asarray(tokens, np.uint64) + (np.arange(1, len(tokens) + 1, dtype=np.uint64) << np.uint64(32))
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed = (mixed ^ (mixed >> np.uint64(shift))) * np.uint64(factor)
    return np.cumsum(mixed ^ (mixed >> np.uint64(31)))


def record_name(tokens: Sequence[int] | np.ndarray) -> int:
    """Hidden states depend only on tokens, so a record is found only by a reader with the same tokens."""
    return int(prefix_names(tokens)[-1])
