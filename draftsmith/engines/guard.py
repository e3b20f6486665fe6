"""Runs a command, masks secrets in its output, and ends it with its descendants once standard input closes.

The pipe closes however the parent ends, SIGKILL included. This file is run by path, and imports nothing slow.
"""

import ctypes
import os
import re
import runpy
import shlex
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

GRACE_SECONDS = 10
PR_SET_CHILD_SUBREAPER = 36
WORD = re.compile(r"""[^\s"'=,:/@\[\]{}]{8,}""")


def main(command: list[str]) -> None:
    # Orphans become our children, even those in sessions of their own, as torchrun's ranks are.
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    is_over = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: is_over.set())
    child = subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
        start_new_session=True,
    )
    copier = threading.Thread(target=_copy_masked, args=(child.stdout, command), daemon=True)
    copier.start()

    def watch(wait: Callable[[], object]) -> None:
        wait()
        is_over.set()

    for wait in (lambda: os.read(0, 1), child.wait):
        threading.Thread(target=watch, args=(wait,), daemon=True).start()
    while not is_over.wait(1):  # with a time limit, since another thread may be the one to get the signal
        pass
    with suppress(ProcessLookupError, subprocess.TimeoutExpired):
        os.killpg(child.pid, signal.SIGTERM)
        os.killpg(child.pid, signal.SIGCONT)  # it may be frozen
        child.wait(GRACE_SECONDS)
    child.kill()
    code = child.wait()
    _kill_orphans()
    copier.join(GRACE_SECONDS)
    sys.exit(128 - code if code < 0 else code)


def _copy_masked(lines: Iterable[str], command: list[str]) -> None:
    """Engines echo their arguments, in any form, so the command's own secrets are masked by value too."""
    redaction = runpy.run_path(str(Path(__file__).parents[1] / "redaction.py"))
    redact = redaction["redact"]
    text = shlex.join(command)
    secrets = set(WORD.findall(text)) - set(WORD.findall(redact(text)))
    for line in lines:
        for secret in secrets:
            line = line.replace(secret, redaction["MASK"])
        with suppress(OSError):  # a full disk must not block the command
            os.write(1, redact(line).encode())


def _kill_orphans() -> None:
    """Each one that dies hands its own children to us."""
    while orphans := _children():
        for pid in orphans:
            os.kill(pid, signal.SIGKILL)
        for pid in orphans:
            os.waitpid(pid, 0)


def _children() -> list[int]:
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):  # it has ended since
            parent = (process / "stat").read_bytes().rpartition(b")")[2].split()[1]
            if int(parent) == os.getpid():
                found.append(int(process.name))
    return found


if __name__ == "__main__":
    main(sys.argv[1:])
