"""From `engine.backend` to a source of hidden states."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

import torch

from draftsmith.data.corpus import Corpus
from draftsmith.data.peers import find_peer_cache
from draftsmith.distributed.rank_store import RankStore
from draftsmith.engines.registry import ENGINES
from draftsmith.errors import UserError
from draftsmith.features.cache.reader import CacheSource, GpuDirectSource, PeerSource
from draftsmith.features.cache.tiers import TieredSource, Tiers
from draftsmith.features.local import LocalSource
from draftsmith.features.mooncake.start import open_stream
from draftsmith.features.source import FeatureSource
from draftsmith.recipe.schema import Recipe
from draftsmith.target.cpu import keep_freed_memory
from draftsmith.target.embedding_and_head import load_embedding_and_head
from draftsmith.target.info import CaptureSpec
from draftsmith.target.model import load_target


@contextmanager
def open_source(
    recipe: Recipe, spec: CaptureSpec, corpus: Corpus, device: torch.device, needs_final: bool
) -> Iterator[FeatureSource]:
    """Every rank calls this, after the process group, if there is one, has formed."""
    if device.type == "cpu":
        keep_freed_memory()
    rank_store = RankStore()
    if recipe.engine.backend == "cache":
        shared = load_embedding_and_head(recipe.target, device)
        cache: CacheSource | PeerSource
        if peer := find_peer_cache(recipe):
            cache = PeerSource(peer, spec, corpus, shared, needs_final)
        else:
            cache = (GpuDirectSource if recipe.cache.gpudirect else CacheSource)(recipe, spec, corpus, shared)
        with closing(cache):
            yield cache
    elif recipe.cache.memory_gib or recipe.cache.disk_gib:
        if rank_store.node_size % (recipe.parallel.ring * recipe.parallel.ulysses):
            raise UserError(
                "cache.memory_gib and cache.disk_gib need the ranks that share a pack to be on one node. "
                "Remove them, or use `draftsmith capture`."
            )
        tiers = Tiers(recipe, spec.layout(recipe.cache.fp8), corpus, rank_store)
        with (
            closing(tiers),
            open_engine(recipe, spec, corpus, device, rank_store) as inner,
            closing(TieredSource(inner, tiers, rank_store)) as tiered,
        ):
            yield tiered
    else:
        with open_engine(recipe, spec, corpus, device, rank_store) as source:
            yield source


@contextmanager
def open_engine(
    recipe: Recipe, spec: CaptureSpec, corpus: Corpus, device: torch.device, rank_store: RankStore
) -> Iterator[FeatureSource]:
    """A source that runs the target, here or elsewhere."""
    if recipe.engine.backend in ENGINES:
        with open_stream(recipe, spec, corpus, device, rank_store) as source:
            yield source
    elif recipe.engine.urls:
        raise UserError(f"engine.urls needs engine.backend to name those engines: {', '.join(ENGINES)}.")
    else:
        yield LocalSource(load_target(recipe.target, device), spec, recipe.train.compile)
