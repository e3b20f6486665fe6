"""The run directory: one run at a time, and never over someone else's files."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from draftsmith import report
from draftsmith.errors import UserError
from draftsmith.models.formats.write import check_destination
from draftsmith.recipe_file import RUN_RECIPE, is_run

OUTPUTS = (RUN_RECIPE, "metrics.jsonl", "checkpoints", "trace.json")  # what a run writes over
CANNOT_WRITE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES)


@contextmanager
def claim(folder: Path) -> Iterator[None]:
    """Only the first rank takes the lock, but each checks, so that none starts work on a refused run."""
    lock = FileLock(folder / ".lock", timeout=0)
    try:
        _check_contents(folder)
        folder.mkdir(parents=True, exist_ok=True)
        if os.environ.get("RANK", "0") == "0":
            lock.acquire()
    except Timeout:
        raise UserError(f"Another run is using {folder}. Stop it, or choose another output_dir.") from None
    except OSError as error:
        raise UserError(f"Cannot write to {folder}: {error.strerror}. Choose another output_dir.") from None
    try:
        yield
    except OSError as error:
        if error.errno not in CANNOT_WRITE:
            raise
        raise UserError(
            f"Cannot write to {error.filename or folder}: {error.strerror}. Mend that, and the same command "
            "resumes."
        ) from None
    finally:
        lock.release()


def _check_contents(folder: Path) -> None:
    # Listed first: a run that starts meanwhile writes its recipe before the rest, and so is known by it.
    found = [name for name in OUTPUTS if (folder / name).exists()]
    if not is_run(folder):
        if found:
            raise UserError(
                f"{folder / found[0]} is not from a Draftsmith run. Move it, or choose another output_dir."
            )
        report.check_files(folder, *report.RESULTS)  # `eval` and `bench` may have been here first
    check_destination(folder / "draft")
