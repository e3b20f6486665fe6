"""The file of regenerated chats. Each row says which chat it answers and how, so the file is its own log."""

import glob
import hashlib
import json
import logging
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from filelock import FileLock, Timeout

from draftsmith.atomic import flush, replacing, write_whole
from draftsmith.errors import UserError
from draftsmith.target.fingerprint import is_newer_than

VERSION = 3
FINGERPRINT, NAME = "target.fingerprint", "target.model"  # a row has the first, or else the second
ROW_START = b'{"regenerated": '
REMEDY = "Set regenerate.output to another file, or move this one away."

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Author:
    """The target whose answers are wanted. Without its weights here, it has only a name."""

    name: str
    fingerprint: str | None


@dataclass
class Notes:
    """Kept beside the file, since a change to the file itself would have all of it tokenised again."""

    version: int = 1
    targets: dict[str, str] = field(default_factory=dict)  # by name: the fingerprint first used with its rows
    refused: dict[str, str] = field(default_factory=dict)  # by key: what a server said in place of an answer


class RegeneratedFile:
    """Chats that leave the input are set aside in a file next to this one, and return with it."""

    def __init__(self, path: Path, file: BinaryIO, author: Author, settings: dict[str, Any]) -> None:
        self.path, self.file, self.author = path, file, author
        self.shaping = json.loads(json.dumps(settings, default=str))
        target = {FINGERPRINT: author.fingerprint} if author.fingerprint else {NAME: author.name}
        self.settings = {"version": VERSION, **target, **self.shaping}
        self.notes_path = path.with_name(f".{path.name}.notes")
        self.notes = self._read_notes()

        self.offsets: dict[str, int] = {}  # by key, in the file's order
        self.authors: set[str] = set()  # the fingerprints and names in the file
        self.versions: set[int] = set()
        for key, offset, made_with in _scan(path, file):
            if difference := self._difference(made_with):
                raise UserError(f"{path} was made {difference}. {REMEDY}")
            self.offsets[key] = offset
            self.versions.add(made_with["version"])
            self.authors.add(made_with.get(FINGERPRINT) or made_with[NAME])
        self.work_path = path.with_name(f".{path.name}.work")
        self.collect()
        if author.fingerprint and author.name in self.authors and author.name not in self.notes.targets:
            if is_newer_than(author.name, path):
                logger.warning(
                    "The weights of '%s' are newer than %s, which knows them only by name. If they have "
                    "changed, move that file away.",
                    author.name,
                    path,
                )
            self.notes.targets[author.name] = author.fingerprint
            self.save_notes()
        if not author.fingerprint and self.authors - {author.name}:
            logger.warning("'%s' has no weights here, so %s cannot be checked against it.", author.name, path)

        digest = hashlib.sha256(json.dumps(self.settings, sort_keys=True).encode()).hexdigest()[:8]
        self.unused_path = path.with_name(f"{path.name}.unused-{digest}")
        self.unused = self._index_unused()

    @property
    def is_outdated(self) -> bool:
        """Earlier versions ended a chat at its first tool result, and read some rows otherwise."""
        return bool(self.versions) and VERSION not in self.versions

    def _read_notes(self) -> Notes:
        if not self.file.seek(0, os.SEEK_END):  # any notes are of a file that was moved away
            self.notes_path.unlink(missing_ok=True)
        try:
            return Notes(**json.loads(self.notes_path.read_bytes()))
        except FileNotFoundError:
            return Notes()
        except (ValueError, TypeError):
            raise UserError(f"{self.notes_path} is damaged. Remove it.") from None

    def save_notes(self) -> None:
        write_whole(self.notes_path, json.dumps(asdict(self.notes)).encode())

    def _difference(self, made_with: dict[str, Any]) -> str | None:
        if made_with.get("version") not in range(1, VERSION + 1):
            return f"in version {made_with.get('version')} of its format, which needs a later Draftsmith"
        fingerprint = made_with.get(FINGERPRINT) or self.notes.targets.get(made_with.get(NAME, ""))
        if not fingerprint and made_with.get(NAME) != self.author.name:
            return f"with target.model {made_with.get(NAME)!r}, not {self.author.name!r}"
        if fingerprint and self.author.fingerprint not in (None, fingerprint):
            noted = "" if FINGERPRINT in made_with else f" (as {self.notes_path.name} records)"
            return f"with other weights, settings or end tokens than target.model has now{noted}"
        for name, value in self.shaping.items():
            if made_with.get(name) != value:
                return f"with {name} {made_with.get(name)!r}, not {value!r}"
        return None

    def _index_unused(self) -> dict[str, tuple[Path, int]]:
        """These files outlast the main one, so a row returns only if it is known to be the target's."""
        found = {}
        known = self.authors | {self.author.fingerprint}
        for path in sorted(self.path.parent.glob(f"{glob.escape(self.path.name)}.unused-????????")):
            with path.open("r+b") as file:
                for key, offset, made_with in _scan(path, file):
                    author = made_with.get(FINGERPRINT) or made_with.get(NAME, "")
                    if author in known and not self._difference(made_with):
                        found[key] = (path, offset)
        return found

    def has(self, key: str) -> bool:
        if key in self.unused and key not in self.offsets:
            path, offset = self.unused[key]
            with path.open("rb") as unused:
                self._append_line(key, _line_at(unused, offset))
        return key in self.offsets

    def append(self, key: str, row: dict[str, Any]) -> None:
        self._append_line(key, stamped_line(key, self.settings, row))

    def new_work_folder(self) -> Path:
        """For the backlog and other ranks' answers. Its name is new, so no node has cached its absence."""
        folder = self.work_path / uuid.uuid4().hex
        folder.mkdir(parents=True)
        return folder

    def collect(self) -> None:
        """Take in what other ranks answered, in this run or a killed one."""
        for part in sorted(self.work_path.glob("*/rank-*")):
            with part.open("r+b") as file, part.open("rb") as lines:
                for key, offset, made_with in _scan(part, file):
                    if difference := self._difference(made_with):
                        raise UserError(f"{self.work_path} was made {difference}. Move that folder away.")
                    if key not in self.offsets:
                        self._append_line(key, _line_at(lines, offset))
                        self.authors.add(made_with.get(FINGERPRINT) or made_with[NAME])
        if self.work_path.exists():
            flush(self.path)
            shutil.rmtree(self.work_path, ignore_errors=True)  # NFS keeps what a dying rank still holds open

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


