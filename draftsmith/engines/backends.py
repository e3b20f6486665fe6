"""From `engine.backend` to a source of hidden states."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

import torch

from draftsmith.data.corpus import Corpus
from draftsmith.data.peers import find_peer_cache
from draftsmith.ends import load_ends
from draftsmith.engines.board import Board
from draftsmith.engines.cache.source import CacheSource, GpuDirectSource, PeerSource
from draftsmith.engines.cache.tiers import TieredSource, Tiers
from draftsmith.engines.cpu import keep_freed_memory
from draftsmith.engines.local import LocalSource
from draftsmith.engines.sizes import layout_of
from draftsmith.engines.source import FeatureSource
from draftsmith.engines.stream.start import BACKENDS, open_stream
from draftsmith.engines.target import load_target
from draftsmith.errors import UserError
from draftsmith.recipe import Recipe
from draftsmith.spec import CaptureSpec


@contextmanager
def open_source(
    recipe: Recipe, spec: CaptureSpec, corpus: Corpus, device: torch.device, needs_final: bool
) -> Iterator[FeatureSource]:
    """Every rank calls this, after the process group, if there is one, has formed."""
    if device.type == "cpu":
        keep_freed_memory()
    board, parallel = Board(), recipe.parallel
    if recipe.engine.backend == "cache":
        ends, kind = (
            load_ends(recipe.target, device),
            GpuDirectSource if recipe.cache.gpudirect else CacheSource,
        )
        peer = find_peer_cache(recipe)
        cache = (
            PeerSource(peer, spec, corpus, ends, needs_final) if peer else kind(recipe, spec, corpus, ends)
        )
        with closing(cache):
            yield cache
    elif recipe.cache.memory_gib or recipe.cache.disk_gib:
        if board.node_size % (parallel.ring * parallel.ulysses):
            raise UserError(
                "cache.memory_gib and cache.disk_gib need the ranks that share a pack to be on one node. "
                "Remove them, or use `draftsmith capture`."
            )
        tiers = Tiers(recipe, layout_of(spec, recipe.cache.fp8), corpus, board)
        with (
            closing(tiers),
            open_engine(recipe, spec, corpus, device, board) as inner,
            closing(TieredSource(inner, tiers, board)) as tiered,
        ):
            yield tiered
    else:
        with open_engine(recipe, spec, corpus, device, board) as source:
            yield source


@contextmanager
def open_engine(
    recipe: Recipe, spec: CaptureSpec, corpus: Corpus, device: torch.device, board: Board
) -> Iterator[FeatureSource]:
    """A source that runs the target, here or elsewhere."""
    if recipe.engine.backend in BACKENDS:
        with open_stream(recipe, spec, corpus, device, board) as source:
            yield source
    elif recipe.engine.urls:
        raise UserError(f"engine.urls needs engine.backend to name those engines: {', '.join(BACKENDS)}.")
    else:
        yield LocalSource(load_target(recipe.target, device), spec, recipe.train.compile)
