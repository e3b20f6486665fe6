"""The trainer's end of the stream.

The first rank of each sequence group, its leader, provides the memory that engines write to. So the store
grows with the trainers, states that have arrived outlive their engine, and a dead trainer leaves nothing.
"""

import json
import logging
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain
from queue import SimpleQueue
from typing import Any

import numpy as np
import torch
from torch import Tensor

from draftsmith.data.pack import Pack
from draftsmith.distributed.rank_store import RankStore
from draftsmith.engines.registry import ENGINES
from draftsmith.engines.replica import Replica, is_ready, least_busy, send
from draftsmith.errors import UserError
from draftsmith.features.reading import Prefetcher, Records, RowRange, gather, gather_slots, read_ranges
from draftsmith.features.sizes import READ_BUFFERS, WINDOW, StreamSizes
from draftsmith.features.source import HiddenStates, StatesRequest
from draftsmith.prefixes import Forest
from draftsmith.redaction import redact
from draftsmith.target.embedding_and_head import EmbeddingAndHead
from draftsmith.transport.record import Layout
from draftsmith.transport.store import Lost, Store, object_key
from draftsmith.transport.writer import Ticket, make_ticket

logger = logging.getLogger(__name__)

RETRIES = 2  # beyond one try of each replica
PAUSE_SECONDS = 30  # after a replica fails, for as long as others work
QUIET_SECONDS = 5.0  # without an answer, before we look whether the engine is still there
ARRIVAL_SECONDS = 8.0  # an engine answers first, and sends afterwards
SLOWEST_BYTES_PER_SECOND = 100e6


class Replicas:
    """The engines that run documents. A reply has only next tokens: hidden states come over Mooncake."""

    def __init__(self, backend: str, urls: list[str], timeout: float, first: int = 0) -> None:
        """Ranks start at different replicas, by `first`."""
        self.engine = ENGINES[backend]
        self.timeout = timeout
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


