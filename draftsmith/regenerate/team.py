"""The ranks that regenerate together. They meet in a key-value store, since a collective would time out."""

import itertools
import json
import os
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch.distributed as dist

from draftsmith.distributed.rank_store import RankStore
from draftsmith.distributed.world import choose_device, join_world, world_size
from draftsmith.errors import UserError
from draftsmith.recipe.schema import ParallelSection

BEAT_SECONDS, MAX_SILENCE_SECONDS = 5.0, 600.0
POLL_SECONDS = 0.1


class Team(RankStore):
    def tickets(self) -> Iterator[int]:
        """0, 1, 2 and so on, each of which goes to only one rank."""
        return (self._store.add("tickets", 1) - 1 for _ in itertools.count())

    def send(self, topic: str, value: Any) -> None:
        self.post(f"{topic}/{self.rank}", json.dumps(value))

    def receive(self, topic: str, sender: int) -> Any:
        """Waits while the sender lives. torchrun on this node is not told when a rank on another dies."""
        key, beats, heard_at = f"{topic}/{sender}", 0, time.monotonic()
        while not self._store.check([key]):
            if self._store.check(["failure"]):
                self.read("failure")  # raises the other rank's error
            if (now := self._store.add(f"beats/{sender}", 0)) != beats:
                beats, heard_at = now, time.monotonic()
            if time.monotonic() - heard_at > MAX_SILENCE_SECONDS:
                raise UserError(
                    f"Rank {sender} has died. The answers so far are kept, and the same command resumes."
                )
            time.sleep(POLL_SECONDS)
        return json.loads(self.read(key))

    def beat(self) -> None:
        with suppress(dist.DistError):  # the main thread reports a lost store
            while not self._closed.wait(BEAT_SECONDS):
                self._store.add(f"beats/{self.rank}", 1)


@contextmanager
def join_team() -> Iterator[Team]:
    with ExitStack() as stack:
        if world_size() > 1 and "MASTER_ADDR" in os.environ and not dist.is_initialized():
            choose_device()
            stack.enter_context(join_world(ParallelSection()))
        team = Team()
        heart = threading.Thread(target=team.beat, name="heartbeat", daemon=True)
        heart.start()
        try:
            yield team
        except UserError as error:
            team.post_failure("failure", error)
            raise
        finally:
            team.close()
            heart.join()
        team.leave()
