"""How fast hidden states arrive, beside the bare transport and a plain read.

    python -m benchmarks.features [transport] [cache] [waiting]

Packs are 8,192 tokens in 8 documents, with three aux layers and the final state, 1,024 wide in bfloat16.
The two sides of a comparison take turns, and each figure is the median of its rounds. On a busy machine,
only the ratios mean anything.
"""

import json
import multiprocessing
import os
import sys
import tempfile
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, redirect_stdout
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import torch

from draftsmith.data.corpus import prepare
from draftsmith.distributed.rank_store import RankStore
from draftsmith.engines.processes import free_port
from draftsmith.engines.replica import is_ready
from draftsmith.features.cache import shards
from draftsmith.features.cache.reader import CacheSource
from draftsmith.features.mooncake.receiver import Replicas, StreamSource
from draftsmith.features.mooncake.services import Services, engine_settings
from draftsmith.features.sizes import WINDOW, stream_sizes
from draftsmith.features.source import PACKS_AHEAD, HiddenStates, StatesRequest
from draftsmith.recipe.schema import Recipe
from draftsmith.run.capture import capture
from draftsmith.run.pipeline import train
from draftsmith.run_directory import RunDirectory
from draftsmith.target.embedding_and_head import load_embedding_and_head
from draftsmith.target.info import CaptureSpec, read_target
from draftsmith.transport.links import link_to
from draftsmith.transport.store import Store
from draftsmith.transport.writer import RecordWriter
from tests import tiny

ROWS, DOCUMENTS, PACKS, ROUNDS = 1024, 8, 10, 9
CPU = torch.device("cpu")


def make_recipe(folder: Path, samples: int, rows: int, **shape: int) -> Recipe:
    folder.mkdir()
    tokens = np.random.default_rng(0).integers(256, size=(samples, rows))
    (folder / "rows.jsonl").write_text("\n".join(json.dumps({"input_ids": row.tolist()}) for row in tokens))
    return Recipe(
        target={"model": str(tiny.save_target(folder / "target", **shape)), "dtype": "bfloat16"},
        data={"train": str(folder / "rows.jsonl"), "validation_fraction": 0},
        output_dir=folder,
    )


def compare(name: str, size: int, base: Callable, ours: Callable, reset: Callable = lambda: None) -> None:
    def rate(run: Callable) -> float:
        reset()
        start = time.perf_counter()
        run()
        return size / (time.perf_counter() - start) / 1e9

    rounds = np.array([[rate(base), rate(ours)] for _ in range(ROUNDS + 1)])[1:]  # the first warms up
    (theirs, own), ratios = np.median(rounds, 0), rounds[:, 1] / rounds[:, 0]
    print(
        f"{name}: {own:.2f} against {theirs:.2f} GB/s, {np.median(ratios):.0%} "
        f"(rounds from {ratios.min():.0%} to {ratios.max():.0%})",
        flush=True,
    )


def read_all(source, packs) -> None:
    """As a trainer does, a window ahead."""
    window: deque = deque()
    for pack in packs:
        window.append(source.request(StatesRequest.whole(pack)))
        if len(window) == WINDOW:
            window.popleft()()
    for wait in window:
        wait()


def replay(settings, layout, port: int) -> None:
    """An engine that takes no time: it sends the same states for any tokens, through our writer or bare."""
    writer, lock = RecordWriter(settings, layout), threading.Lock()
    states = torch.randn(layout.slots, DOCUMENTS * ROWS, layout.hidden_size).to(layout.dtype).transpose(0, 1)
    staged = writer.store.new_buffer(states.nbytes, CPU).fill_(1)
    planes = staged.chunk(DOCUMENTS * layout.slots)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self, reply: object = None) -> None:
            self.send_response_only(200)
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

        def do_POST(self) -> None:
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            ticket = body["kv_transfer_params"]["draftsmith"]
            with lock:  # Mooncake is fastest with one transfer at a time
                if "bare" in ticket:
                    writer.store.put(dict(zip(ticket["bare"], planes, strict=True)), ticket["segment"])
                else:
                    writer.write(ticket, body["prompt"], 0, states)
            self.do_GET({"choices": [{"token_ids": [0]} for _ in body["prompt"]]})

    ThreadingHTTPServer(("127.0.0.1", port), Handler).serve_forever()


