"""Mooncake listens on every interface, whatever address it is given. Linux can narrow that afterwards."""

import logging
import socket
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

logger = logging.getLogger(__name__)


def is_loopback(host: str) -> bool:
    return host == "localhost" or host.startswith("127.")


def open_ports() -> set[int]:
    """Those that this process listens on."""
    return {listener.getsockname()[1] for listener in _listeners()}


def tie_to_loopback(ports: set[int]) -> None:
    for listener in _listeners():
        if (port := listener.getsockname()[1]) in ports:
            try:
                listener.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
            except OSError as error:  # before Linux 5.7, it takes root
                logger.warning("Port %d is open on all interfaces, with no authentication: %s.", port, error)


def _listeners() -> Iterator[socket.socket]:
    """Each socket is valid only until the next one is yielded."""
    for path in Path("/proc/self/fd").iterdir():
        with suppress(OSError):  # not a socket, or closed since
            # SOCK_NONBLOCK stops Python from applying a default timeout, which would change the mode.
            each = socket.socket(type=socket.SOCK_NONBLOCK, fileno=int(path.name))
            try:
                is_tcp = each.family in (socket.AF_INET, socket.AF_INET6)
                if is_tcp and each.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                    yield each
            finally:
                each.detach()
