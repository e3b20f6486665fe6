"""This node's memory, and sizes as text."""

import math
import os
from contextlib import suppress
from pathlib import Path

from draftsmith.errors import UserError

GIB = 1 << 30
OWN_CGROUPS, CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
MEMORY_LIMITS = {"": "memory.max", "memory": "memory.limit_in_bytes"}  # by controller: cgroups v2, then v1


def host_memory() -> int:
    """The node's, or what its container or Slurm job is allowed."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    lines = OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else []
    for _, controller, own in (line.split(":", 2) for line in lines):
        if controller in MEMORY_LIMITS:
            for group in (Path(f".{own}"), *Path(f".{own}").parents):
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
