"""Which of this node's RDMA devices to use."""

import os
from collections import defaultdict
from pathlib import Path

DEVICES, VERBS = Path("/sys/class/infiniband"), Path("/dev/infiniband")


def rdma_devices() -> list[str]:
    """Those of the link layer with the most bandwidth, since InfiniBand cannot reach Ethernet."""
    if not any(VERBS.glob("uverbs*")):  # a container sees its host's devices even when it was given none
        return []
    number = os.environ.get("MC_IB_PORT", "1")  # Mooncake uses the same port of every device
    names: dict[str, list[str]] = defaultdict(list)
    bandwidth: dict[str, float] = defaultdict(float)
    for port in sorted(DEVICES.glob(f"*/ports/{number}")):
        device = port.parents[1]
        # AWS's EFA is listed too, but lacks the reliable connections that Mooncake's RDMA transport makes.
        is_efa = (device / "device/driver").resolve().name == "efa"
        if "ACTIVE" in (port / "state").read_text() and not is_efa and _nccl_allows(device.name, number):
            layer = (port / "link_layer").read_text().strip()
            names[layer].append(device.name)
            bandwidth[layer] += float((port / "rate").read_text().split()[0])
    if not names:
        return []
    return names[max(names, key=lambda layer: (bandwidth[layer], layer == "InfiniBand"))]


def _nccl_allows(device: str, port: str) -> bool:
    """NCCL_IB_HCA lists `prefix` or `prefix:port`. A leading ^ excludes them, and = makes names exact."""
    text = os.environ.get("NCCL_IB_HCA", "").strip()
    excludes, is_exact = text.startswith("^"), text.removeprefix("^").startswith("=")
    entries = [entry.strip() for entry in text.lstrip("^=").split(",") if entry.strip()]

    def matches(entry: str) -> bool:
        name, _, fields = entry.partition(":")
        is_named = device == name if is_exact else device.startswith(name)
        return is_named and fields.partition(":")[0] in ("", port)

    return not entries or any(map(matches, entries)) != excludes
