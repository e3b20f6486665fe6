"""Mooncake listens on every interface, whatever address it is given. Linux can narrow that afterwards."""

import logging
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

logger = logging.getLogger(__name__)


def is_loopback(host: str) -> bool:
    return host == "localhost" or host.startswith("127.")


@contextmanager
def confined_to_loopback() -> Iterator[None]:
    """The ports that this process opens within the block then take connections from this node only."""
    before = {listener.getsockname() for listener in _listeners()}
    yield
    for listener in _listeners():
        if (address := listener.getsockname()) not in before:
            try:
                listener.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
            except OSError as error:  # before Linux 5.7, it takes root
                logger.warning(
                    "Mooncake's port %d is open on all interfaces, with no authentication: %s.",
                    *(address[1], error.strerror),
                )


def _listeners() -> Iterator[socket.socket]:
    """Each is only borrowed, until the next."""
    for path in Path("/proc/self/fd").iterdir():
        with suppress(OSError):  # not a socket, or closed since
            each = socket.socket(fileno=int(path.name))
            try:
                if each.family != socket.AF_UNIX and each.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                    yield each
            finally:
                each.detach()
