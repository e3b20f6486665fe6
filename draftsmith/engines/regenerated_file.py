"""The file of regenerated chats. Each row says which chat it answers and how, so the file is its own log."""

import fcntl
import glob
import json
import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from draftsmith.errors import UserError

VERSION = 1
ROW_START = b'{"regenerated": '
REMEDY = "Set regenerate.output to another file, or move this one away."

logger = logging.getLogger(__name__)


class RegeneratedFile:
    def __init__(self, path: Path, file: BinaryIO, settings: dict[str, Any]) -> None:
        self.path, self.file = path, file
        self.settings = json.loads(json.dumps({"version": VERSION, **settings}, default=str))
        self.offsets: dict[str, int] = {}  # by key, in the file's order
        file.seek(0)
        end = 0
        for number, line in enumerate(file, 1):
            if not line.endswith(b"\n") and ROW_START.startswith(line[: len(ROW_START)]):
                file.truncate(end)  # a kill tore this row
                break
            self.offsets[self._check(number, line)] = end
            end += len(line)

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
        self.offsets[key] = self.file.seek(0, os.SEEK_END)
        stamped = {"regenerated": {"key": key, "settings": self.settings}, **row}
        self.file.write(json.dumps(stamped).encode() + b"\n")
        self.file.flush()

    def sort(self, keys: Iterable[str]) -> None:
        """Put these keys first, in this order. Nothing may be appended afterwards."""
        order = {key: self.offsets[key] for key in keys if key in self.offsets} | self.offsets
        if list(order) == list(self.offsets):
            return
        draft = self.path.with_name(f".{self.path.name}.sorting")
        with draft.open("wb") as file:
            for offset in order.values():
                self.file.seek(offset)
                file.write(self.file.readline())
            file.flush()
            os.fsync(file.fileno())
        draft.replace(self.path)


@contextmanager
def open_regenerated(path: Path, settings: dict[str, Any], inputs: list[str]) -> Iterator[RegeneratedFile]:
    """One process at a time. The lock is a file of its own, since sorting replaces the data file."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        _refuse_input(path, inputs)
        with path.with_name(f".{path.name}.lock").open("a") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                logger.info("Waiting for another process that is writing %s", path)
                fcntl.flock(lock, fcntl.LOCK_EX)
            with path.open("a+b") as file:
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
