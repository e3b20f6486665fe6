"""The `transformers` engine: a capture server on any number of ranks, with the same HTTP API as vLLM.

The first rank takes requests and queues them for every rank in the launcher's store, where waiting has no
collective's timeout. A stage goes on to the next request while later stages finish this one.
"""

import json
import logging
import os
import sys
import threading
import time
from concurrent.futures import Future
from contextlib import suppress
from datetime import timedelta
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from queue import SimpleQueue
from typing import Any

import torch
import torch.distributed as dist

from draftsmith.engines.transformers.stage import Stage
from draftsmith.errors import UserError
from draftsmith.recipe.schema import EngineSection, TargetSection
from draftsmith.target.info import CaptureSpec, read_target
from draftsmith.transport.store import route_to
from draftsmith.transport.writer import RecordWriter, Settings, first_wanted_row

logger = logging.getLogger(__name__)

IDLE = timedelta(days=20)
MAX_REQUEST_BYTES = 8_000_000  # the launcher's store takes no more
TICKET_TYPES = {
    "key": str,
    "segment": str,
    "endpoints": str,
    "trainer": str,
    "with_final": bool,
    "describe": bool,
    "shared": str,
}


def serve(
    target: TargetSection, section: EngineSection, spec: CaptureSpec, settings: Settings, host: str, port: int
) -> None:
    """Runs until the process is ended, or the master has gone."""
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    is_alone = int(os.environ.get("WORLD_SIZE", 1)) == 1
    store, rank, size = (dist.HashStore(), 0, 1) if is_alone else next(dist.rendezvous("env://"))
    backend = "nccl" if torch.cuda.is_available() else "gloo"
    timeout = timedelta(seconds=section.timeout)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
    stage = Stage(target, section, spec, settings.compile)
    writer = RecordWriter(settings, stage.layout) if stage.is_writer else None
    queues = _connect(store)
    if rank == 0:
        rows = settings.staging_bytes // stage.layout.token_bytes
        server = _Server((host, port), store, settings.longest, rows, spec.target.vocab_size)
        # Daemon threads, so that the process ends if the model fails.
        watch_master = partial(server.end_with, settings.link.master)
        for work in (server.serve_forever, server.pass_answers, watch_master):
            threading.Thread(target=work, daemon=True).start()
        logger.info("Serving hidden states at http://%s:%d", host, port)
    while True:
        request = json.loads(queues.queue_pop(f"requests-{rank}"))
        if "failure" in request:
            raise UserError(request["failure"])
        ticket = request["ticket"]
        next_tokens = []
        for documents in request["batches"]:
            next_tokens += stage.capture(documents, ticket, writer)
        if rank == size - 1:
            queues.queue_push("answers", json.dumps(next_tokens))


def _connect(store: Any) -> Any:
    """A connection serves one thread at a time, so each that waits needs its own."""
    connection = store.clone()
    connection.set_timeout(IDLE)
    return connection


class _Server(ThreadingHTTPServer):
    request_queue_size = 1024

    def __init__(
        self, address: tuple[str, int], store: Any, longest: int, rows: int, vocab_size: int
    ) -> None:
        super().__init__(address, _Handler)
        self.longest, self.rows, self.vocab_size = longest, rows, vocab_size
        self._requests, self._answers = _connect(store), _connect(store)
        self._order = threading.Lock()
        self._unanswered = SimpleQueue[Future[bytes]]()

    def run(self, documents: list[list[int]], ticket: dict) -> list[int]:
        """Raises ValueError, KeyError or TypeError for a request that would end the ranks."""
        if any(type(ticket[name]) is not kind for name, kind in TICKET_TYPES.items()) or not documents:
            raise ValueError("this is not a request for hidden states")
        batches: list[list[list[int]]] = []
        room = 0
        for tokens in documents:
            if not 0 < len(tokens) <= self.longest:
                raise ValueError(f"a sample has {len(tokens)} tokens, and this engine takes {self.longest}")
            if not all(type(token) is int and 0 <= token < self.vocab_size for token in tokens):
                raise ValueError("a token is outside the vocabulary")
            if not 0 < (wanted := len(tokens) - first_wanted_row(ticket, tokens)) <= len(tokens):
                raise ValueError("the ticket asks for rows that a sample does not have")
            if wanted > room:  # the trainer's packs may be larger than those we were sized for
                batches.append([])
                room = self.rows
            batches[-1].append(tokens)
            room -= wanted
        with self._order:
            self._tell_ranks({"batches": batches, "ticket": ticket})
            self._unanswered.put(answer := Future[bytes]())
        return json.loads(answer.result())

    def pass_answers(self) -> None:
        while True:
            answer = self._unanswered.get()
            answer.set_result(self._answers.queue_pop("answers"))

    def end_with(self, master: str) -> None:
        try:
            while route_to(master):
                time.sleep(2)
        except UserError as error:
            with self._order:
                self._tell_ranks({"failure": str(error)})

    def _tell_ranks(self, request: dict) -> None:
        text = json.dumps(request, separators=(",", ":"))
        for rank in range(dist.get_world_size()):
            self._requests.queue_push(f"requests-{rank}", text)


class _Handler(BaseHTTPRequestHandler):
    server: _Server

    def do_GET(self) -> None:
        self._reply(200, {})

    def do_POST(self) -> None:
        try:
            if not 0 < (size := int(self.headers["Content-Length"])) <= MAX_REQUEST_BYTES:
                raise ValueError(f"a request may have {MAX_REQUEST_BYTES:,} bytes")
            body = json.loads(self.rfile.read(size))
            next_tokens = self.server.run(body["prompt"], body["kv_transfer_params"]["draftsmith"])
        except (ValueError, KeyError, TypeError) as error:
            return self._reply(400, {"error": repr(error)})
        self._reply(200, {"choices": [{"token_ids": [token]} for token in next_tokens]})

    def _reply(self, status: int, body: dict) -> None:
        with suppress(ConnectionError):  # the trainer has gone
            self.send_response_only(status)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())


def main(options_json: str, host: str, port: str) -> None:
    options = json.loads(options_json)
    target, section = TargetSection(**options["target"]), EngineSection(**options["engine"])
    try:
        spec = CaptureSpec(read_target(target), tuple(options["aux_layers"]))
        serve(target, section, spec, Settings.from_environment(), host, int(port))
    except UserError as error:
        sys.exit(f"Error: {error}")


if __name__ == "__main__":
    main(*sys.argv[1:])
