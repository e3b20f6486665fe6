"""This rank's packs, planned and requested a bounded window ahead of the step that needs them."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain

import numpy as np

from draftsmith.data.corpus import Corpus
from draftsmith.data.pack import Features, Pack
from draftsmith.data.schedule import into_packs, share_out
from draftsmith.engines.source import PACKS_AHEAD, FeatureSource
from draftsmith.models.rounds import Tile, Tiling, choose_anchors, make_tiles
from draftsmith.recipe import TrainSection
from draftsmith.train.world import World


@dataclass(frozen=True)
class Batch:
    pack: Pack
    tiles: list[Tile]
    features: Callable[[], Features]


@dataclass(frozen=True)
class Feed:
    corpus: Corpus
    source: FeatureSource
    tiling: Tiling
    section: TrainSection
    world: World

    @contextmanager
    def steps(self, groups: Iterable[tuple[int, np.ndarray]]) -> Iterator[Callable[[], Iterator[Batch]]]:
        """Given each step's epoch and samples, yields a function that gives the next step's batches."""
        items = chain.from_iterable(chain(self._batches(*group), [None]) for group in groups)
        worker = ThreadPoolExecutor(1, "feed")
        window = deque(worker.submit(next, items, None) for _ in range(PACKS_AHEAD))

        def take() -> Batch | None:
            window.append(worker.submit(next, items, None))
            return window.popleft().result()

        try:
            yield lambda: iter(take, None)
        finally:
            worker.shutdown(cancel_futures=True)

    def _batches(self, epoch: int, samples: np.ndarray) -> Iterator[Batch]:
        share = share_out(samples, self.corpus.lengths, self.world.size)[self.world.rank]
        for indices in into_packs(share, self.corpus.lengths, self.section.pack_tokens):
            pack = self.corpus.pack(indices)
            anchors = choose_anchors(pack, self.tiling.anchors, (self.section.seed, epoch))
            yield Batch(
                pack, make_tiles(pack, anchors, self.tiling, self.world.device), self.source.request(pack)
            )
