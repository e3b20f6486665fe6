"""Setting the stream up: for a trainer, or on a node that only serves."""

import json
import logging
import math
import os
import shlex
import signal
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial

import torch

from draftsmith.data.corpus import Corpus
from draftsmith.distributed.rank_store import RankStore
from draftsmith.engines.probe import check_engine
from draftsmith.engines.processes import free_port
from draftsmith.engines.registry import ENGINES
from draftsmith.engines.replica import is_ready
from draftsmith.errors import UserError
from draftsmith.features import sizes
from draftsmith.features.mooncake.agree import agree_on_link, try_rdma
from draftsmith.features.mooncake.receiver import RETRIES, Replicas, StreamSource
from draftsmith.features.mooncake.reference import shallow_states
from draftsmith.features.mooncake.services import Services, engine_settings
from draftsmith.features.mooncake.verify import probe_tokens, verify
from draftsmith.host import check_host_memory, format_size
from draftsmith.recipe.schema import Recipe
from draftsmith.redaction import redact
from draftsmith.target.embedding_and_head import load_embedding_and_head
from draftsmith.target.info import CaptureSpec, longest_sample
from draftsmith.transport.links import RDMA_REMEDY, check_protocol, fallback_warning, working_link
from draftsmith.transport.ports import is_loopback
from draftsmith.transport.store import Store, import_mooncake, route_to

logger = logging.getLogger(__name__)

TRIES_AFTER_RDMA = 10  # an engine may spend a minute on a transfer that cannot succeed


