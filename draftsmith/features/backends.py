"""From `engine.backend` to a source of hidden states."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

import torch

from draftsmith.data.corpus import Corpus
from draftsmith.data.peers import find_peer_cache
from draftsmith.distributed.rank_store import RankStore
from draftsmith.engines.registry import ENGINES
from draftsmith.errors import UserError
from draftsmith.features.cache.reader import CacheSource, GpuDirectSource, PeerSource
from draftsmith.features.cache.reuse import Reuse
from draftsmith.features.cache.tiers import TieredSource, Tiers, TiersUnavailable
from draftsmith.features.local import LocalSource
from draftsmith.features.mooncake.start import open_stream
from draftsmith.features.source import FeatureSource
from draftsmith.recipe.schema import Recipe
from draftsmith.target.cpu import keep_freed_memory
from draftsmith.target.embedding_and_head import load_embedding_and_head
from draftsmith.target.info import CaptureSpec
from draftsmith.target.model import load_target

logger = logging.getLogger(__name__)


@contextmanager
def open_source(
    recipe: Recipe,
    spec: CaptureSpec,
    corpus: Corpus,
    device: torch.device,
    needs_final: bool,
    reuse: Reuse | None = None,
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
        return

    def open_tiers() -> Tiers | None:
        layout = spec.layout(recipe.cache.fp8 and recipe.cache.has_tiers)
        try:
            return stack.enter_context(closing(Tiers(recipe, layout, corpus, rank_store, reuse)))
        except TiersUnavailable as error:
            if recipe.cache.has_tiers:
                raise UserError(f"{error} Lower or remove cache.memory_gib and cache.disk_gib.") from None
            logger.info("Hidden states are computed again in each epoch. %s", error)
            return None

    with ExitStack() as stack:
        # A given size is checked before the target loads. The default is sized by what is free afterwards.
        tiers = open_tiers() if recipe.cache.has_tiers and not reuse else None
        source = stack.enter_context(open_engine(recipe, spec, corpus, device, rank_store))
        if reuse:
            tiers = open_tiers()
        yield stack.enter_context(closing(TieredSource(source, tiers, rank_store))) if tiers else source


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
