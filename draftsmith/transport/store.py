"""A Mooncake client that raises where Mooncake returns a code, or crashes.

A Mooncake object has one writer, and a record may have several. So each slot of a record is an object.
"""

import ctypes
import os
import socket
import uuid
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from draftsmith.errors import UserError
from draftsmith.transport.ports import is_loopback, open_ports, tie_to_loopback

MIN_SEGMENT = 16 << 20  # Mooncake refuses less
FULL, MASTER_GONE, MASTER_SILENT = -200, -900, -901
CAUSES = {
    FULL: "the store is full",
    -704: "an object is missing",
    -707: "a read outlasted the master's --default_kv_lease_ttl",
    -800: "the transfer broke off",
}
DEFAULTS = {
    "MC_LOG_LEVEL": "ERROR",
    "GLOG_minloglevel": "2",
    "MC_STORE_CLIENT_SETUP_RETRIES": "3",
    # A master that is silent for this long has dropped its clients' segments anyway.
    "MC_RPC_TIMEOUT_MS": "10000",
    "MC_RPC_CONNECT_TIMEOUT_MS": "10000",
    # Over TCP, 0.3.13 fails what waits behind 1,024 transfers, and a pack of short samples has more objects.
    "MC_TCP_MAX_QUEUED_TRANSFERS_PER_PEER": "65535",
    "MC_TCP_MAX_PENDING_ADMISSIONS_PER_PEER": "65535",
    "MC_TCP_ADMISSION_TIMEOUT_MS": "60000",
}


class Lost(Exception):
    """A transfer failed, and trying again may work."""


@dataclass(frozen=True)
class Link:
    master: str  # host:port
    host: str  # this node's address
    protocol: str  # "rdma" or "tcp"
    devices: str = ""

    def over_tcp(self) -> "Link":
        return replace(self, protocol="tcp", devices="")

    def describe(self) -> str:
        return f"RDMA ({self.devices})" if self.protocol == "rdma" else "TCP"


def object_key(ticket_key: str, record_name: int, slot: int) -> str:
    return f"{ticket_key}/{record_name:016x}/{slot}"


def route_to(master: str) -> str:
    """This node's address on the way to the master."""
    host, _, port = master.rpartition(":")
    try:
        with socket.create_connection((host, int(port)), timeout=10) as connection:
            return connection.getsockname()[0]
    except (OSError, OverflowError) as error:
        raise UserError(f"No Mooncake master answers at {master}: {error}. Check engine.master.") from None


def mooncake_wheel() -> str:
    """The distribution that links the CUDA runtime which this torch brings."""
    if not torch.version.cuda:
        return "mooncake-transfer-engine-non-cuda"
    major = torch.version.cuda.partition(".")[0]
    return "mooncake-transfer-engine" if major == "12" else f"mooncake-transfer-engine-cuda{major}"


def import_mooncake() -> Any:
    """After torch, which loads the CUDA runtime that Mooncake links but cannot find by itself."""
    for name, value in DEFAULTS.items():
        os.environ.setdefault(name, value)
    try:
        from mooncake import store
    except ImportError as error:
        raise UserError(
            f"Mooncake cannot be loaded: {error}. Run `pip install {mooncake_wheel()}`, in place of any "
            "other Mooncake wheel, and `apt-get install libibverbs1 ibverbs-providers libnuma1 libcurl4`."
        ) from None
    return store


