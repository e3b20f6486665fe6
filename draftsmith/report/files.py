"""The files of a report's folder, and which draft each result was made for."""

import hashlib
import json
import os
import re
import shlex
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import yaml

from draftsmith.errors import UserError

FORMAT_VERSION = 1
PAGE = "report.html"
PAGE_START = "<!doctype html>\n<!-- Written by Draftsmith."
RECIPE_START = "# Written by Draftsmith"
WEIGHT_FILES = ("*.safetensors", "pytorch_model*.bin", "mask_embedding.pt")

Result = dict[str, Any]


def default_folder(draft: str) -> Path:
    """The run directory of a run's export. Any other draft gets a folder of its own in `runs/reports/`."""
    path = Path(draft).expanduser()
    for export in (path, path.resolve()):
        if export.name == "draft" and _starts_with(export.parent / "recipe.yaml", RECIPE_START):
            return export.parent
    source = path.resolve() if path.exists() else path
    name = re.sub(r"[^\w.-]+", "-", source.name)[:48]
    return Path("runs/reports") / f"{name}-{hashlib.sha256(bytes(source)).hexdigest()[:8]}"


def check_folder(folder: Path, name: str | None = None) -> None:
    """Refuse a folder that cannot take the page and the result `name`. Call it before long work."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.exists(path))  # noqa: PTH110
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        raise UserError(f"Cannot write the report to {folder}: {nearest} is not a writable folder.")
    is_ours = {folder / PAGE: _starts_with(folder / PAGE, PAGE_START)}
    if name:
        is_ours[folder / f"{name}.json"] = read_result(folder, name) is not None
    for path in is_ours:
        if not is_ours[path] and path.exists() and path.stat().st_size:
            raise UserError(f"{path} is not from this version of Draftsmith, or is damaged. Move it.")


def identify_draft(draft: str | Path) -> str:
    """A digest of a folder's config and weights. A Hub id stands for itself."""
    folder = Path(draft).expanduser()
    if not (folder / "config.json").is_file():
        return str(draft)
    digest = hashlib.sha256((folder / "config.json").read_bytes())
    for path in sorted(path for pattern in WEIGHT_FILES for path in folder.glob(pattern)):
        with path.open("rb") as file:
            if path.suffix == ".safetensors":  # the header's order varies between saves of equal weights
                file.seek(min(8 + int.from_bytes(file.read(8), "little"), path.stat().st_size))
            hashlib.file_digest(file, lambda: digest)
    return digest.hexdigest()[:16]


def write_result(folder: Path, name: str, result: Result) -> None:
    stamp = {
        "format_version": FORMAT_VERSION,
        "draft_id": result.get("draft_id") or identify_draft(result["draft"]),
        "saved_at": datetime.now(UTC).isoformat(timespec="microseconds"),
    }
    write_whole(folder / f"{name}.json", json.dumps(result | {"draftsmith": stamp}, indent=2) + "\n")


def read_result(folder: Path, name: str) -> Result | None:
    try:
        result = json.loads((folder / f"{name}.json").read_bytes())
        return result if result["draftsmith"]["format_version"] == FORMAT_VERSION else None
    except (OSError, ValueError, LookupError, TypeError):
        return None


def read_recipe(folder: Path) -> dict[str, Any] | None:
    """None unless the folder is a run directory."""
    path = folder / "recipe.yaml"
    return yaml.safe_load(path.read_bytes()) if _starts_with(path, RECIPE_START) else None


def read_serve_commands(export: Path) -> dict[str, str]:
    """Those of the export's model card, with its folder in place of `DRAFT`."""

    def fill(word: str) -> str:
        return str(export) if word == "DRAFT" else word.replace('"DRAFT"', json.dumps(str(export)))

    try:
        card = (export / "README.md").read_text(encoding="utf-8")
        found = re.findall(r"^(vLLM|SGLang):\n\n```sh\n(.*)\n```$", card, re.MULTILINE)
        return {engine: shlex.join(map(fill, shlex.split(command))) for engine, command in found}
    except (OSError, ValueError):  # the card is the user's to edit
        return {}


def write_whole(path: Path, text: str) -> None:
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial.write_text(text, encoding="utf-8")
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}.") from None


def _starts_with(path: Path, start: str) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(len(start)) == start.encode()
    except OSError:
        return False