@contextmanager
def open_stream(
    recipe: Recipe, spec: CaptureSpec, corpus: Corpus, device: torch.device, rank_store: RankStore
) -> Iterator[StreamSource]:
    section = recipe.engine
    longest = corpus.tokens(int(corpus.lengths.argmax()))
    readers = min(recipe.parallel.ring * recipe.parallel.ulysses, rank_store.size)
    leader = rank_store.rank - rank_store.rank % readers
    is_leader = rank_store.rank == leader
    needed = sizes.stream_sizes(spec, recipe, corpus.forest.widest)
    _check(recipe, rank_store)
    check_host_memory(
        math.ceil(rank_store.node_size / readers) * needed.segment
        + rank_store.node_size * sizes.READ_BUFFERS * needed.read_buffer,
        "Receiving hidden states",
        "Lower engine.segment_gib, train.pack_tokens or data.max_length.",
    )
    embedding_and_head = load_embedding_and_head(recipe.target, device)
    with ExitStack() as stack:
        services = stack.enter_context(closing(Services(recipe)))

        def start() -> str:
            check_engine(section)
            link, _ = working_link(services.start_master(), section)
            settings = engine_settings(recipe, spec, link, embedding_and_head.fingerprint, len(longest))
            return json.dumps([link.master, services.start_engines(spec, settings, rank_store.node_size)])

        if section.urls:
            master, urls = str(section.master), [url.rstrip("/") for url in section.urls]
        else:
            master, urls = json.loads(rank_store.share("addresses", 0, start))
        link, cause = working_link(master, section)
        replicas = Replicas(section.backend, urls, section.timeout, rank_store.rank // readers)
        if silent := [replica.name for replica in replicas.all if not is_ready(replica.url)]:
            raise UserError(f"No engine answers at {silent[0]}. Start it with `draftsmith capture --serve`.")
        segment = needed.segment if is_leader else 0
        tokens = probe_tokens(longest, sizes.pack_rows(recipe, len(longest)))

        def explain() -> str:
            remedy = f" {RDMA_REMEDY}" if section.protocol == "rdma" else ""
            return remedy + services.explain()

        def source_over(store: Store) -> StreamSource:
            return StreamSource(
                store, replicas, spec.layout(), needed, embedding_and_head, rank_store, is_leader, explain
            )

        def try_engines(store: Store) -> None:
            verify(source_over(store), tokens, len(longest), tries=1)

        if section.protocol == "auto":
            trial = partial(try_rdma, link, rank_store, leader, segment, device, try_engines)
            link, cause = agree_on_link(link, cause, rank_store, trial)
        store = stack.enter_context(closing(Store(link, segment)))
        stack.callback(_stop_if_master_is_lost, store, services)
        source = stack.enter_context(closing(source_over(store)))

        def verify_once() -> str:
            # Every leader tries every replica, so one rank's comparison of values does for all.
            embedding = embedding_and_head.teacher.embedding
            reference = [] if rank_store.rank else shallow_states(recipe.target, spec, embedding, tokens)
            verify(source, tokens, len(longest), TRIES_AFTER_RDMA if cause else 1 + RETRIES, reference)
            return "verified"

        rank_store.share(f"verified-{leader}", leader, verify_once)
        # Only now, since RDMA is not to blame if an engine fails over TCP too.
        if cause and rank_store.rank == 0:
            logger.warning("%s", fallback_warning(cause))
        logger.info(
            "Hidden states come from %s over %s, into a segment of %s.",
            redact(", ".join(urls)),
            link.describe(),
            format_size(needed.segment),
        )
        if not is_loopback(link.host):
            logger.info("Mooncake listens on all interfaces, with no authentication.")
        yield source
        # The first rank's master must outlive every client, which would otherwise wait for it to return.
        source.close()
        store.close()
        rank_store.leave()


def _stop_if_master_is_lost(store: Store, services: Services) -> None:
    """Closing a client waits for a frozen master, but not for one that has ended."""
    if store.has_lost_master:
        services.close()


def _check(recipe: Recipe, rank_store: RankStore) -> None:
    section = recipe.engine
    check_protocol(section)
    import_mooncake()
    if section.urls and not section.master:
        raise UserError("engine.urls needs engine.master, the Mooncake master that those engines use.")
    if not section.urls and int(os.environ.get("WORLD_SIZE", 1)) > rank_store.node_size:
        raise UserError(
            "Engines start by themselves only for training on one node, or for one capture process. Start "
            "them with `draftsmith capture --serve`, and give engine.master and engine.urls."
        )


def serve(recipe: Recipe, spec: CaptureSpec) -> None:
    """Run this node's engines, and a master unless one is given, until told to stop."""
    section, longest = recipe.engine, longest_sample(recipe)
    if section.backend not in ENGINES:
        raise UserError(f"--serve needs engine.backend to be one of {', '.join(ENGINES)}.")
    is_rank = "WORLD_SIZE" in os.environ
    if is_rank and not (section.backend == "transformers" and section.master):
        raise UserError("Under torchrun, --serve needs engine.backend=transformers and engine.master.")
    check_protocol(section)
    check_engine(section)
    fingerprint = load_embedding_and_head(recipe.target, "cpu").fingerprint
    with closing(Services(recipe, has_fixed_ports=True)) as services, suppress(KeyboardInterrupt):
        link, cause = working_link(services.start_master(), section)
        if cause:
            logger.warning("%s", fallback_warning(cause))
        settings = engine_settings(recipe, spec, link, fingerprint, longest)
        if is_rank:
            from draftsmith.engines.transformers import server

            is_first = os.environ["RANK"] == "0"
            port = free_port(link.host, section.port + 1) if is_first else 0
            return server.serve(recipe.target, section, spec, settings, link.host, port)
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        urls = services.start_engines(spec, settings, trainers=0)
        keys = {"backend": section.backend, "master": link.master, "urls": json.dumps(urls)}
        if link.protocol == "tcp":  # spares the trainers a trial of RDMA
            keys["protocol"] = "tcp"
        overrides = shlex.join(f"engine.{key}={value}" for key, value in keys.items())
        print(f"Ready, over {link.describe()}. Train with: {overrides}", flush=True)
        while not services.have_failed:
            if section.master:  # engines cannot rejoin a master that has gone
                route_to(section.master)
            time.sleep(2)
        raise UserError(services.explain().strip())
