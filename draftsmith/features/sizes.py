"""Every buffer, segment and cache size, in bytes, from the capture spec and the recipe alone."""

import math
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from draftsmith.errors import UserError
from draftsmith.features.source import PACKS_AHEAD
from draftsmith.recipe.schema import Recipe
from draftsmith.target.info import CaptureSpec
from draftsmith.transport.record import Layout

GIB = 1 << 30
WINDOW = PACKS_AHEAD + 1  # packs that training, or validation, has asked for and not yet used
READ_BUFFERS = 2
STAGED_PACKS = 2
MIN_SEGMENT = 16 << 20  # Mooncake refuses less
OWN_CGROUPS, CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
MEMORY_LIMITS = {"": "memory.max", "memory": "memory.limit_in_bytes"}  # by controller: cgroups v2, then v1
ALLOCATOR_ALLOWANCE = 1.5  # Mooncake rounds objects up by as much as an eighth, and its free space fragments


@dataclass(frozen=True)
class StreamSizes:
    window: int  # packs in the segment at once
    segment: int  # host memory of the first rank of each sequence group
    read_buffer: int  # READ_BUFFERS of them on each rank: pinned, or on the GPU over RDMA
    staging: int  # pinned memory of each engine rank that writes
    prefetched: int  # on each rank's device, when whole packs are read


def layout_of(spec: CaptureSpec, fp8: bool = False) -> Layout:
    return Layout(spec.aux_layers, spec.target.hidden_size, spec.target.dtype, fp8)


def pack_rows(recipe: Recipe, longest: int) -> int:
    """`longest` is the longest sample's length."""
    return max(recipe.train.pack_tokens, longest)


def stream_sizes(spec: CaptureSpec, recipe: Recipe, longest: int) -> StreamSizes:
    layout, rows = layout_of(spec), pack_rows(recipe, longest)
    pack = rows * layout.token_bytes
    room = math.ceil(pack * ALLOCATOR_ALLOWANCE)
    segment = max(int((recipe.engine.segment_gib or 0) * GIB) or WINDOW * room, MIN_SEGMENT)
    if segment < room:
        raise UserError(
            f"engine.segment_gib must be at least {math.ceil(room / GIB * 1000) / 1000}, for one pack of "
            f"{rows:,} tokens with {layout.slots} states each. Or lower train.pack_tokens and "
            "data.max_length."
        )
    window = min(WINDOW, segment // room)
    return StreamSizes(window, segment, rows * layout.row_bytes, STAGED_PACKS * pack, WINDOW * pack)


def cache_bytes(spec: CaptureSpec, recipe: Recipe, tokens: int) -> int:
    """The states of this many tokens, in the offline cache or a tier."""
    return tokens * layout_of(spec, recipe.cache.fp8).token_bytes


def host_memory() -> int:
    """The node's, or what its container or Slurm job is allowed."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for line in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else ():
        _, controller, own = line.split(":", 2)
        for group in (Path(f".{own}"), *Path(f".{own}").parents) if controller in MEMORY_LIMITS else ():
            with suppress(OSError, ValueError):  # outside the container's view, or "max"
                limits.append(int((CGROUPS / controller / group / MEMORY_LIMITS[controller]).read_text()))
    return min(limits)


def check_host_memory(needed: int, purpose: str, remedy: str) -> None:
    if needed > (present := host_memory()):
        raise UserError(
            f"{purpose} needs {format_size(needed)} of host memory, and this node has "
            f"{format_size(present)}. {remedy}"
        )


def format_size(size: float) -> str:
    power = min(max(int(math.log(max(size, 1), 1024)), 1), 4)
    return f"{size / 1024**power:,.1f} {' KMGT'[power]}iB"
