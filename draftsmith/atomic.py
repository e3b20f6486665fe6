"""Writing so that a kill, a full disk or a power cut leaves what was there, or the whole of what is new."""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields where to write a file, or make a folder, which then takes the place of `path`.

    Writers of one path must take turns. A folder can only replace an empty one.
    """
    partial = path.with_name(f"{path.name}.partial")
    _remove(partial)  # a killed writer's
    try:
        yield partial
        move_into_place(partial, path)
    finally:
        _remove(partial)


def write_whole(path: Path, content: bytes) -> None:
    with replacing(path) as partial:
        partial.write_bytes(content)


def starts_with(path: Path, mark: str) -> bool:
    """How a file of ours is told from someone else's, before it is replaced."""
    try:
        with path.open("rb") as file:
            return file.read(len(mark)) == mark.encode()
    except OSError:
        return False


def move_into_place(written: Path, path: Path) -> None:
    """A file or a folder: its content reaches the disk before its name does."""
    for each in (*written.rglob("*"), written):
        flush(each)
    written.replace(path)
    flush(path.parent)


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # some network file systems cannot flush a folder
            raise
    finally:
        os.close(descriptor)


def _remove(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        path.unlink()
