"""Asking engines to run documents. The reply has each one's next token; hidden states come over Mooncake."""

import json
from concurrent.futures import Future
from functools import partial
from typing import Any

from draftsmith.engines.registry import ENGINES
from draftsmith.engines.replica import Replica, send
from draftsmith.redaction import redact
from draftsmith.transport.store import Lost
from draftsmith.transport.writer import Ticket


class Replicas:
    def __init__(self, backend: str, urls: list[str], timeout: float, first: int = 0) -> None:
        """Ranks start at different replicas, by `first`."""
        self.engine, self.timeout = ENGINES[backend], timeout
        self.all = [Replica(urls[(first + index) % len(urls)]) for index in range(len(urls))]

    def ask(self, replica: Replica, documents: list[list[int]], ticket: Ticket) -> Future[list[int]]:
        answer = replica.submit(partial(self._capture, replica.url, documents, ticket))
        answer.add_done_callback(replica.pending.discard)
        return answer

    def _capture(self, url: str, documents: list[list[int]], ticket: Ticket) -> list[int]:
        def post(path: str, body: dict) -> Any:
            return json.loads(send(url + path, body, self.timeout))

        try:
            return self.engine.capture(post, documents, ticket)
        except Exception as error:  # a reply may be malformed in any way
            raise Lost(redact(f"the request ended with {type(error).__name__}: {error}")) from None
