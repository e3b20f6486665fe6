"""Reads a sample's hidden states from a paged cache in small pieces, since the GPU has little free memory."""

from collections.abc import Iterator

import torch
from torch import Tensor

from draftsmith.transport.writer import MAX_PIECE_BYTES


def read_pages(cache: Tensor, blocks: list[int], start: int, stop: int) -> Iterator[Tensor]:
    """From [blocks, slots, rows of a block, width], those rows as pieces of [rows, slots, width]."""
    block_rows = cache.shape[2]
    used = torch.tensor(blocks[start // block_rows : -(-stop // block_rows)], pin_memory=cache.is_cuda)
    row = start - start % block_rows
    for some in used.to(cache.device, non_blocking=True).split(max(MAX_PIECE_BYTES // cache[0].nbytes, 1)):
        yield cache[some].transpose(1, 2).flatten(0, 1)[max(start - row, 0) : stop - row]
        row += len(some) * block_rows
