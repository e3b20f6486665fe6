"""This node's memory, and sizes as text."""

import math
import os
from contextlib import suppress
from pathlib import Path

from draftsmith.errors import UserError

GIB = 1 << 30
OWN_CGROUPS, CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
MEMINFO = Path("/proc/meminfo")
# By controller, for cgroups v2 and then v1: the limit's file, the usage's file, and the reclaimable cache.
MEMORY_FILES = {
    "": ("memory.max", "memory.current", ("active_file", "inactive_file")),
    "memory": (
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
}


def host_memory() -> int:
    """The node's, or what its container or Slurm job is allowed."""
    return min([_node_memory(), *(limit for _, _, limit in _limiting_groups())])


def free_host_memory() -> int:
    """What can be taken now without swapping, on the node and within each cgroup. Raises OSError."""
    free = [1024 * _read_counters(MEMINFO).get("MemAvailable:", 0)]
    for controller, group, limit in _limiting_groups():
        _, usage, cache = MEMORY_FILES[controller]
        counters = _read_counters(group / "memory.stat")
        free.append(limit - int((group / usage).read_text()) + sum(counters.get(key, 0) for key in cache))
    return max(min(free), 0)


def _node_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _limiting_groups() -> list[tuple[str, Path, int]]:
    """The controller, folder and limit of each enclosing cgroup that allows less than the node has."""
    groups = []
    lines = OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else []
    for _, controller, own in (line.split(":", 2) for line in lines):
        if controller in MEMORY_FILES:
            for group in (Path(f".{own}"), *Path(f".{own}").parents):
                folder = CGROUPS / controller / group
                with suppress(OSError, ValueError):  # outside the container's view, or "max"
                    groups.append(
                        (controller, folder, int((folder / MEMORY_FILES[controller][0]).read_text()))
                    )
    return [group for group in groups if group[2] < _node_memory()]


def _read_counters(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value, *_ in map(str.split, path.read_text().splitlines())}


def check_host_memory(needed: int, purpose: str, remedy: str) -> None:
    if needed > (present := host_memory()):
        raise UserError(
            f"{purpose} needs {format_size(needed)} of host memory, and this node has "
            f"{format_size(present)}. {remedy}"
        )


def format_size(size: float) -> str:
    power = min(max(int(math.log(max(size, 1), 1024)), 1), 4)
    return f"{size / 1024**power:,.1f} {' KMGT'[power]}iB"
