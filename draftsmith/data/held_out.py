"""A run's own record of its data, which later edits to the sources do not reach.

held-out-*.jsonl holds the chats that it never trained on. split.safetensors holds the corpus's fingerprint,
and a hash of each chat that it did train on.
"""

import json
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from draftsmith.atomic import replacing, write_whole
from draftsmith.data.copies import is_among, turn_keys
from draftsmith.data.rows import Chat
from draftsmith.errors import UserError

if TYPE_CHECKING:
    from draftsmith.data.corpus import Corpus

VERSION = 1
RECORD = "split.safetensors"


def store_held_out(corpus: "Corpus", folder: Path) -> None:
    """Call it once the run in `folder` is known to train on this corpus."""
    write_chats(corpus, folder)
    header = {"version": str(VERSION), "fingerprint": corpus.fingerprint}
    write_whole(folder / RECORD, save({"trained": corpus.trained_keys()}, header))


def write_chats(corpus: "Corpus", folder: Path) -> Path:
    path = chats_path(folder, corpus.fingerprint)
    with replacing(path) as partial, partial.open("wb") as file:
        file.writelines(corpus.held_out_lines())
    return path


def stored_chats(folder: Path) -> Path | None:
    """Without a record, a file of this name is from the first release, and may hold trained chats."""
    if not (folder / RECORD).exists():
        return None
    path = chats_path(folder, _recorded_fingerprint(folder))
    return path if path.exists() else None


def run_fingerprint(folder: Path) -> str | None:
    """Of the corpus that the run was trained on. The first release kept it only in checkpoints."""
    if (folder / RECORD).exists():
        return _recorded_fingerprint(folder)
    for path in sorted(checkpoint_shards(folder), reverse=True):
        try:
            with safe_open(path, "np") as shard:
                return json.loads(shard.metadata()["identity"])["the tokenised data's fingerprint"]
        except (OSError, SafetensorError, KeyError, TypeError):
            continue  # resuming says what is wrong with it
    return None


def checkpoint_shards(folder: Path) -> list[Path]:
    return list(folder.glob("checkpoints/step-*/shard-*.safetensors"))


def count_trained(folder: Path, chats: list[Chat]) -> int:
    """How many of these the run trained on."""
    with _open_record(folder) as record:
        trained = record.get_tensor("trained")
    return int(is_among(np.array([turn_keys(chat)[-1] for chat in chats], np.int64), trained).sum())


def chats_path(folder: Path, fingerprint: str) -> Path:
    return folder / f"held-out-{fingerprint[:8]}.jsonl"  # a name that no user's file has


def _recorded_fingerprint(folder: Path) -> str:
    with _open_record(folder) as record:
        return record.metadata()["fingerprint"]


def _open_record(folder: Path) -> safe_open:
    try:
        record = safe_open(folder / RECORD, "np")
    except (OSError, SafetensorError) as error:
        raise UserError(f"{folder / RECORD} is damaged ({error}). Delete it, and run again.") from None
    if (record.metadata() or {}).get("version") != str(VERSION):
        raise UserError(f"{folder / RECORD} is not from this version of Draftsmith. Move it, or upgrade.")
    return record
