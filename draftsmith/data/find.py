"""The files and Hub data that a source names."""

import glob
import os
import re
from pathlib import Path

from draftsmith.data.json_files import holds_json
from draftsmith.errors import UserError
from draftsmith.run_directory import is_output

SUFFIXES = (".jsonl", ".json", ".ndjson", ".parquet")
TABLES, TEXT = (".csv", ".tsv"), ".txt"
HUB_ID = re.compile(r"(hf://)?(?P<name>\w[\w.-]*/[\w.-]+)(:(?P<config>[^@]+))?(@(?P<split>.+))?")


def find(sources: list[str], is_early: bool = False) -> tuple[list[Path | str], list[Path]]:
    """Files as paths and Hub ids as strings, and the files that a folder or a glob passes over.

    `is_early` is for a run that the first release began, whose globs took every file.
    """
    parts: list[Path | str] = []
    skipped: list[Path] = []
    for source in sources:
        if not source:
            raise UserError("The name of a data source is empty. Give a file, folder, glob or Hub id.")
        path = Path(os.path.expanduser(source))  # noqa: PTH111 (pathlib's fails on an unknown user)
        try:
            base, matches = _matches(path)
        except OSError as error:
            raise UserError(f"Cannot read {source}: {error.strerror}.") from None
        found = [file for match in matches for file in (_files_in(match) if match.is_dir() else [match])]
        # A file's own name asks for it, also at the end of a pattern.
        theirs = [file for file in found if file.name == path.name or not is_output(file, base)]
        named = set(matches)
        early = (file for file in theirs if file in named or suffix(file) in SUFFIXES)
        files = list(early) if is_early else _choose(theirs, named, path)
        skipped += sorted(set(theirs) - set(files))
        is_file_name = source.lower().endswith((*SUFFIXES, *TABLES, TEXT, ".gz"))
        if files:
            parts += dict.fromkeys(files)
        elif found and not theirs:
            raise UserError(
                f"{source} holds only files that Draftsmith wrote, such as {found[0]}. "
                "To read one as data, name the file itself."
            )
        elif matches:
            remedy = (
                f" To read a file such as {theirs[0]}, give its name or a glob with its ending."
                if theirs
                else ""
            )
            raise UserError(
                f"The folder {source} holds no data: no name ends in {', '.join(SUFFIXES + TABLES)}.{remedy}"
            )
        elif HUB_ID.fullmatch(source) and (
            source.startswith("hf://") or not (is_file_name or path.parent.exists())
        ):
            parts.append(source)
        else:
            raise UserError(
                f"No file or folder matches {source} (from {Path.cwd()}). For Hub data, write hf://owner/name."
            )
    for part in parts:
        if isinstance(part, Path) and not part.is_file():
            raise UserError(f"{part} is not a regular file. Data is read more than once, so save it to one.")
    return parts, sorted(set(skipped).difference(parts))


def suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _choose(files: list[Path], matches: set[Path], pattern: Path) -> list[Path]:
    """Data often lies beside a README.txt or a table of statistics, so such files are read only if asked for.

    Tables also count where there is nothing else.
    """

    def is_data(file: Path) -> bool:
        if file not in matches or suffix(file) not in (*TABLES, TEXT):
            return file in matches or suffix(file) in SUFFIXES
        return suffix(file) == suffix(pattern) or holds_json(file)

    chosen = list(filter(is_data, files))
    has_rows = any(suffix(file) in SUFFIXES or holds_json(file) for file in chosen)
    return chosen if has_rows else [file for file in files if is_data(file) or suffix(file) in TABLES]


def _matches(path: Path) -> tuple[Path, list[Path]]:
    """The part of the path that exists, taken as it is, brackets and all; and what the rest matches there."""
    base = next(each for each in (path, *path.parents) if each.exists())
    names = glob.glob(str(path.relative_to(base)), root_dir=base, recursive=True)  # noqa: PTH207
    return base, [path] if base == path else sorted(base / name for name in names)


def _files_in(folder: Path) -> list[Path]:
    return sorted(
        file
        for file in folder.rglob("*")
        if file.is_file() and not any(name.startswith(".") for name in file.relative_to(folder).parts)
    )
