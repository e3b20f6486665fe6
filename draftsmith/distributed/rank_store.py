"""A key-value store that the ranks share. Unlike a collective, any thread may use it, in any order."""

import os
import threading
import time
from collections.abc import Callable
from typing import TypeVar

import torch.distributed as dist

from draftsmith.errors import UserError

T = TypeVar("T")
FAILURE = "!"


class Closed(Exception):
    """The run ended while a thread was still waiting."""


class RankStore:
    def __init__(self) -> None:
        self.rank, self.size = 0, 1
        if dist.is_initialized():
            self.rank, self.size = dist.get_rank(), dist.get_world_size()
        store = dist.distributed_c10d._get_default_store() if self.size > 1 else dist.HashStore()
        # One process group may serve several runs.
        self._store = dist.PrefixStore(f"rank_store-{store.add(f'runs-{self.rank}', 1)}", store)
        self.node_size = min(int(os.environ.get("LOCAL_WORLD_SIZE", self.size)), self.size)
        self._closed = threading.Event()

    def poll(self, look: Callable[[], T | None], seconds: float = float("inf")) -> T | None:
        """The first true result, or None once the time is up."""
        deadline, pause = time.monotonic() + seconds, 0.001
        while not (result := look()):
            if time.monotonic() > deadline:
                return None
            if self._closed.wait(pause):
                raise Closed
            pause = min(1.5 * pause, 0.02)
        return result

    def post(self, key: str, note: str) -> None:
        self._store.set(key, note)

    def post_failure(self, key: str, error: Exception) -> None:
        """Whoever reads this key then stops with the same cause."""
        self._store.set(key, f"{FAILURE}{error}")

    def read(self, key: str) -> str:
        """Waits for the note. torchrun ends this rank if the one that owes it dies."""
        self.poll(lambda: self._store.check([key]))
        note = self._store.get(key).decode()
        if note.startswith(FAILURE):
            raise UserError(note.removeprefix(FAILURE))
        return note

    def share(self, key: str, owner: int, make: Callable[[], str]) -> str:
        """One rank makes the note, and all get it."""
        if self.rank != owner:
            return self.read(key)
        try:
            note = make()
        except UserError as error:
            self.post_failure(key, error)
            raise
        self.post(key, note)
        return note

    def gather(self, key: str, note: str) -> list[str]:
        """Every rank's note."""
        self.post(f"{key}/{self.rank}", note)
        return [self.read(f"{key}/{rank}") for rank in range(self.size)]

    def erase(self, key: str) -> None:
        self._store.delete_key(key)

    def close(self) -> None:
        self._closed.set()

    def leave(self) -> None:
        """At the end of a run that went well, the first rank waits for the others. It works after `close`."""
        self.post(f"left/{self.rank}", "")
        if self.rank == 0:
            self._store.wait([f"left/{rank}" for rank in range(self.size)])
