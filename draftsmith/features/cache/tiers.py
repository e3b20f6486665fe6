"""Keeping an online run's hidden states for later epochs: in host memory, then on disk, within a budget.

A sample goes to another rank in each epoch, so the ranks of a node share the tiers. Every sample's offset is
fixed in advance: with each sample used once an epoch, no eviction could do better. The files have no names,
so they are freed however the run ends.
"""

import logging
import mmap
import os
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from draftsmith.data.corpus import Corpus
from draftsmith.distributed.rank_store import RankStore
from draftsmith.errors import UserError
from draftsmith.features.local import LocalSource
from draftsmith.features.reading import Prefetcher, read_mapped
from draftsmith.features.sizes import WINDOW
from draftsmith.features.source import FeatureSource, HiddenStates, StatesRequest
from draftsmith.host import GIB, check_host_memory, format_size
from draftsmith.ops.device import to_device
from draftsmith.recipe.schema import Recipe
from draftsmith.run_directory import RunDirectory
from draftsmith.transport.record import Layout
from draftsmith.wording import count

logger = logging.getLogger(__name__)

MEMORY, DISK, NOT_KEPT = 0, 1, 2


class Tiers:
    def __init__(self, recipe: Recipe, layout: Layout, corpus: Corpus, rank_store: RankStore) -> None:
        self.layout, self.lengths = layout, corpus.lengths
        self._descriptors: list[int] = []
        self.tier, self.offsets = np.full(len(self.lengths), NOT_KEPT), np.zeros_like(self.lengths)
        waiting = np.concatenate([corpus.validation, corpus.train])  # validation is read most often
        sizes = []
        for tier, gib in ((MEMORY, recipe.cache.memory_gib), (DISK, recipe.cache.disk_gib)):
            edges = np.cumsum([0, *self.lengths[waiting] * layout.token_bytes])
            kept = int(np.searchsorted(edges, gib * GIB, side="right")) - 1
            self.tier[waiting[:kept]], self.offsets[waiting[:kept]] = tier, edges[:kept]
            sizes.append(int(edges[kept]))
            waiting = waiting[kept:]
        check_host_memory(sizes[MEMORY], "Keeping hidden states", "Lower cache.memory_gib.")
        first = rank_store.rank - rank_store.rank % rank_store.node_size
        create = partial(self._create, recipe, [*sizes, len(self.lengths) + 1])
        paths = rank_store.share(f"tiers-{first}", first, create)
        *self.memory, flags = map(_map, paths.split())
        self.is_filled, self.has_failed = np.split(flags.numpy().view(bool), [len(self.lengths)])
        share = f"{len(self.lengths) - len(waiting):,} of {count(len(self.lengths), 'sample')}"
        logger.info("Caching %s: %s in memory and %s on disk.", share, *map(format_size, sizes))

    def _create(self, recipe: Recipe, sizes: list[int]) -> str:
        """Paths by which the node's other ranks can open them: the two tiers, and the flags."""
        for tier, size in enumerate(sizes):
            if tier != DISK or not size:
                self._descriptors.append(os.memfd_create("draftsmith"))
                os.ftruncate(self._descriptors[-1], max(size, 1))
                continue
            try:
                folder = RunDirectory.of(recipe).features
                folder.mkdir(parents=True, exist_ok=True)
                with tempfile.TemporaryFile(dir=folder) as file:
                    os.posix_fallocate(file.fileno(), 0, size)  # a full disk would later be a SIGBUS
                    self._descriptors.append(os.dup(file.fileno()))
            except OSError as error:
                raise UserError(
                    f"Cannot reserve {format_size(size)} in {folder}: {error.strerror}. "
                    "Lower cache.disk_gib, or set cache.dir."
                ) from None
        return " ".join(f"/proc/{os.getpid()}/fd/{descriptor}" for descriptor in self._descriptors)

    def record(self, sample: int) -> Tensor:
        return self.memory[self.tier[sample]][self.offsets[sample] :]

    def read(self, request: StatesRequest, device: torch.device) -> HiddenStates:
        records = [self.layout.view(self.record(i), int(self.lengths[i])) for i in request.pack.samples]
        return read_mapped(self.layout, request, records, device)

    def close(self) -> None:
        while self._descriptors:
            os.close(self._descriptors.pop())


def _map(path: str) -> Tensor:
    with Path(path).open("r+b") as file:
        return torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=torch.uint8)


class TieredSource:
    """Kept samples are captured whole and once, by a group's first reader. The others pass through."""

    def __init__(self, inner: FeatureSource, tiers: Tiers, rank_store: RankStore) -> None:
        self.inner, self.tiers, self.rank_store = inner, tiers, rank_store
        self.teacher, self.device = inner.teacher, inner.teacher.head.device
        self._is_asked = np.zeros_like(tiers.is_filled)  # the window may reach into the next epoch
        self._prefetcher = Prefetcher(2 * WINDOW, self.device)

    def request(self, request: StatesRequest) -> Callable[[], HiddenStates]:
        is_kept = self.tiers.tier[request.pack.samples] != NOT_KEPT
        if not is_kept.any():
            return self.inner.request(request)
        kept = self._request_kept(request.only(is_kept))
        if is_kept.all():
            return kept
        others = self.inner.request(request.only(~is_kept))
        return lambda: _merge(request, is_kept, kept(), others())

    def _request_kept(self, request: StatesRequest) -> Callable[[], HiddenStates]:
        tiers, samples = self.tiers, request.pack.samples
        is_new = ~tiers.is_filled[samples] & ~self._is_asked[samples]
        if request.reader or not is_new.any():
            return self._prefetcher.submit(partial(self._read_once_filled, request))
        pack = request.only(is_new).pack
        self._is_asked[pack.samples] = True
        captured = self.inner.request(StatesRequest.whole(pack, f"{request.name}-kept"))

        def fill() -> HiddenStates:
            try:
                states = captured()
            except Exception:
                tiers.has_failed[0] = True
                raise
            for sample, document in zip(pack.samples, states.by_document(pack), strict=True):
                tiers.layout.write(tiers.record(sample), 0, document)
            tiers.is_filled[pack.samples] = True
            return self._read_once_filled(request)

        # The in-process target runs only in the main thread.
        return fill if isinstance(self.inner, LocalSource) else self._prefetcher.submit(fill)

    def _read_once_filled(self, request: StatesRequest) -> HiddenStates:
        tiers, samples = self.tiers, request.pack.samples
        self.rank_store.poll(lambda: tiers.is_filled[samples].all() or tiers.has_failed[0])
        if not tiers.is_filled[samples].all():
            raise UserError("Another rank of this node could not capture hidden states. Its error says why.")
        return self.tiers.read(request, self.device)

    def close(self) -> None:
        self.rank_store.close()
        self._prefetcher.close()
        self.tiers.close()


def _merge(
    request: StatesRequest, is_kept: np.ndarray, kept: HiddenStates, others: HiddenStates
) -> HiddenStates:
    def merge(rows: np.ndarray, *parts: Tensor | None) -> Tensor:
        joined = torch.cat([part for part in parts if part is not None])
        order = np.argsort(~is_kept[request.pack.documents[rows]], kind="stable").argsort()
        return joined[to_device(order, joined.device)]

    final = merge(request.final_rows, kept.final, others.final) if len(request.final_rows) else None
    return HiddenStates(merge(request.aux_rows, kept.aux, others.aux), final)
