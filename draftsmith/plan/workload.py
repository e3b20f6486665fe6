"""The data of a run as a plan sees it: lengths and loss masks, real or assumed."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from draftsmith.data.corpus import Corpus
from draftsmith.data.pack import Pack
from draftsmith.data.schedule import Schedule, into_packs, share_out
from draftsmith.recipe.schema import TrainSection
from draftsmith.train.micro_batch import Tiling, choose_anchors
from draftsmith.train.work import SampleWork

ASSUMED_SAMPLES, ASSUMED_LENGTH, ASSUMED_SUPERVISED = 100_000, 1024, 0.7
SURVEYED_SAMPLES, SURVEYED_TOKENS, TYPICAL_TOKENS = 512, 1 << 20, 1 << 16


@dataclass(frozen=True)
class Workload:
    lengths: np.ndarray
    train: np.ndarray
    validation: np.ndarray
    mask: Callable[[int], np.ndarray]

    @classmethod
    def of(cls, corpus: Corpus) -> "Workload":
        return cls(corpus.lengths, corpus.train, corpus.validation, corpus.mask)

    @classmethod
    def assumed(cls, max_length: int, samples: int = ASSUMED_SAMPLES) -> "Workload":
        lengths, indices = np.full(samples, min(ASSUMED_LENGTH, max_length)), np.arange(samples)
        lengths[-1] = max_length

        def mask(index: int) -> np.ndarray:
            return np.linspace(1, 0, lengths[index]) < ASSUMED_SUPERVISED

        return cls(lengths, indices, indices[:256], mask)

    @property
    def longest(self) -> int:
        return int(self.lengths.max())

    def cut_to(self, max_length: int) -> "Workload":
        lengths = self.lengths.clip(max=max_length)
        return replace(self, lengths=lengths, mask=lambda sample: self.mask(sample)[-max_length:])

    def schedule(self, section: TrainSection) -> Schedule:
        return Schedule(self.train, self.lengths, section.tokens_per_step, section.seed)

    def pack(self, samples: Sequence[int]) -> Pack:
        masks = [self.mask(sample) for sample in samples]
        return Pack.of(samples, masks, masks)

    def typical_pack(self) -> Pack:
        """Samples spread evenly over the range of lengths."""
        by_length = self.train[np.argsort(self.lengths[self.train])]
        count = min(_parts(TYPICAL_TOKENS, int(self.lengths.mean())), 64)
        middles = (np.arange(count) + 0.5) / count * len(by_length)
        return self.pack(by_length[middles.astype(int)].tolist())

    def heaviest_packs(
        self, section: TrainSection, tiling: Tiling, work: SampleWork, groups: int, readers: int
    ) -> list[Pack]:
        """Of the first steps' packs and the longest sample: those with most tokens, with the largest tile
        and with the largest chunk. `groups` share a step, and `readers` share each pack."""
        schedule, packs = self.schedule(section), [self.pack([int(self.lengths.argmax())])]
        share = min(SURVEYED_SAMPLES / len(self.train), SURVEYED_TOKENS / schedule.tokens, 1)
        for step in range(math.ceil(share * schedule.steps_per_epoch)):
            packs += map(self.pack, self._packed(schedule[step], section, work, groups))

        def sizes(pack: Pack) -> tuple[int, int, int]:
            rounds = _parts(len(choose_anchors(pack, tiling.anchors, [0])), readers)
            tile = _even_part(rounds, tiling.tile_rows // tiling.depth)
            return len(pack.tokens), tile, _even_part(tile, tiling.chunk_rows // tiling.depth)

        table = [sizes(pack) for pack in packs]
        leaders = {max(table, key=lambda row: (row[column], row)) for column in range(3)}
        return [packs[table.index(row)] for row in sorted(leaders)]

    def validation_pack(self, section: TrainSection, work: SampleWork, groups: int) -> Pack | None:
        """The one with most tokens."""
        packs = self._packed(self.validation[:SURVEYED_SAMPLES], section, work, groups)
        return self.pack(max(packs, key=lambda pack: self.lengths[pack].sum())) if packs else None

    def _packed(
        self, samples: np.ndarray, section: TrainSection, work: SampleWork, groups: int
    ) -> list[list[int]]:
        shares = share_out(samples, work(samples), groups)
        return [pack for share in shares for pack in into_packs(share, self.lengths, section.pack_tokens)]


def _parts(count: int, max_size: int) -> int:
    return math.ceil(count / max(max_size, 1))


def _even_part(count: int, max_size: int) -> int:
    return _parts(count, _parts(count, max_size))
