"""Asking engines to run documents. The states do not come this way, only each document's next token."""

import threading
import time
from concurrent.futures import Future
from dataclasses import dataclass
from functools import cache
from typing import Any

import httpx

from draftsmith.engines.registry import ENGINES
from draftsmith.redaction import redact
from draftsmith.transport.store import Lost
from draftsmith.transport.writer import Ticket

READY_PATH = "/v1/models"
SHUNNED_SECONDS = 30  # after a failure, while other replicas work


@cache
def _http() -> httpx.Client:
    """Through no proxy. No connection is kept: a server may close an idle one just as it is used."""
    return httpx.Client(limits=httpx.Limits(max_keepalive_connections=0), trust_env=False)


def is_ready(url: str, seconds: float = 10) -> bool:
    try:
        return _http().get(url + READY_PATH, timeout=seconds).is_success
    except (httpx.HTTPError, httpx.InvalidURL):
        return False


@dataclass
class Replica:
    url: str
    requests: int = 0  # unanswered
    last_asked: float = 0
    shunned_until: float = 0

    @property
    def name(self) -> str:
        """For messages."""
        return redact(self.url)


class Replicas:
    def __init__(self, backend: str, urls: list[str], timeout: float, first: int = 0) -> None:
        """Ranks start at different replicas, by `first`."""
        self.engine = ENGINES[backend]
        self.all = [Replica(urls[(first + index) % len(urls)]) for index in range(len(urls))]
        self._timeout = httpx.Timeout(timeout, connect=10)
        self._lock = threading.Lock()

    def choose(self) -> Replica:
        """The least busy of those that work."""
        with self._lock:
            now = time.monotonic()
            replica = min(self.all, key=lambda r: (r.shunned_until > now, r.requests, r.last_asked))
            replica.last_asked = now
            return replica

    def shun(self, replica: Replica) -> None:
        replica.shunned_until = time.monotonic() + SHUNNED_SECONDS

    def ask(self, replica: Replica, documents: list[list[int]], ticket: Ticket) -> Future[list[int]]:
        """From a daemon thread, so that a frozen engine cannot keep the process from ending."""
        answer: Future[list[int]] = Future()

        def count(change: int) -> None:
            with self._lock:
                replica.requests += change

        def run() -> None:
            try:
                answer.set_result(self._generate(replica.url, documents, ticket))
            except Exception as error:
                answer.set_exception(Lost(redact(f"it did not answer ({type(error).__name__}: {error})")))
            count(-1)

        count(1)
        threading.Thread(target=run, daemon=True).start()
        return answer

    def _generate(self, url: str, documents: list[list[int]], ticket: Ticket) -> list[int]:
        return self.engine.capture(lambda path, body: self._post(url + path, body), documents, ticket)

    def _post(self, url: str, body: dict) -> Any:
        response = _http().post(url, json=body, timeout=self._timeout)
        if not response.is_success:
            raise ValueError(f"status {response.status_code}, {response.text[:500]}")
        return response.json()
