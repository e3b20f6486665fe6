"""Many requests at once, over several servers, riding out failures."""

import itertools
import logging
import queue
import resource
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from draftsmith.engines.client import Failure, Refusal, Reply, Server, Unavailable
from draftsmith.errors import UserError

FIRST_PAUSE, LONGEST_PAUSE = 0.5, 15.0  # seconds; the pause doubles while a server keeps failing
PATIENCE = 120.0  # seconds of nothing but failures, after which a server counts as lost
MAX_STRIKES = 4  # failures of one request while the server answers others, after which it is given up
SPARE_FILES = 256

logger = logging.getLogger(__name__)

T = TypeVar("T")


class _Strike(Failure):
    """The request failed, and straight afterwards the server answered another."""


@dataclass
class _Lane:
    server: Server
    unanswered: int = 0
    failure: Failure | None = None  # the last, unless an answer has come since
    failing_since: float = 0
    pause: float = 0
    paused_until: float = 0
    is_lost: bool = False

    def has_room(self, concurrency: int) -> bool:
        """A failing server gets one request at a time."""
        return time.monotonic() >= self.paused_until and self.unanswered < (
            1 if self.failure else concurrency
        )

    def succeed(self) -> None:
        self.failure, self.is_lost = None, False

    def fail(self, failure: Failure) -> None:
        now, service = time.monotonic(), self.server.service
        if not self.failure:
            self.failing_since, self.pause = now, 0
        if now >= self.paused_until:  # requests that fail together count once
            self.pause = min(2 * self.pause or FIRST_PAUSE, LONGEST_PAUSE)
            self.paused_until = now + self.pause
            logger.warning("%s failed, and is tried again: %s.", self.server.url, failure)
        self.failure = failure
        is_hopeless = now - self.failing_since >= PATIENCE and not self.unanswered
        self.is_lost = is_hopeless or bool(service and service.has_ended)


def dispatch(
    servers: list[Server],
    requests: Iterable[T],
    body: Callable[[T], dict[str, Any]],
    concurrency: int,
    waiting: deque[T] | None = None,
    retries: bool = True,
) -> Iterator[tuple[T, Reply | Refusal]]:
    """Yield each request once, as its reply comes, with `concurrency` under way on each server.

    `requests` is read only as servers have room. The caller may add to `waiting` meanwhile.
    """
    requests, waiting = iter(requests), deque() if waiting is None else waiting
    lanes = [_Lane(server) for server in servers]
    outcomes: queue.SimpleQueue[tuple[_Lane, T, Reply | Exception]] = queue.SimpleQueue()
    _allow_files(concurrency * len(lanes) + SPARE_FILES)

    strikes: dict[int, int] = {}  # by id, of each request that has failed

    def ask(lane: _Lane, request: T, sent: dict[str, Any], is_suspect: bool) -> None:
        try:
            outcomes.put((lane, request, _complete(lane.server, sent, is_suspect)))
        except Exception as error:
            outcomes.put((lane, request, error))

    while True:
        while ready := [lane for lane in lanes if lane.has_room(concurrency)]:
            waiting.extend(itertools.islice(requests, 0 if waiting else 1))
            if not waiting:
                break
            lane, request = min(ready, key=lambda lane: lane.unanswered), waiting.popleft()
            lane.unanswered += 1
            is_suspect = bool(lane.failure) or id(request) in strikes
            # A daemon, so that a frozen server cannot keep the process from ending.
            threading.Thread(target=ask, args=(lane, request, body(request), is_suspect), daemon=True).start()
        if ready and not any(lane.unanswered for lane in lanes):
            return
        try:
            lane, request, outcome = outcomes.get(timeout=FIRST_PAUSE)
        except queue.Empty:
            continue
        lane.unanswered -= 1
        if not isinstance(outcome, Reply | Failure):
            raise outcome
        if isinstance(outcome, Failure) and not retries:
            raise UserError(lane.server.explain(outcome))
        if isinstance(outcome, _Strike):
            lane.succeed()
            lane.paused_until = time.monotonic() + FIRST_PAUSE
            strikes[id(request)] = strikes.get(id(request), 0) + 1
            if strikes[id(request)] == MAX_STRIKES:
                outcome = Refusal(str(outcome))
        elif isinstance(outcome, Reply | Refusal):
            lane.succeed()
        else:
            lane.fail(outcome)
            strikes.setdefault(id(request), 0)
            if all(each.is_lost for each in lanes):
                raise UserError(lane.server.explain(outcome))
        if isinstance(outcome, Reply | Refusal):
            strikes.pop(id(request), None)
            yield request, outcome
        else:  # behind a new one, so that a request that always fails holds up no others
            waiting.extend([*itertools.islice(requests, 0 if waiting else 1), request])


def _complete(server: Server, body: dict[str, Any], is_suspect: bool) -> Reply:
    """Once a request or its server has failed before, find out which of the two is at fault."""
    try:
        return server.complete(body)
    except Failure as failure:
        if is_suspect and not isinstance(failure, Unavailable | Refusal) and server.answers_others(body):
            raise _Strike(str(failure)) from None
        raise


def _allow_files(count: int) -> None:
    """Each request holds a socket, and the usual limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < count:
        resource.setrlimit(resource.RLIMIT_NOFILE, (count if hard < 0 else min(count, hard), hard))
