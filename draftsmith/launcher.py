"""A rank ends with the torchrun that started it, whatever it is doing then."""

import functools
import os
import signal
import threading
import time

SAVE_SECONDS = 50  # between the request to stop, at which training saves, and the end


def end_with_launcher() -> None:
    """Call it early: a launcher that has already gone cannot be told from the rank's new parent."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        _watch(os.getpid())


@functools.cache
def _watch(rank: int) -> None:
    launcher = os.getppid()

    def watch() -> None:
        while os.getppid() == launcher:
            time.sleep(0.2)
        os.kill(rank, signal.SIGTERM)
        time.sleep(SAVE_SECONDS)
        os.kill(rank, signal.SIGKILL)

    threading.Thread(target=watch, name="launcher", daemon=True).start()
