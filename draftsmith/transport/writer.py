"""The engine's end of the stream. It runs in the engine's environment, with only torch and Mooncake.

A trainer's request carries a ticket: `key` names the attempt, `segment` is the trainer's own memory,
`endpoints` is where that trainer listens and `trainer` who it is, `with_final` says whether the final state
is wanted, `describe` asks the engine what it is, and `protocol` is the trainer's. `shared` says how many of a
document's first rows are not to be sent, since another document of the request has them.
"""

import json
import logging
import os
from collections import deque
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass
from itertools import accumulate
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from draftsmith.errors import UserError
from draftsmith.transport import SETTINGS_VARIABLE
from draftsmith.transport.record import Layout, record_name
from draftsmith.transport.store import Link, Lost, Store, object_key

logger = logging.getLogger(__name__)

MAX_PIECE_BYTES = 16 << 20  # a copy to the host may first make one of this size on the device
VERSION = 2  # of tickets, keys and records
Tokens = Sequence[int] | np.ndarray
Ticket = dict[str, Any]  # SGLang carries no lists in it


@dataclass(frozen=True)
class Settings:
    """What an engine is told when it starts."""

    link: Link
    backend: str
    model: str
    fingerprint: str
    longest: int  # the longest sample's length
    staging_bytes: int
    compile: Literal["auto"] | bool = "auto"  # train.compile, which the transformers engine follows

    def as_environment(self) -> dict[str, str]:
        return {SETTINGS_VARIABLE: json.dumps(asdict(self))}

    @classmethod
    def from_environment(cls) -> "Settings":
        values = json.loads(os.environ[SETTINGS_VARIABLE])
        return cls(**values | {"link": Link(**values["link"])})


def describe(backend: str, layout: Layout, fingerprint: str) -> dict[str, Any]:
    """What the two ends must agree on."""
    return {
        "stream version": VERSION,
        "backend": backend,  # which says whether the final state is yet to be normed
        "aux layers": list(layout.aux_layers),
        "width": layout.hidden_size,
        "dtype": str(layout.dtype),
        "weights": fingerprint,
    }


def make_ticket(
    store: Store, key: str, with_final: bool, is_probe: bool = False, shared: dict[int, int] | None = None
) -> Ticket:
    """`shared` is by record name."""
    sender = {"segment": store.segment, "endpoints": " ".join(store.endpoints), "trainer": store.identity}
    wanted = {"key": key, "with_final": with_final, "describe": is_probe}
    skipped = "".join(f"{name:016x}={rows} " for name, rows in (shared or {}).items() if rows)
    return sender | wanted | {"protocol": store.link.protocol, "shared": skipped}


def first_wanted_row(ticket: Ticket, tokens: Tokens) -> int:
    if not ticket.get("shared"):  # an older trainer must get as far as the check of versions
        return 0
    return int(ticket["shared"].partition(f"{record_name(tokens):016x}=")[2].partition(" ")[0] or 0)


