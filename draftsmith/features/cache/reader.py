"""Training from a cache: ours, or another trainer's in place."""

import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import lru_cache, partial
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from draftsmith.data.corpus import Corpus
from draftsmith.data.peers import PeerCache
from draftsmith.errors import UserError
from draftsmith.features.cache import shards
from draftsmith.features.reading import Prefetcher, Records, RowRange, gather, read_mapped, read_ranges
from draftsmith.features.sizes import pack_rows
from draftsmith.features.source import PACKS_AHEAD, HiddenStates, StatesRequest
from draftsmith.recipe.schema import Recipe
from draftsmith.run_directory import RunDirectory
from draftsmith.target.embedding_and_head import EmbeddingAndHead
from draftsmith.target.info import CaptureSpec
from draftsmith.wording import count

LARGE_RECORD = 4 << 20  # bytes; a record this large that is read whole comes fastest by page faults


class _Prefetching(ABC):
    def __init__(self, shared: EmbeddingAndHead) -> None:
        self.teacher, self.device = shared.teacher, shared.teacher.head.device
        self._prefetcher = Prefetcher(PACKS_AHEAD, self.device)

    def request(self, request: StatesRequest) -> Callable[[], HiddenStates]:
        return self._prefetcher.submit(partial(self.read, request))

    @abstractmethod
    def read(self, request: StatesRequest) -> HiddenStates: ...

    def close(self) -> None:
        self._prefetcher.close()


class CacheSource(_Prefetching):
    def __init__(self, recipe: Recipe, spec: CaptureSpec, corpus: Corpus, shared: EmbeddingAndHead) -> None:
        super().__init__(shared)
        header = shards.describe(spec.layout(), spec.target.name, shared.fingerprint)
        self.folder = RunDirectory.of(recipe).features
        self.files = shards.CacheFiles(self.folder, header, old_fingerprint=shared.old_fingerprint)
        self.layout = self.files.layout
        self.records = self.files.locate(shards.sample_names(corpus))
        if missing := int((self.records < 0).sum()):
            raise UserError(
                f"{self.folder} lacks {missing:,} of the {count(len(self.records), 'sample')}. Run "
                "`draftsmith capture` with this recipe to add them."
            )

    def read(self, request: StatesRequest) -> HiddenStates:
        records, final_slot = self._records_of(request), self.layout.final_slot
        for rows, slots in ((request.aux_rows, range(final_slot)), (request.final_rows, [final_slot])):
            for record, ranges in groupby(records.ranges(request.pack, rows), lambda part: part.record):
                is_large = records.forest.own[record] * self.layout.token_bytes >= LARGE_RECORD
                if request.readers > 1 or not is_large:
                    self.files.read_ahead(record, slots, list(ranges))
        return read_mapped(self.layout, request, records, self.files.view, self.device)

    def _records_of(self, request: StatesRequest) -> Records:
        return Records(self.files.forest, self.records[request.pack.samples])


class GpuDirectSource(CacheSource):
    """Reads go from the drive to the GPU through cuFile, and bypass host memory and the page cache."""

    def __init__(self, recipe: Recipe, spec: CaptureSpec, corpus: Corpus, shared: EmbeddingAndHead) -> None:
        if not shared.teacher.head.is_cuda:
            raise UserError("cache.gpudirect needs a CUDA device. Remove it.")
        super().__init__(recipe, spec, corpus, shared)
        size = pack_rows(recipe, corpus.forest.widest) * self.layout.row_bytes
        self._buffer, self._lock = torch.empty(size, dtype=torch.uint8, device=self.device), threading.Lock()
        self._file = lru_cache(shards.OPEN_SHARDS)(
            lambda shard: torch.cuda.gds.GdsFile(str(self.files.shards[shard]), os.O_RDONLY)
        )
        try:
            self._file(0).load_storage(self._buffer.untyped_storage()[: shards.PAGE])
        except (OSError, RuntimeError, AttributeError) as error:
            raise UserError(
                f"GPUDirect Storage cannot read {self.folder}: {error}. Remove cache.gpudirect."
            ) from None

    def read(self, request: StatesRequest) -> HiddenStates:
        row_bytes = self.layout.row_bytes

        def fill(slot: int, ranges: list[RowRange]) -> None:
            for record, row, size, start in ranges:
                shard, offset, rows = self.files.place(record)
                part = self._buffer.untyped_storage()[start * row_bytes : (start + size) * row_bytes]
                self._file(shard).load_storage(part, offset + self.layout.offset(rows, slot, row))

        with self._lock:
            return read_ranges(
                self.layout, request, self._records_of(request), fill, self._buffer, self.device
            )


class PeerSource(_Prefetching):
    def __init__(
        self, cache: PeerCache, spec: CaptureSpec, corpus: Corpus, shared: EmbeddingAndHead, needs_final: bool
    ) -> None:
        super().__init__(shared)
        self.cache, self.numbers = cache, corpus.row_numbers
        self.norm, self.dtype = shared.norm, spec.target.dtype
        first, layers = cache.read(int(self.numbers[0]) - 1), list(spec.aux_layers)
        if layers and cache.aux_layers not in (None, layers):
            raise UserError(
                f"{cache.folder} holds other layers than {layers}. Set draft.aux_layers={cache.aux_layers}."
            )
        if layers and first.aux.shape[1] != len(layers) * spec.target.hidden_size:
            raise UserError(
                f"{first.place} has {first.aux.shape[1]} values a token, not {count(len(layers), 'layer')} "
                f"of {spec.target.hidden_size}. Set target.model and draft.aux_layers as for the capture."
            )
        if not layers and first.final is None:
            raise UserError(f"{first.place} lacks the final states, which this draft reads. Capture again.")
        if needs_final and first.final is None:
            raise UserError(
                f"{first.place} lacks 'target_last_hidden_states', which this loss needs. Capture again, or "
                "train DFlash with 'loss.terms={ce: 1}'."
            )

    def read(self, request: StatesRequest) -> HiddenStates:
        pack = request.pack
        stored = [self.cache.read(int(number) - 1) for number in self.numbers[pack.samples]]
        scales = [sample.scales for sample in stored if sample.scales is not None]

        def take(rows: np.ndarray, documents: list[Tensor]) -> Tensor:
            ranges = Records.whole(pack).ranges(pack, rows)
            states = gather(ranges, documents, self.device)
            if scales:
                return (states.float() * gather(ranges, scales, self.device)).to(self.dtype)
            return states

        aux = take(request.aux_rows, [sample.aux for sample in stored])
        if not len(request.final_rows):
            return HiddenStates(aux, None)
        final = take(request.final_rows, [sample.final for sample in stored if sample.final is not None])
        return HiddenStates(aux, final if self.cache.is_normed else self.norm(final.to(self.dtype)))
