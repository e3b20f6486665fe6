"""Sending known bytes from one Mooncake client to another."""

import json
import signal
import subprocess
import sys
import uuid
from contextlib import closing
from dataclasses import asdict
from functools import cache

import torch
from torch import Tensor

from draftsmith.errors import UserError
from draftsmith.transport.store import MIN_SEGMENT, Link, Lost, Store, import_mooncake

SIZE = 4 << 20  # many of Mooncake's slices, which it spreads over the devices
MAX_SECONDS = 15
CPU = torch.device("cpu")


def _known_bytes() -> Tensor:
    return torch.randint(256, (SIZE,), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


def put_known(store: Store, segment: str) -> str:
    """The key of the new object."""
    key = f"draftsmith/{uuid.uuid4().hex}"
    store.put({key: store.new_buffer(SIZE, CPU).copy_(_known_bytes())}, segment)
    return key


def read_known(store: Store, key: str, device: torch.device = CPU) -> None:
    buffer = store.new_buffer(SIZE, device)
    store.read(buffer, {key: [(0, 0, SIZE)]})
    if not torch.equal(buffer.cpu(), _known_bytes()):
        raise Lost("the bytes that arrived are not those that were sent")


def try_transfer(link: Link) -> None:
    """One client writes into another's segment, and reads it back."""
    with closing(Store(link, MIN_SEGMENT)) as lender, closing(Store(link)) as client:
        key = put_known(client, lender.segment)
        try:
            read_known(client, key)
        finally:
            client.remove([key])


@cache
def fault_of(link: Link) -> str:
    """Why a transfer fails, or "". It runs in a process of its own: a bad RDMA setup can hang or crash."""
    command = [sys.executable, "-m", __name__, json.dumps(asdict(link))]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode == -signal.SIGALRM:
        return f"a transfer did not end within {MAX_SECONDS} s"
    if done.returncode:
        return done.stderr.strip().rpartition("\n")[2].rstrip(".") or f"status {done.returncode}"
    return ""


def main(link_json: str) -> None:
    try:
        import_mooncake()
        signal.alarm(MAX_SECONDS)  # ends the process, even inside a native call
        try_transfer(Link(**json.loads(link_json)))
    except (Lost, UserError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main(*sys.argv[1:])
