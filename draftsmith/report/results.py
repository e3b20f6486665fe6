"""The files of a report's folder, and which draft and target each result was made for."""

import hashlib
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from filelock import FileLock

from draftsmith.atomic import starts_with, write_whole
from draftsmith.errors import UserError
from draftsmith.recipe.yaml_file import is_run, read_run_recipe
from draftsmith.target.fingerprint import find_fingerprint
from draftsmith.target.weight_files import find_config

FORMAT_VERSION = 2
PAGE = "report.html"
PAGE_START = "<!doctype html>\n<!-- Written by Draftsmith."
RESULTS = ("eval", "bench")
WEIGHT_FILES = ("*.safetensors", "pytorch_model*.bin", "mask_embedding.pt")

Result = dict[str, Any]


def default_folder(draft: str) -> Path:
    """The run directory of a run's export. Any other draft gets a folder of its own in `runs/reports/`."""
    path = Path(draft).expanduser()
    for export in (path, path.resolve()):
        if export.name == "draft" and is_run(export.parent):
            return export.parent
    source = path.resolve() if path.exists() else path
    name = re.sub(r"[^\w.-]+", "-", source.name)[:48]
    return Path("runs/reports") / f"{name}-{hashlib.sha256(bytes(source)).hexdigest()[:8]}"


def check_folder(folder: Path, *names: str) -> None:
    """Refuse a folder that cannot take the page and these results. Call it before long work."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.exists(path))  # noqa: PTH110
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        raise UserError(f"Cannot write the report to {folder}: {nearest} is not a writable folder.")
    check_files(folder, *names)
    if names:  # `train` writes the run's recipe anew, but `eval` and `bench` must read it as it is
        read_run_recipe(folder)


def check_files(folder: Path, *names: str) -> None:
    """Refuse to replace someone else's page, or their file of one of these results."""
    is_ours = {folder / PAGE: starts_with(folder / PAGE, PAGE_START)}
    is_ours |= {folder / f"{name}.json": read_result(folder, name) is not None for name in names}
    for path in is_ours:
        if not is_ours[path] and path.exists() and path.stat().st_size:
            raise UserError(f"{path} is not from this version of Draftsmith, or is damaged. Move it.")


def identify_draft(draft: str | Path) -> str:
    """A digest of a folder's config and weights. A Hub id stands for itself, with its commit."""
    folder = Path(draft).expanduser()
    if not (folder / "config.json").is_file():
        cached = find_config(str(draft))
        return f"{draft}@{cached.parent.name}" if cached else str(draft)
    digest = hashlib.sha256(_config_without_target(folder))
    for path in sorted(path for pattern in WEIGHT_FILES for path in folder.glob(pattern)):
        with path.open("rb") as file:
            if path.suffix == ".safetensors":  # the header's order varies between saves of equal weights
                file.seek(min(8 + int.from_bytes(file.read(8), "little"), path.stat().st_size))
            hashlib.file_digest(file, lambda: digest)
    return digest.hexdigest()[:16]


def _config_without_target(draft: Path) -> bytes:
    """As version 1 of an export spelt it, so that the same draft keeps its results when exported again."""
    content = (draft / "config.json").read_bytes()
    with suppress(ValueError, LookupError, TypeError):
        config = json.loads(content)
        del config["draftsmith"]["target_fingerprint"]
        config["draftsmith"]["format_version"] = 1
        return (json.dumps(config, indent=2) + "\n").encode()
    return content


def identify_target(target: str, draft: str) -> str | None:
    """The target's fingerprint. If it is out of reach from here, the one that the draft was made for."""
    if fingerprint := find_fingerprint(target):
        return fingerprint
    with suppress(OSError, ValueError, LookupError, TypeError):
        return json.loads(Path(draft, "config.json").read_bytes())["draftsmith"]["target_fingerprint"]
    return None


def write_result(folder: Path, name: str, result: Result) -> None:
    stamp = {
        "format_version": FORMAT_VERSION,
        "draft_id": result.get("draft_id") or identify_draft(result["draft"]),
        "target_fingerprint": result.get("target_fingerprint") or find_fingerprint(result["target"]),
        "saved_at": datetime.now(UTC).isoformat(timespec="microseconds"),
    }
    write_whole(folder / f"{name}.json", json.dumps(result | {"draftsmith": stamp}, indent=2).encode())


def read_result(folder: Path, name: str) -> Result | None:
    try:
        result = json.loads((folder / f"{name}.json").read_bytes())
        return result if result["draftsmith"]["format_version"] in (1, FORMAT_VERSION) else None
    except (OSError, ValueError, LookupError, TypeError):
        return None


@contextmanager
def writing(folder: Path) -> Iterator[None]:
    """One writer at a time, since `train`, `eval` and `bench` may share the folder."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / ".report.lock"):
            yield
    except OSError as error:
        raise UserError(f"Cannot write to {error.filename or folder}: {error.strerror}.") from None
