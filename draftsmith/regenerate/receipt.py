"""A note beside a finished file, by which a later start knows that it is whole without parsing it."""

import json
from pathlib import Path
from typing import Any

from draftsmith.atomic import write_whole

VERSION = 2


def write_receipt(path: Path, request: str, summary: dict[str, Any]) -> None:
    """`request` is a digest of the input and of all that shapes its answers."""
    write_whole(_place(path), json.dumps({"of": _identity(path, request), "summary": summary}).encode())


def read_receipt(path: Path, request: str) -> dict[str, Any] | None:
    """The summary, if the file was finished for this request and has not been touched since."""
    try:
        receipt = json.loads(_place(path).read_bytes())
        return receipt["summary"] if receipt["of"] == _identity(path, request) else None
    except (OSError, ValueError, LookupError, TypeError):
        return None


def _place(path: Path) -> Path:
    return path.with_name(f".{path.name}.finished")


def _identity(path: Path, request: str) -> dict[str, Any]:
    status = path.stat()
    return {"version": VERSION, "request": request, "bytes": status.st_size, "modified": status.st_mtime_ns}
