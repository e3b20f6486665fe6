"""Reads a sample's hidden states from a paged cache in small pieces, since the GPU has little free memory."""

from collections.abc import Iterator

import torch
from torch import Tensor

from draftsmith.transport.writer import MAX_PIECE_BYTES


def read_pages(cache: Tensor, blocks: list[int], rows: int) -> Iterator[Tensor]:
    """From [blocks, slots, rows of a block, width], the first rows as pieces of [rows, slots, width]."""
    block_rows = cache.shape[2]
    used = torch.tensor(blocks[: -(-rows // block_rows)], pin_memory=cache.is_cuda)
    for some in used.to(cache.device, non_blocking=True).split(max(MAX_PIECE_BYTES // cache[0].nbytes, 1)):
        yield cache[some].transpose(1, 2).flatten(0, 1)[:rows]
        rows -= len(some) * block_rows