def stamped_line(key: str, settings: dict[str, Any], row: dict[str, Any]) -> bytes:
    return json.dumps({"regenerated": {"key": key, "settings": settings}, **row}).encode() + b"\n"


def _scan(path: Path, file: BinaryIO) -> Iterator[tuple[str, int, dict[str, Any]]]:
    """Each row's key, offset and settings."""
    end = file.seek(0)
    for number, line in enumerate(file, 1):
        if not line.endswith(b"\n") and ROW_START.startswith(line[: len(ROW_START)]):
            file.truncate(end)  # a kill tore this row
            return
        try:
            stamp = json.loads(line)["regenerated"]
            key, settings = stamp["key"], dict(stamp["settings"])
        except (ValueError, KeyError, TypeError):
            raise UserError(
                f"{path}, line {number}, was not written by `draftsmith regenerate`. {REMEDY}"
            ) from None
        yield key, end, settings
        end += len(line)


def _line_at(file: BinaryIO, offset: int) -> bytes:
    file.seek(offset)
    return file.readline()


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error}. The same command resumes.") from None


@contextmanager
def locked(path: Path, inputs: list[str]) -> Iterator[None]:
    """One command at a time. The lock is a file of its own, since sorting replaces the data file."""
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        _refuse_input(path, inputs)
        lock = FileLock(path.with_name(f".{path.name}.lock"))
        try:
            held = lock.acquire(blocking=False)
        except Timeout:
            logger.info("Waiting for another process that is writing %s", path)
            held = lock.acquire()
        with held:
            yield


def _refuse_input(path: Path, inputs: list[str]) -> None:
    """Refuse an output that the next run would read as input, even if it does not exist yet."""
    real = path.resolve()
    for source in inputs:
        named = Path(source).expanduser()
        folders = map(Path, glob.glob(str(named.parent), recursive=True))  # noqa: PTH207
        is_in_folder = any(folder.resolve() == real.parent for folder in folders)
        is_matched = is_in_folder and real.match(named.name or "/")
        # A search skips a run's own chats in any folder below the one that it was given.
        is_skipped = real.name == "regenerated.jsonl" and real.parent != named.resolve() and named.is_dir()
        if (is_matched or real.is_relative_to(named.resolve())) and not is_skipped:
            raise UserError(
                f"{path} would be both input ({source}) and output. Set regenerate.output elsewhere."
            )
