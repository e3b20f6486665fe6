"""Runs a command, and ends its whole process group once standard input closes.

The pipe closes however the parent ends, SIGKILL included. This file is run by path, and imports nothing slow.
"""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress

GRACE_SECONDS = 15


def main(command: list[str]) -> None:
    child = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True)
    is_over = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: is_over.set())

    def watch(wait: Callable[[], object]) -> None:
        wait()
        is_over.set()

    for wait in (lambda: os.read(0, 1), child.wait):
        threading.Thread(target=watch, args=(wait,), daemon=True).start()
    is_over.wait()
    with suppress(ProcessLookupError, subprocess.TimeoutExpired):
        os.killpg(child.pid, signal.SIGTERM)
        child.wait(GRACE_SECONDS)
    with suppress(ProcessLookupError):
        os.killpg(child.pid, signal.SIGKILL)
    code = child.wait()
    sys.exit(128 - code if code < 0 else code)


if __name__ == "__main__":
    main(sys.argv[1:])
