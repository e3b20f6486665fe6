"""The chats that still need answers. The first rank lists them in a folder, and every rank takes from it."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from draftsmith.errors import UserError
from draftsmith.regenerate.conversation import answer_places


def write_backlog(folder: Path, chats: Iterable[dict[str, Any]]) -> int:
    """Those with the most turns come first, so that none of them is left to run alone at the end."""
    offsets, turns = [], []
    with (folder / "backlog").open("wb") as file:
        for chat in chats:
            offsets.append(file.tell())
            turns.append(len(answer_places(chat["outline"])))
            file.write(json.dumps(chat).encode() + b"\n")
    np.array(offsets, np.int64)[np.argsort(-np.array(turns), kind="stable")].tofile(folder / "order")
    return len(offsets)


def read_backlog(folder: Path, tickets: Iterator[int]) -> Iterator[dict[str, Any]]:
    """The chat at each ticket's place, until there is none."""
    if not (folder / "order").exists():
        raise UserError(
            f"This node does not see {folder}, which the first rank wrote. Put regenerate.output on shared "
            "storage, or run `draftsmith regenerate` on one node and copy the file."
        )
    offsets = np.fromfile(folder / "order", np.int64)

    def chats() -> Iterator[dict[str, Any]]:
        with (folder / "backlog").open("rb") as file:
            for ticket in tickets:
                if ticket >= len(offsets):
                    return
                file.seek(offsets[ticket])
                yield json.loads(file.readline())

    return chats()