class StreamSource:
    def __init__(
        self,
        store: Store,
        replicas: Replicas,
        layout: Layout,
        sizes: StreamSizes,
        embedding_and_head: EmbeddingAndHead,
        rank_store: RankStore,
        is_leader: bool,
        explain: Callable[[], str] = str,
    ) -> None:
        """`explain` gives what is known of a failure from the logs of the processes that we started."""
        self.store, self.replicas, self.layout, self.rank_store = store, replicas, layout, rank_store
        self.embedding_and_head = embedding_and_head
        self.teacher = embedding_and_head.teacher
        self.device = self.teacher.head.device
        self.explain = explain
        self._patience = ARRIVAL_SECONDS + sizes.staging / SLOWEST_BYTES_PER_SECOND
        self._slowest = 0.0  # seconds that the slowest answer so far took
        self._note = store.new_buffer(4096, torch.device("cpu"))
        self._buffers: SimpleQueue[Tensor] = SimpleQueue()
        for _ in range(READ_BUFFERS):
            self._buffers.put(buffer := store.new_buffer(sizes.read_buffer, self.device))
        self._reads_into_gpu = buffer.is_cuda
        # A leader's thread keeps one pack in the segment: that is the back-pressure. The others need a
        # thread for every request of both feeds, since the leader may take those in another order.
        self._prefetcher = Prefetcher(sizes.window if is_leader else 2 * WINDOW, self.device)

    def request(self, request: StatesRequest) -> Callable[[], HiddenStates]:
        return self._prefetcher.submit(partial(self._follow if request.reader else self._lead, request))

    def close(self) -> None:
        self.rank_store.close()
        self._prefetcher.close()

    def _lead(self, request: StatesRequest) -> HiddenStates:
        try:
            return self._retry(request)
        except UserError as error:
            failure = UserError(f"{error}{self.explain()}")
            self.rank_store.post_failure(request.name, failure)
            raise failure from None

    def _retry(self, request: StatesRequest) -> HiddenStates:
        causes = []
        with_final = len(request.final_rows) > 0 or request.shares_final
        for _ in range(len(self.replicas.all) + RETRIES):
            replica = least_busy(self.replicas.all)
            try:
                with self.capture(replica, request.pack, with_final) as (key, _):
                    states = self.read(key, request)
                    self._wait_for_readers(key, request)
                    return states
            except Lost as error:
                causes.append(f"Capturing with the engine at {replica.name} failed: {error}.")
                logger.warning("%s", causes[-1])
                replica.fail(PAUSE_SECONDS)
        raise UserError(f"{causes[0]} So did {len(causes) - 1} more tries. The same command resumes.")

    def _wait_for_readers(self, key: str, request: StatesRequest) -> None:
        if request.readers > 1:
            self.rank_store.post(request.name, key)
            for reader in range(1, request.readers):
                self.rank_store.read(f"{request.name}/{reader}")
                self.rank_store.erase(f"{request.name}/{reader}")
            self.rank_store.erase(request.name)

    def _follow(self, request: StatesRequest) -> HiddenStates:
        key = self.rank_store.read(request.name)
        try:
            for _ in range(RETRIES):
                with suppress(Lost):
                    return self.read(key, request)
            return self.read(key, request)
        except Lost as error:
            raise UserError(
                f"Cannot read hidden states from another rank: {error}.{self.explain()}"
            ) from None
        finally:
            self.rank_store.post(f"{request.name}/{request.reader}", "read")

    @contextmanager
    def capture(
        self, replica: Replica, pack: Pack, with_final: bool, check: Callable[[dict], None] | None = None
    ) -> Iterator[tuple[str, dict[int, int]]]:
        """While the pack's records are in the store: their key, and each record's next token.

        `check`, if given, is called with the engine's description of itself.
        """
        key = f"draftsmith/{uuid.uuid4().hex}"
        documents = dict(
            zip(pack.names.tolist(), (tokens.tolist() for tokens in pack.documents()), strict=True)
        )
        slots = range(self.layout.final_slot + with_final)
        objects = [object_key(key, name, slot) for name in documents for slot in slots]
        if check:
            objects.append(f"{key}/description")
        ticket = make_ticket(self.store, key, with_final, check is not None, _unsent_rows(pack))
        try:
            self.store.put({key: self._note[:1]}, self.store.segment)  # tells engines that we still wait
            asked_at = time.monotonic()
            answer = self.replicas.ask(replica, list(documents.values()), ticket)
            while not self.rank_store.poll(lambda: wait([answer], 0.1).done, QUIET_SECONDS):
                self.store.missing([key])  # raises if the engine is waiting for a frozen master
                if not is_ready(replica.url, 2 * QUIET_SECONDS):
                    raise Lost("it is frozen, or cannot be reached")
            next_tokens = dict(zip(documents, answer.result(), strict=True))
            # vLLM sends after its next pass, which may take as long as any before.
            self._slowest = max(self._slowest, time.monotonic() - asked_at)
            if check:  # first, since an engine with other layers would never send all that we expect
                self._await(objects[-1:])
                size = self.store.size(objects[-1])
                self.store.read(self._note, {objects[-1]: [(0, 0, size)]})
                check(json.loads(self._note[:size].numpy().tobytes()))
            self._await(objects)
            yield key, next_tokens
        finally:
            self.store.remove([key])  # first: an engine that sends after this cleans up by itself
            self.store.remove(objects)

    def _await(self, keys: list[str]) -> None:
        def have_come() -> bool:
            nonlocal keys
            keys = self.store.missing(keys)
            return not keys

        if not self.rank_store.poll(have_come, self._patience + self._slowest):
            raise Lost(
                "it answered, but its hidden states did not arrive. The store is full, or the engine "
                "cannot reach this node or was not started by Draftsmith. Its log says which"
            )

    def read(self, key: str, request: StatesRequest) -> HiddenStates:
        names = request.pack.names.tolist()
        slots = range(self.layout.final_slot + bool(len(request.final_rows)))
        keys = [[object_key(key, name, slot) for name in names] for slot in slots]
        may_copy = not request.reader and not self._reads_into_gpu
        if may_copy and (objects := self.store.in_place(list({*chain(*keys)}))):
            states = self._read_in_place([[objects[name] for name in each] for each in keys], request)
        else:
            states = self._read_ranges(keys, request)
        if states.final is not None and not self.replicas.engine.norms_final_state:
            return HiddenStates(states.aux, self.embedding_and_head.norm(states.final))
        return states

    def _read_in_place(self, objects: list[list[Tensor]], request: StatesRequest) -> HiddenStates:
        """Mooncake would send ranges through the network stack, even from our own segment."""
        layout, ranges = self.layout, partial(_records(request.pack).ranges, request.pack)
        slots = [[layout.decode(part.view(-1, layout.row_bytes)) for part in each] for each in objects]
        if layout.aux_layers:
            aux = gather_slots(ranges(request.aux_rows), slots[: layout.final_slot], self.device).flatten(1)
        else:
            aux = torch.empty(len(request.aux_rows), 0, dtype=layout.dtype, device=self.device)
        has_final = len(request.final_rows) > 0
        return HiddenStates(
            aux, gather(ranges(request.final_rows), slots[-1], self.device) if has_final else None
        )

    def _read_ranges(self, keys: list[list[str]], request: StatesRequest) -> HiddenStates:
        row_bytes = self.layout.row_bytes
        buffer = self._buffers.get()

        def fill(slot: int, runs: list[RowRange]) -> None:
            ranges: dict[str, list[tuple[int, int, int]]] = {}
            for run in runs:
                part = (run.destination * row_bytes, run.row * row_bytes, run.size * row_bytes)
                ranges.setdefault(keys[slot][run.record], []).append(part)
            self.store.read(buffer, ranges)

        try:
            return read_ranges(self.layout, request, _records(request.pack), fill, buffer, self.device)
        finally:
            self._buffers.put(buffer)


def _unsent_rows(pack: Pack) -> dict[int, int]:
    """By record name. Equal documents have one record, of which the first needs most."""
    return dict(zip(pack.names[::-1].tolist(), pack.shared[::-1].tolist(), strict=True))


def _records(pack: Pack) -> Records:
    """A pack's rows are each read from their owner's record, so none needs a parent."""
    unsent, count = _unsent_rows(pack), len(pack.lengths)
    shared = np.array([unsent[name] for name in pack.names.tolist()])
    return Records(Forest(pack.lengths, np.full(count, -1), shared), np.arange(count))
