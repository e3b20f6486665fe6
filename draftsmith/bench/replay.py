"""One timed pass of requests through a server."""

import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rich.console import Console
from rich.progress import track

from draftsmith.data.template import ChatTemplate
from draftsmith.engines.adapter import Acceptance
from draftsmith.engines.client import Reply, Server, completion
from draftsmith.engines.dispatch import dispatch
from draftsmith.engines.registry import SERVING_ENGINES
from draftsmith.target.generate import GenerationRequest
from draftsmith.target.sampling import Sampling


@dataclass(frozen=True)
class Pass:
    answers: list[list[int]]  # in the requests' order
    seconds: float
    waited: float  # the sum of the requests' latencies, in seconds
    acceptance: Acceptance | None

    @property
    def tokens(self) -> int:
        return sum(map(len, self.answers))


def replay(
    server: Server,
    requests: Sequence[GenerationRequest],
    count: int,
    concurrency: int,
    sampling: Sampling,
    template: ChatTemplate,
    stops: bool = False,
) -> Pass:
    """Send `count` requests, going round the list. Unless it `stops`, an answer runs to its full length."""
    salt = uuid.uuid4().hex
    engine = SERVING_ENGINES.get(server.model.owned_by or "")

    def body(index: int) -> dict[str, Any]:
        lap, position = divmod(index, len(requests))
        sent = completion(requests[position], sampling, template)
        # Prompts may share cached prefixes with each other, but must not hit their own from an earlier lap.
        sent["cache_salt"] = f"{salt}-{lap}"
        if engine and engine.counter_request:
            sent[engine.counter_request] = True
        return sent if stops else sent | {"ignore_eos": True, "stop_token_ids": []}

    console = Console(stderr=True)
    before = server.metrics()
    replies: dict[int, Reply] = {}
    arriving = dispatch([server], range(count), body, concurrency, retries=False)
    start = end = time.perf_counter()
    title = f"Concurrency {concurrency}"
    for index, reply in track(
        arriving, title, count, console=console, transient=True, disable=not console.is_terminal
    ):
        assert isinstance(reply, Reply)
        replies[index] = reply
        end = time.perf_counter()
    additions = [reply.model_extra or {} for reply in replies.values()]
    after = server.metrics()
    # Behind a proxy, a server may not say which engine it is.
    counts = (each.acceptance(additions, before, after) for each in SERVING_ENGINES.values())
    return Pass(
        [replies[index].tokens(template) for index in range(count)],
        end - start,
        sum(reply.seconds for reply in replies.values()),
        next(filter(None, counts), None),
    )
