"""Which draft rounds a pack trains, cut into tiles. All of it is worked out on the host.

A round starts at an anchor a: the target has seen the rows before a and has chosen token a. For every
algorithm, draft j of the round follows token a + j, predicts token a + j + 1, and is taught by the
target's final state at row a + j.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from draftsmith.data.pack import Pack, to_device
from draftsmith.models.attention import Places


@dataclass(frozen=True)
class Tiling:
    depth: int
    anchors: int | None  # at most, per sample
    tile_rows: int  # drafted positions: rounds * depth
    chunk_rows: int


@dataclass(frozen=True)
class Chunk:
    """The part of a tile that goes through the head at once."""

    rounds: slice
    rows: slice  # of `Tile.rows`


@dataclass(frozen=True)
class Tile:
    places: Places  # one per round
    rows: Tensor  # the distinct pack rows a + j; neighbouring rounds share most of theirs
    tokens: Tensor  # the token at each of those rows
    row_of: Tensor  # [rounds, depth] index into `rows`
    labels: Tensor  # [rounds, depth]
    alive: Tensor  # [rounds, depth] false from the first draft that lies outside the answer
    chunks: list[Chunk]


def choose_anchors(pack: Pack, limit: int | None, seed: Sequence[int]) -> np.ndarray:
    """Rows where an answer token is followed by another. A sample's draw ignores its neighbours."""
    chosen = []
    for sample, start, length in zip(pack.samples, pack.starts, pack.lengths, strict=True):
        mask = pack.mask[start + 1 : start + length]  # an anchor needs a row before it
        anchors = np.flatnonzero(mask[:-1] & mask[1:]) + start + 1
        if limit is not None and len(anchors) > limit:
            anchors = np.sort(np.random.default_rng([*seed, sample]).choice(anchors, limit, replace=False))
        chosen.append(anchors)
    return np.concatenate(chosen)


def make_tiles(pack: Pack, anchors: np.ndarray, tiling: Tiling, device: torch.device) -> list[Tile]:
    parts = _even_slices(len(anchors), tiling.tile_rows // tiling.depth)
    return [_make_tile(pack, anchors[part], tiling, device) for part in parts]


def _make_tile(pack: Pack, anchors: np.ndarray, tiling: Tiling, device: torch.device) -> Tile:
    documents = np.searchsorted(pack.starts, anchors, side="right") - 1
    starts = pack.starts[documents]
    last_rows = (starts + pack.lengths[documents] - 1)[:, None]
    wanted = anchors[:, None] + np.arange(tiling.depth)
    previous = np.minimum(wanted, last_rows - 1)
    alive = np.logical_and.accumulate((wanted < last_rows) & pack.mask[previous + 1], axis=1)
    rows, row_of = np.unique(previous, return_inverse=True)
    row_of = row_of.reshape(previous.shape)
    chunks = [
        Chunk(part, slice(int(row_of[part].min()), int(row_of[part].max()) + 1))
        for part in _even_slices(len(anchors), tiling.chunk_rows // tiling.depth)
    ]
    arrays = (rows, pack.tokens[rows], row_of, pack.tokens[previous + 1], alive)
    rows_, tokens, row_of_, labels, alive_ = (to_device(array, device) for array in arrays)
    places = Places(starts, anchors, len(pack.tokens), device)
    return Tile(places, rows_, tokens, row_of_, labels, alive_, chunks)


def _even_slices(count: int, most: int) -> list[slice]:
    parts = -(-count // max(most, 1))
    return [slice(count * part // parts, count * (part + 1) // parts) for part in range(parts)]