def transport(recipe: Recipe, spec: CaptureSpec, packs: list) -> None:
    layout, sizes, port = spec.layout(), stream_sizes(spec, recipe, ROWS), free_port()
    url, pack_bytes = f"http://127.0.0.1:{port}", DOCUMENTS * ROWS * layout.token_bytes
    with closing(Services(recipe)) as services:
        link = link_to(services.start_master(), recipe.engine)
        arguments = (engine_settings(recipe, spec, link, "", ROWS), layout, port)
        engine = multiprocessing.get_context("fork").Process(target=replay, args=arguments, daemon=True)
        engine.start()
        while engine.is_alive() and not is_ready(url):
            time.sleep(0.1)
        store, replicas = Store(link, sizes.segment), Replicas("transformers", [url], 60)
        source = StreamSource(
            store, replicas, layout, sizes, load_embedding_and_head(recipe.target, CPU), RankStore(), True
        )
        received = store.new_buffer(pack_bytes, CPU)
        planes = received.chunk(DOCUMENTS * layout.slots)

        def bare(_: object) -> None:
            """From one registered buffer to another, with no copy into the first or out of the second."""
            keys = [uuid.uuid4().hex for _ in planes]
            replicas.ask(replicas.all[0], [], {"bare": keys, "segment": store.segment}).result()
            pointers, lengths = [plane.data_ptr() for plane in planes], [plane.nbytes for plane in planes]
            assert store.client.batch_get_into(keys, pointers, lengths) == lengths
            store.client.batch_remove(keys, True)

        packs = 2 * packs  # so that filling and draining the window is a small part of a round
        with ThreadPoolExecutor(WINDOW) as pool, closing(store), closing(source):
            compare(
                f"Engine to trainer over {link.protocol}, against bare Mooncake",
                len(packs) * pack_bytes,
                lambda: list(pool.map(bare, packs)),
                lambda: read_all(source, packs),
            )
        engine.kill()


def cache(recipe: Recipe, spec: CaptureSpec, packs: list) -> None:
    layout, ends, folder = (
        spec.layout(),
        load_embedding_and_head(recipe.target, CPU),
        RunDirectory.of(recipe).features,
    )
    shards.create(folder, shards.describe(layout, "", ends.fingerprint))
    states = torch.randn(DOCUMENTS * ROWS, layout.slots * layout.hidden_size).to(layout.dtype)
    features = HiddenStates(states[:, : -layout.hidden_size], states[:, -layout.hidden_size :])
    shards.write_shard(folder, "shard", layout, ((pack, features) for pack in packs))
    source = CacheSource(recipe, spec, prepare(recipe), ends)
    buffers = [np.ones(states.nbytes, np.uint8) for _ in range(PACKS_AHEAD)]
    with (
        (folder / "shard.states").open("rb") as file,
        ThreadPoolExecutor(PACKS_AHEAD) as pool,
        closing(source),
    ):

        def plain(number: int) -> int:
            return os.preadv(file.fileno(), [buffers[number % len(buffers)]], number * states.nbytes)

        def unmap() -> None:  # as in a first epoch, when every page is yet to be mapped
            source.files._map.cache_clear()

        def evict() -> None:
            unmap()
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

        sides = (lambda: list(pool.map(plain, range(PACKS))), lambda: read_all(source, packs))
        compare("Cache in the page cache, against a plain read", PACKS * states.nbytes, *sides, unmap)
        compare("Cache on disk, against a plain read", PACKS * states.nbytes, *sides, evict)


def waiting(folder: Path) -> None:
    """Whole runs, with a target that is cheap beside its draft."""
    recipe = make_recipe(folder, 64, 256, hidden_size=256, num_hidden_layers=4)
    recipe.train.max_steps, recipe.train.log_every, recipe.train.tokens_per_step = 15, 5, 1024
    recipe.draft.intermediate_size, recipe.cache.dir = 1024, folder / "features"
    capture(recipe)
    for backend in ("cache", "transformers"):
        recipe.engine.backend, recipe.output_dir = backend, folder / backend
        with redirect_stdout(sys.stderr):
            train(recipe)
        lines = map(json.loads, (recipe.output_dir / "metrics.jsonl").read_text().splitlines())
        seconds = [line["seconds_per_step"] for line in lines if line["step"] > 5]  # once the window is full
        share = sum(each["data"] + each["capture"] for each in seconds) / sum(
            sum(each.values()) for each in seconds
        )
        print(f"A trainer fed by {backend} waits {share:.1%} of its time", flush=True)


def main(parts: list[str]) -> None:
    with tempfile.TemporaryDirectory() as name:
        recipe = make_recipe(Path(name) / "wide", PACKS * DOCUMENTS, ROWS, hidden_size=1024)
        spec, corpus = CaptureSpec(read_target(recipe.target), (1, 3, 5)), prepare(recipe)
        packs = [
            corpus.pack(range(first, first + DOCUMENTS)) for first in range(0, PACKS * DOCUMENTS, DOCUMENTS)
        ]
        for part in (transport, cache):
            if part.__name__ in parts:
                part(recipe, spec, packs)
        if "waiting" in parts:
            waiting(Path(name) / "narrow")


if __name__ == "__main__":
    main(sys.argv[1:] or ["transport", "cache", "waiting"])
