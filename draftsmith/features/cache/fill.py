"""Filling the offline cache. Any number of processes may do so at once, on nodes that share the folder."""

import hashlib
import logging
import shutil
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

import numpy as np
import torch
from filelock import FileLock, Timeout
from rich.console import Console
from rich.progress import track

from draftsmith.data.corpus import Corpus
from draftsmith.data.pack import Pack
from draftsmith.data.schedule import into_packs
from draftsmith.distributed.rank_store import RankStore
from draftsmith.errors import UserError
from draftsmith.features.backends import open_engine
from draftsmith.features.cache import shards
from draftsmith.features.source import PACKS_AHEAD, FeatureSource, HiddenStates, StatesRequest
from draftsmith.host import format_size
from draftsmith.recipe.schema import Recipe
from draftsmith.run_directory import RunDirectory
from draftsmith.target.embedding_and_head import load_embedding_and_head
from draftsmith.target.info import CaptureSpec
from draftsmith.transport.record import Layout
from draftsmith.wording import count

logger = logging.getLogger(__name__)

SHARD_TOKENS = 1 << 17  # what a killed writer loses at most


def fill_cache(recipe: Recipe, spec: CaptureSpec, corpus: Corpus, device: torch.device) -> None:
    folder, layout = RunDirectory.of(recipe).features, spec.layout(recipe.cache.fp8)
    try:
        missing = _missing_shards(_open_for_writing(recipe, layout), corpus)
        if missing:
            _check_space(recipe, sum(_shard_bytes(corpus, samples, layout) for samples in missing.values()))
            with open_engine(recipe, spec, corpus, device, RankStore()) as source:
                for name in _claim(recipe, list(missing)):
                    packs = into_packs(missing[name].tolist(), corpus.forest, recipe.train.pack_tokens)
                    shards.write_shard(folder, name, layout, _capture(source, map(corpus.pack, packs)))
    except OSError as error:
        raise UserError(f"Cannot write to {folder}: {error}. The same command resumes.") from None
    samples = count(len(corpus.lengths), "sample")
    logger.info("%s holds the hidden states of %s. Train with engine.backend=cache.", folder, samples)


def _open_for_writing(recipe: Recipe, layout: Layout) -> shards.CacheFiles:
    shared = load_embedding_and_head(recipe.target, "cpu")
    header = shards.describe(layout, recipe.target.model, shared.fingerprint)
    shards.create(RunDirectory.of(recipe).features, header)
    return shards.CacheFiles(
        RunDirectory.of(recipe).features, header, ("dtype", "fp8"), shared.old_fingerprint
    )


def _missing_shards(cache: shards.CacheFiles, corpus: Corpus) -> dict[str, np.ndarray]:
    """Each missing shard's samples, by a name that is the same for every writer, whenever it starts."""
    names = shards.sample_names(corpus)
    samples = np.sort(np.unique(names, return_index=True)[1])
    samples = samples[
        np.argsort(corpus.forest.roots[samples], kind="stable")
    ]  # a shard borrows from no other
    is_missing = cache.locate(names) < 0
    edges = np.flatnonzero(np.diff(np.cumsum(corpus.forest.own[samples]) // SHARD_TOKENS)) + 1
    groups = (group[is_missing[group]] for group in np.split(samples, edges))
    return {hashlib.sha256(names[shard].tobytes()).hexdigest()[:16]: shard for shard in groups if len(shard)}


def _shard_bytes(corpus: Corpus, samples: np.ndarray, layout: Layout) -> int:
    reach: dict[int, int] = {}
    rows = np.array([corpus.forest.count_rows([sample], reach) for sample in samples.tolist()])
    return int((shards.padded(rows * layout.token_bytes) + 4 * rows).sum())  # the index holds tokens as int32


def _check_space(recipe: Recipe, needed: int) -> None:
    folder = RunDirectory.of(recipe).features
    free = shutil.disk_usage(folder).free
    sizes = f"The cache needs {format_size(needed)}, and {folder} has {format_size(free)} free."
    if needed > free:
        raise UserError(f"{sizes} Set cache.dir, cache.fp8=true or data.max_rows, or train without a cache.")
    logger.info("%s", sizes)


def _claim(recipe: Recipe, names: list[str]) -> Iterator[str]:
    """Yields each shard that is free. Then it waits for the others, and yields any whose writer died."""
    console = Console(stderr=True)
    shown = track(names, "Capturing", console=console, disable=not console.is_terminal)
    for turn, timeout in ((shown, 0), (names, -1)):
        for number, name in enumerate(turn, 1):
            with suppress(Timeout), FileLock(RunDirectory.of(recipe).features / f"{name}.lock", timeout):
                if not (RunDirectory.of(recipe).features / f"{name}.index").exists():
                    yield name
                    if not console.is_terminal:
                        logger.info("Wrote shard %d of %d.", number, len(names))


def _capture(source: FeatureSource, packs: Iterator[Pack]) -> Iterator[tuple[Pack, HiddenStates]]:
    """Each pack with its hidden states, which are requested some packs ahead."""
    requested = ((pack, source.request(StatesRequest.whole(pack))) for pack in packs)
    window = deque(islice(requested, PACKS_AHEAD))
    while window:
        window.extend(islice(requested, 1))
        pack, wait = window.popleft()
        yield pack, wait()
