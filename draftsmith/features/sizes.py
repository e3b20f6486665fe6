"""Every buffer, segment and cache size, in bytes, from the capture spec and the recipe alone."""

import math
from dataclasses import dataclass

from draftsmith.errors import UserError
from draftsmith.features.source import PACKS_AHEAD
from draftsmith.host import GIB
from draftsmith.recipe.schema import Recipe
from draftsmith.target.info import CaptureSpec
from draftsmith.transport.store import MIN_SEGMENT

WINDOW = PACKS_AHEAD + 1  # packs that training, or validation, has asked for and not yet used
READ_BUFFERS = 2
STAGED_PACKS = 2
ALLOCATOR_ALLOWANCE = 1.5  # Mooncake rounds objects up by as much as an eighth, and its free space fragments


@dataclass(frozen=True)
class StreamSizes:
    window: int  # packs in the segment at once
    segment: int  # host memory of the first rank of each sequence group
    read_buffer: int  # READ_BUFFERS of them on each rank: pinned, or on the GPU over RDMA
    staging: int  # pinned memory of each engine rank that writes
    prefetched: int  # on each rank's device, when whole packs are read


def pack_rows(recipe: Recipe, longest: int) -> int:
    """`longest` is the most rows that a pack needs, whatever the recipe asks."""
    return max(recipe.train.pack_tokens, longest)


def stream_sizes(spec: CaptureSpec, recipe: Recipe, longest: int) -> StreamSizes:
    layout, rows = spec.layout(), pack_rows(recipe, longest)
    pack = rows * layout.token_bytes
    room = math.ceil(pack * ALLOCATOR_ALLOWANCE)
    segment = max(int((recipe.engine.segment_gib or 0) * GIB) or WINDOW * room, MIN_SEGMENT)
    if segment < room:
        raise UserError(
            f"engine.segment_gib must be at least {math.ceil(room / GIB * 1000) / 1000}, for one pack of "
            f"{rows:,} tokens with {layout.slots} hidden states each. Or lower train.pack_tokens and "
            "data.max_length."
        )
    window = min(WINDOW, segment // room)
    return StreamSizes(window, segment, rows * layout.row_bytes, STAGED_PACKS * pack, WINDOW * pack)


def cache_bytes(spec: CaptureSpec, recipe: Recipe, tokens: int) -> int:
    """The hidden states of this many tokens, in the offline cache or a tier."""
    return tokens * spec.layout(recipe.cache.fp8).token_bytes
