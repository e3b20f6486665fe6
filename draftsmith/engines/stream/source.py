"""The trainer's end of the stream.

The first rank of each sequence group, its leader, lends the memory that engines write to. So the store
grows with the trainers, what has arrived survives an engine, and a trainer that dies leaves nothing behind.
"""

import json
import logging
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from contextlib import contextmanager
from functools import partial
from queue import SimpleQueue

import numpy as np
import torch
from torch import Tensor

from draftsmith.data.pack import Features, Pack
from draftsmith.ends import Ends
from draftsmith.engines.board import Board
from draftsmith.engines.reading import Prefetcher, Run, read_ranges
from draftsmith.engines.record import Layout, record_name
from draftsmith.engines.sizes import READ_BUFFERS, WINDOW, StreamSizes
from draftsmith.engines.source import Request
from draftsmith.engines.stream.client import Replica, Replicas
from draftsmith.engines.stream.store import Lost, Store, object_key
from draftsmith.engines.stream.writer import describe
from draftsmith.errors import UserError

logger = logging.getLogger(__name__)

RETRIES = 2  # beyond one try of each replica
ARRIVAL_SECONDS = 8.0  # an engine answers first, and sends afterwards
SLOWEST_BYTES_PER_SECOND = 100e6
PROBES, PROBE_ROWS = 8, 64
PROBE_TOLERANCE = 0.05  # of the way from the best logit down to the mean: rounding may break a near tie


