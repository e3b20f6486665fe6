"""The file of regenerated chats. Each row says which chat it answers and how, so the file is its own log."""

import glob
import hashlib
import json
import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from filelock import FileLock, Timeout

from draftsmith.errors import UserError
from draftsmith.files import flush, replacing

VERSION = 1
ROW_START = b'{"regenerated": '
REMEDY = "Set regenerate.output to another file, or move this one away."

logger = logging.getLogger(__name__)


class RegeneratedFile:
    """Chats that leave the input are set aside in a file next to this one, and return with it."""

    def __init__(self, path: Path, file: BinaryIO, settings: dict[str, Any]) -> None:
        self.path, self.file = path, file
        self.settings = json.loads(json.dumps({"version": VERSION, **settings}, default=str))
        self.offsets = self._index(file)  # by key, in the file's order
        digest = hashlib.sha256(json.dumps(self.settings, sort_keys=True).encode()).hexdigest()[:8]
        self.unused_path, self.unused = path.with_name(f"{path.name}.unused-{digest}"), {}
        if self.unused_path.exists():
            with self.unused_path.open("r+b") as unused:
                self.unused = self._index(unused)

    def has(self, key: str) -> bool:
        if key in self.unused and key not in self.offsets:
            with self.unused_path.open("rb") as unused:
                self._append_line(key, _line_at(unused, self.unused[key]))
        return key in self.offsets

    def _index(self, file: BinaryIO) -> dict[str, int]:
        offsets, end = {}, file.seek(0)
        for number, line in enumerate(file, 1):
            if not line.endswith(b"\n") and ROW_START.startswith(line[: len(ROW_START)]):
                file.truncate(end)  # a kill tore this row
                break
            offsets[self._check(number, line)] = end
            end += len(line)
        return offsets

    def _check(self, number: int, line: bytes) -> str:
        try:
            stamp = json.loads(line)["regenerated"]
            key, settings = stamp["key"], stamp["settings"]
        except (ValueError, KeyError, TypeError):
            raise UserError(
                f"{self.path}, line {number}, was not written by `draftsmith regenerate`. {REMEDY}"
            ) from None
        for name, value in self.settings.items():
            if settings.get(name) != value:
                raise UserError(
                    f"{self.path} was made with {name} {settings.get(name)!r}, not {value!r}. {REMEDY}"
                )
        return key

    def append(self, key: str, row: dict[str, Any]) -> None:
        stamped = {"regenerated": {"key": key, "settings": self.settings}, **row}
        self._append_line(key, json.dumps(stamped).encode() + b"\n")

    def _append_line(self, key: str, line: bytes) -> None:
        self.offsets[key] = self.file.seek(0, os.SEEK_END)
        self.file.write(line)
        self.file.flush()

    def keep(self, keys: Iterable[str]) -> int:
        """Leave just these keys, in this order, and count the others. Nothing may be appended afterwards."""
        kept = dict.fromkeys(key for key in keys if key in self.offsets)
        if list(kept) == list(self.offsets):
            return 0
        if leaving := [key for key in self.offsets if key not in kept and key not in self.unused]:
            self._copy(leaving, self.unused_path, "ab")
            flush(self.unused_path)
        with replacing(self.path) as partial:
            self._copy(kept, partial, "wb")
        return len(self.offsets) - len(kept)

    def _copy(self, keys: Iterable[str], path: Path, mode: str) -> None:
        with path.open(mode) as file:
            file.writelines(_line_at(self.file, self.offsets[key]) for key in keys)


def _line_at(file: BinaryIO, offset: int) -> bytes:
    file.seek(offset)
    return file.readline()


@contextmanager
def open_regenerated(path: Path, settings: dict[str, Any], inputs: list[str]) -> Iterator[RegeneratedFile]:
    """One process at a time. The lock is a file of its own, since sorting replaces the data file."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        _refuse_input(path, inputs)
        lock = FileLock(path.with_name(f".{path.name}.lock"))
        try:
            held = lock.acquire(blocking=False)
        except Timeout:
            logger.info("Waiting for another process that is writing %s", path)
            held = lock.acquire()
        with held, path.open("a+b") as file:
            yield RegeneratedFile(path, file, settings)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error}. The same command resumes.") from None


def _refuse_input(path: Path, inputs: list[str]) -> None:
    """Also if it is yet to be made in a folder, or under a pattern, that the next run would read."""
    real = path.resolve()
    for source in inputs:
        named = Path(source).expanduser()
        folders = map(Path, glob.glob(str(named.parent), recursive=True))  # noqa: PTH207
        is_matched = any(folder.resolve() == real.parent for folder in folders) and real.match(
            named.name or "/"
        )
        if is_matched or real.is_relative_to(named.resolve()):
            raise UserError(
                f"{path} would be both input ({source}) and output. Set regenerate.output elsewhere."
            )