class Store:
    """Create it after any fork. Any thread may use it, but none while it is being closed."""

    def __init__(self, link: Link, segment_bytes: int = 0) -> None:
        self.link, self._segment_bytes, self._mooncake = link, segment_bytes, import_mooncake()
        self._buffers: list[Tensor] = []  # registered memory must outlive the client
        self._client: Any = None
        self.reconnect()

    def reconnect(self) -> None:
        """As a new client, with the same buffers and an empty segment."""
        link = self.link
        self.has_lost_master = False
        self.close()
        route_to(link.master)
        os.environ["MC_TCP_BIND_ADDRESS"] = link.host
        client, earlier_ports = self._mooncake.MooncakeDistributedStore(), open_ports()
        code = client.setup(
            link.host, "P2PHANDSHAKE", self._segment_bytes, 0, link.protocol, link.devices, link.master
        )
        for buffer in self._buffers:
            code = code or client.register_buffer(buffer.data_ptr(), buffer.nbytes)
        if code:
            raise UserError(
                f"Mooncake cannot start over {link.describe()} at {link.host}, with a segment of "
                f"{self._segment_bytes:,} bytes (code {code}). Check engine.host and engine.master, and set "
                "MC_LOG_LEVEL=INFO to see more."
            )
        self._client = client
        ports = open_ports() - earlier_ports
        # Later clients may get the same segment name and endpoints, but never the same identity.
        self.segment: str = client.get_hostname()
        self.endpoints = [f"{link.host}:{port}" for port in ports]
        self.identity = uuid.uuid4().hex
        if is_loopback(link.host):
            tie_to_loopback(ports)

    @property
    def is_connected(self) -> bool:
        return self._client is not None and not self.has_lost_master

    @property
    def client(self) -> Any:
        if self._client is None:
            raise RuntimeError("The Mooncake client is closed.")
        self._check_master()
        return self._client

    def _check_master(self) -> None:
        if self.has_lost_master:
            raise UserError(
                f"The Mooncake master at {self.link.master} has gone, or is frozen. The same command resumes."
            )

    def _note_master(self, codes: list[int]) -> None:
        if MASTER_GONE in codes or MASTER_SILENT in codes:
            self.has_lost_master = True

    def _check(self, codes: list[int]) -> list[int]:
        self._note_master(codes)
        self._check_master()
        if (worst := min(codes, default=0)) < 0:
            raise Lost(f"{CAUSES.get(worst, 'a call failed')} (Mooncake code {worst})")
        return codes

    def new_buffer(self, size: int, device: torch.device) -> Tensor:
        """Registered for the client's life. On the GPU if RDMA can reach it, else in host memory."""
        host = torch.device("cpu")
        candidates = [device, host] if device.type == "cuda" and self.link.protocol == "rdma" else [host]
        for candidate in candidates:
            is_pinned = candidate == host and torch.cuda.is_available()
            with torch.inference_mode(False):
                buffer = torch.empty(size, dtype=torch.uint8, device=candidate, pin_memory=is_pinned)
            if self.client.register_buffer(buffer.data_ptr(), size) == 0:
                self._buffers.append(buffer)
                return buffer
        raise UserError(
            f"Mooncake cannot register {size:,} bytes. Raise the locked-memory limit (ulimit -l)."
        )

    def put(self, objects: dict[str, Tensor], segment: str) -> None:
        """From registered memory, into that segment while it has room. Nothing put is ever evicted."""
        config = self._mooncake.ReplicateConfig()
        config.with_hard_pin, config.preferred_segment = True, segment
        parts = objects.values()
        pointers, sizes = [part.data_ptr() for part in parts], [part.nbytes for part in parts]
        self._check(self.client.batch_put_from(list(objects), pointers, sizes, config))

    def missing(self, keys: list[str]) -> list[str]:
        found = self._check(self.client.batch_is_exist(keys))
        return [key for key, is_there in zip(keys, found, strict=True) if not is_there]

    def size(self, key: str) -> int:
        return self._check([self.client.get_size(key)])[0]

    def read(self, buffer: Tensor, ranges: dict[str, list[tuple[int, int, int]]]) -> None:
        """For each object, its ranges as (offset in the buffer, offset in the object, bytes)."""
        self.missing(list(ranges)[:1])  # the read would wait for a frozen master once for each object
        starts, offsets, sizes = ([[part[i] for part in each] for each in ranges.values()] for i in range(3))
        [counts] = self.client.get_into_ranges(
            [buffer.data_ptr()], [list(ranges)], [starts], [offsets], [sizes]
        )
        if counts != sizes:
            self._check([count for each in counts for count in each])
            raise Lost("a read came back short")

    def in_place(self, keys: list[str]) -> dict[str, Tensor] | None:
        """The objects' own bytes, until they are removed. None unless all lie in this client's segment."""
        found, objects = self.client.batch_get_replica_desc(keys), {}
        for key in keys:
            if not (replicas := found.get(key)):
                return None
            buffer = replicas[0].get_memory_descriptor().buffer_descriptor
            if buffer.transport_endpoint not in self.endpoints:
                return None
            memory = (ctypes.c_char * buffer.size).from_address(buffer.buffer_address)
            objects[key] = torch.frombuffer(memory, dtype=torch.uint8)
        return objects

    def remove(self, keys: list[str]) -> None:
        """At once, whatever their leases. Keys that are not there are no error."""
        if self.is_connected:
            self._note_master(self._client.batch_remove(keys, True))

    def close(self) -> None:
        """The objects in this client's segment go with it."""
        if self._client is not None:
            client, self._client = self._client, None
            client.close()