class StreamSource:
    def __init__(
        self,
        store: Store,
        replicas: Replicas,
        layout: Layout,
        sizes: StreamSizes,
        ends: Ends,
        board: Board,
        is_leader: bool,
        explain: Callable[[], str] = str,
    ) -> None:
        """`explain` gives what is known of a failure from the logs of the processes that we started."""
        self.store, self.replicas, self.layout, self.board = store, replicas, layout, board
        self.ends, self.teacher, self.device = ends, ends.teacher, ends.teacher.head.device
        self._explain = explain
        self._patience = ARRIVAL_SECONDS + sizes.staging / SLOWEST_BYTES_PER_SECOND
        self._note = store.new_buffer(4096, torch.device("cpu"))
        self._buffers: SimpleQueue[Tensor] = SimpleQueue()
        for _ in range(READ_BUFFERS):
            self._buffers.put(store.new_buffer(sizes.read_buffer, self.device))
        # A leader's thread keeps one pack in the segment: that is the back-pressure. The others need a
        # thread for every request of both feeds, since the leader may take those in another order.
        self._prefetcher = Prefetcher(sizes.window if is_leader else 2 * WINDOW, self.device)

    def request(self, request: Request) -> Callable[[], Features]:
        return self._prefetcher.submit(partial(self._follow if request.reader else self._lead, request))

    def close(self) -> None:
        self.board.close()
        self._prefetcher.close()

    def _lead(self, request: Request) -> Features:
        try:
            return self._retry(request)
        except UserError as error:
            failure = UserError(f"{error}{self._explain()}")
            self.board.post_failure(request.name, failure)
            raise failure from None

    def _retry(self, request: Request) -> Features:
        causes, with_final = [], len(request.final_rows) > 0 or request.shares_final
        for _ in range(len(self.replicas.all) + RETRIES):
            replica = self.replicas.choose()
            try:
                with self._capture(replica, request.pack, with_final) as (key, _):
                    features = self._read(key, request)
                    self._wait_for_readers(key, request)
                    return features
            except Lost as error:
                causes.append(f"Capturing with the engine at {replica.url} failed: {error}.")
                logger.warning("%s", causes[-1])
                self.replicas.shun(replica)
        raise UserError(f"{causes[0]} {len(causes) - 1} more tries failed too. The same command resumes.")

    def _wait_for_readers(self, key: str, request: Request) -> None:
        if request.readers > 1:
            self.board.post(request.name, key)
            for reader in range(1, request.readers):
                self.board.read(f"{request.name}/{reader}")
                self.board.erase(f"{request.name}/{reader}")
            self.board.erase(request.name)

    def _follow(self, request: Request) -> Features:
        key = self.board.read(request.name)
        try:
            return self._read(key, request)
        except Lost as error:
            raise UserError(f"Cannot read hidden states from another rank: {error}.") from None
        finally:
            self.board.post(f"{request.name}/{request.reader}", "read")

    @contextmanager
    def _capture(
        self, replica: Replica, pack: Pack, with_final: bool, is_probe: bool = False
    ) -> Iterator[tuple[str, dict[int, int]]]:
        """While the pack's records are in the store: their key, and each record's next token."""
        key = f"draftsmith/{uuid.uuid4().hex}"
        documents = {record_name(tokens): tokens.tolist() for tokens in pack.split()}
        slots = range(self.layout.final_slot + with_final)
        objects = [object_key(key, name, slot) for name in documents for slot in slots]
        objects += [f"{key}/description"] * is_probe
        ticket = {"key": key, "segment": self.store.segment, "with_final": with_final, "describe": is_probe}
        try:
            self.store.put({key: self._note[:1]}, self.store.segment)  # tells engines that we still wait
            answer = self.replicas.ask(replica, list(documents.values()), ticket)
            self.board.poll(lambda: wait([answer], 0.1).done)
            next_tokens = dict(zip(documents, answer.result(), strict=True))
            if is_probe:  # first, since an engine with other layers would never send all that we expect
                self._await(objects[-1:])
                self._check_description(replica, objects[-1])
            self._await(objects)
            yield key, next_tokens
        finally:
            self.store.remove([key])  # first: an engine that sends after this cleans up by itself
            self.store.remove(objects)

    def _await(self, keys: list[str]) -> None:
        def have_come() -> bool:
            keys[:] = self.store.missing(keys)
            return not keys

        keys = list(keys)
        if not self.board.poll(have_come, self._patience):
            raise Lost(
                "it answered, but its hidden states did not arrive. The store is full, or the engine "
                "cannot reach this node or was not started by Draftsmith. Its log says which"
            )

    def _read(self, key: str, request: Request) -> Features:
        names, row_bytes = [record_name(tokens) for tokens in request.pack.split()], self.layout.row_bytes

        def fill(slot: int, runs: list[Run]) -> None:
            ranges: dict[str, list[tuple[int, int, int]]] = {}
            for run in runs:
                part = (run.place * row_bytes, run.row * row_bytes, run.size * row_bytes)
                ranges.setdefault(object_key(key, names[run.document], slot), []).append(part)
            self.store.read(buffer, ranges)

        buffer = self._buffers.get()
        try:
            features = read_ranges(self.layout, request, fill, buffer, self.device)
        finally:
            self._buffers.put(buffer)
        if features.final is not None and self.replicas.backend == "vllm":  # it captures before the norm
            return Features(features.aux, self.ends.norm(features.final))
        return features

    def verify(self, tokens: np.ndarray, rows: int) -> None:
        """Try every replica on prefixes of the longest sample, which together have at most `rows` rows."""
        self._longest = len(tokens)
        most = max(1, min(len(tokens), PROBE_ROWS, rows // PROBES))
        prefixes = [
            tokens[:length] for length in np.unique(np.linspace(1, most, min(PROBES, rows)).astype(int))
        ]
        pack = Pack.of(range(len(prefixes)), prefixes, prefixes)
        for replica in self.replicas.all:
            try:
                with self._capture(replica, pack, with_final=True, is_probe=True) as (key, next_tokens):
                    for prefix in prefixes:
                        size = self.store.size(object_key(key, record_name(prefix), 0))
                        if size != len(prefix) * self.layout.row_bytes:
                            raise Lost(
                                f"it sent {size / self.layout.row_bytes:g} rows for {len(prefix)} tokens"
                            )
                    last_rows = pack.starts + pack.lengths - 1
                    final = self._read(key, Request(pack, last_rows, last_rows)).final
            except Lost as error:
                raise UserError(
                    f"The engine at {replica.url} cannot capture: {error}.{self._explain()}"
                ) from None
            assert final is not None
            logits = self.teacher.logits(final).float().cpu()
            best, chosen = logits.amax(1), logits[range(len(logits)), list(next_tokens.values())]
            if not (best - chosen <= PROBE_TOLERANCE * (best - logits.mean(1))).all():
                raise UserError(
                    f"The engine at {replica.url} chooses other tokens than its own final states give, so a "
                    "draft would learn from a wrong teacher. Check that engine.backend names this engine, or "
                    "use another engine for this target."
                )

    def _check_description(self, replica: Replica, key: str) -> None:
        size = self.store.size(key)
        self.store.read(self._note, {key: [(0, 0, size)]})
        theirs = json.loads(self._note[:size].numpy().tobytes())
        for fact, ours in describe(self.layout, self.ends.fingerprint).items():
            if theirs.get(fact) != ours:
                raise UserError(
                    f"The engine at {replica.url} runs '{theirs.get('model')}' with {fact} "
                    f"{theirs.get(fact)}, and this run needs {ours}. Start it from the same recipe."
                )
        if theirs["longest"] < self._longest:
            raise UserError(
                f"The engine at {replica.url} takes {theirs['longest']:,} tokens, and the longest sample has "
                f"{self._longest:,}. Start it with data.max_length={self._longest} or more."
            )