class RecordWriter:
    """Copies hidden states into a ring of registered memory, and sends them in the background."""

    def __init__(self, settings: Settings, layout: Layout) -> None:
        """`layout` is what the engine really captures, as its own configuration has it."""
        self.layout, self.store, self._own_link = layout, Store(settings.link), settings.link
        facts = describe(settings.backend, layout, settings.fingerprint)
        facts |= {"model": settings.model, "longest": settings.longest}
        text = bytearray(json.dumps(facts).encode())
        self._description = self.store.new_buffer(len(text), torch.device("cpu"))
        self._description.copy_(torch.frombuffer(text, dtype=torch.uint8))
        self._ring = self.store.new_buffer(settings.staging_bytes, torch.device("cpu"))
        self._head = 0
        self._sending: list[tuple[int, int, Future]] = []
        self._failed: deque[str] = deque(maxlen=1024)
        self._trainers: dict[str, str] = {}  # by endpoint
        # One thread: a Mooncake call spins while it waits, so several at once only slow each other.
        self._sender = ThreadPoolExecutor(1, "send")

    def write(self, ticket: Ticket, documents: Sequence[Tokens], first_slot: int, states: Tensor) -> None:
        """`states` is [wanted rows of all the documents, consecutive slots, hidden size]. It is copied."""
        pieces = states.split(max(MAX_PIECE_BYTES // states[0].nbytes, 1))
        self.write_pieces(ticket, documents, range(first_slot, first_slot + states.shape[1]), pieces)

    def write_pieces(
        self, ticket: Ticket, documents: Sequence[Tokens], slots: range, pieces: Iterable[Tensor]
    ) -> None:
        """As `write`, with the rows in consecutive pieces, of which only one need exist at a time."""
        sizes = [len(tokens) - first_wanted_row(ticket, tokens) for tokens in documents]
        layout, rows, first_slot = self.layout, sum(sizes), slots.start
        count = len(slots) if ticket["with_final"] else min(slots.stop, layout.final_slot) - first_slot
        if not count:
            return
        start, stop = self._reserve(layout.offset(rows, count))
        staged, row, copied = self._ring[start:stop], 0, None
        for piece in pieces:
            row += len(piece)
            if row > rows:
                continue
            for local, stretch in enumerate(staged.view(count, rows, -1)[:, row - len(piece) : row]):
                stretch.copy_(layout.encode(piece[:, local]), non_blocking=piece.is_cuda)
            copied = torch.cuda.current_stream(piece.device).record_event() if piece.is_cuda else None
        if row != rows:
            logger.error("The engine gave %d rows for %d tokens.", row, rows)
            return
        objects = {f"{ticket['key']}/description": self._description} if ticket["describe"] else {}
        for tokens, size, end in zip(documents, sizes, accumulate(sizes), strict=True):
            name = record_name(tokens)
            for local in range(count):
                part = staged[layout.offset(rows, local, end - size) : layout.offset(rows, local, end)]
                objects[object_key(ticket["key"], name, first_slot + local)] = part
        self._sending.append((start, stop, self._sender.submit(self._send, ticket, objects, copied)))

    def _reserve(self, size: int) -> tuple[int, int]:
        """Waits while that part of the ring is still being sent."""
        start = self._head if self._head + size <= len(self._ring) else 0
        self._head = start + size
        for first, last, sent in self._sending:
            if first < self._head and start < last:
                sent.result()
        self._sending = [entry for entry in self._sending if not entry[2].done()]
        return start, self._head

    def _send(self, ticket: Ticket, objects: dict[str, Tensor], copied: Any) -> None:
        """A failure must not end an engine that others use. The trainer will ask again."""
        if copied:
            copied.synchronize()
        if ticket["key"] in self._failed:  # each try at a dead trainer would hold up the others
            return
        try:
            self._reconnect_if_needed(ticket)
            try:
                self.store.put(objects, ticket["segment"])
            finally:
                # A trainer that has given up or died has no ticket key in the store, and removes nothing.
                if self.store.missing([ticket["key"]]):
                    self.store.remove(list(objects))
        except (Lost, UserError) as error:
            self._failed.append(ticket["key"])
            logger.error("Cannot send hidden states to %s: %s", ticket["segment"], error)

    def _reconnect_if_needed(self, ticket: Ticket) -> None:
        """Trainers pick among 2,000 ports, so a new one may get the ports of one that has ended.
        A Mooncake client caches its peer at each port for good, and would send to the old trainer."""
        ours = dict.fromkeys(ticket["endpoints"].split(), ticket["trainer"])
        is_successor = any(self._trainers[each] != ours[each] for each in ours if each in self._trainers)
        link = self._own_link.over_tcp() if ticket.get("protocol") == "tcp" else self._own_link
        if is_successor or not self.store.is_connected or link != self.store.link:
            self.store.link = link
            self.store.reconnect()
            self._trainers.clear()
        self._trainers |= ours

    def close(self) -> None:
        self._sender.shutdown()
        self.store.close()
