"""The data of a run as a plan sees it: lengths and loss masks, real or assumed."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from draftsmith.data.corpus import Corpus
from draftsmith.data.forest import ChatForest
from draftsmith.data.pack import Pack
from draftsmith.data.schedule import Schedule, into_packs, share_out
from draftsmith.recipe.schema import TrainSection
from draftsmith.train.micro_batch import Tiling, choose_anchors
from draftsmith.train.work import SampleWork

ASSUMED_SAMPLES, ASSUMED_LENGTH, ASSUMED_SUPERVISED = 100_000, 1024, 0.7
SURVEYED_SAMPLES, SURVEYED_TOKENS, TYPICAL_TOKENS = 512, 1 << 20, 1 << 16


@dataclass(frozen=True)
class Workload:
    forest: ChatForest
    train: np.ndarray
    validation: np.ndarray
    mask: Callable[[int], np.ndarray]

    @classmethod
    def of(cls, corpus: Corpus) -> "Workload":
        return cls(corpus.forest, corpus.train, corpus.validation, corpus.mask)

    @classmethod
    def assumed(cls, max_length: int, samples: int = ASSUMED_SAMPLES) -> "Workload":
        lengths, indices = np.full(samples, min(ASSUMED_LENGTH, max_length)), np.arange(samples)
        lengths[-1] = max_length

        def mask(index: int) -> np.ndarray:
            return np.linspace(1, 0, lengths[index]) < ASSUMED_SUPERVISED

        return cls(ChatForest.unshared(lengths), indices, indices[:256], mask)

    @property
    def lengths(self) -> np.ndarray:
        return self.forest.lengths

    @property
    def longest(self) -> int:
        return int(self.lengths.max())

    def cut_to(self, max_length: int) -> "Workload":
        forest = ChatForest.unshared(self.lengths.clip(max=max_length))
        return replace(self, forest=forest, mask=lambda sample: self.mask(sample)[-max_length:])

    def schedule(self, section: TrainSection) -> Schedule:
        return Schedule(self.train, self.forest, section.tokens_per_step, section.seed)

    def pack(self, samples: Sequence[int]) -> Pack:
        """Each token is its row's owner, which gives the same tree as the real ones."""
        own = self.forest.own
        owners = [self.forest.join(sample, lambda owner: np.full(own[owner], owner)) for sample in samples]
        # A tree keeps the last token in common apart, so let each owner's tokens run on by one.
        tokens = [np.append(each[0], each[:-1]) for each in owners]
        return Pack.of(samples, tokens, [self.mask(sample) for sample in samples])

    def typical_pack(self) -> Pack:
        """Samples spread evenly over the range of lengths."""
        by_length = self.train[np.argsort(self.lengths[self.train])]
        count = min(_parts(TYPICAL_TOKENS, int(self.lengths.mean())), 64)
        middles = (np.arange(count) + 0.5) / count * len(by_length)
        return self.pack(by_length[middles.astype(int)].tolist())

    def rows_per_token(self, section: TrainSection, work: SampleWork, groups: int) -> float:
        """The rows of packs, for each token that steps count. A shared prefix is in many packs."""
        packs = self._first_packs(section, work, groups)
        return sum(map(self.forest.count_rows, packs)) / sum(
            int(self.forest.sizes[pack].sum()) for pack in packs
        )

    def heaviest_packs(
        self, section: TrainSection, tiling: Tiling, work: SampleWork, groups: int, readers: int
    ) -> list[Pack]:
        """Of the first steps' packs and the longest sample: those with most tokens, with the largest tile
        and with the largest chunk. `groups` share a step, and `readers` share each pack."""
        packs = list(
            map(self.pack, [[int(self.lengths.argmax())], *self._first_packs(section, work, groups)])
        )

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
        return self.pack(max(packs, key=self.forest.count_rows)) if packs else None

    def _first_packs(self, section: TrainSection, work: SampleWork, groups: int) -> list[list[int]]:
        schedule = self.schedule(section)
        share = min(SURVEYED_SAMPLES / len(self.train), SURVEYED_TOKENS / schedule.tokens, 1)
        steps = range(math.ceil(share * schedule.steps_per_epoch))
        return [pack for step in steps for pack in self._packed(schedule[step], section, work, groups)]

    def _packed(
        self, samples: np.ndarray, section: TrainSection, work: SampleWork, groups: int
    ) -> list[list[int]]:
        loads = work(samples, self.forest.expected_rows(samples, groups))
        shares = share_out(samples, self.forest, loads, groups)
        return [pack for share in shares for pack in into_packs(share, self.forest, section.pack_tokens)]


def _parts(count: int, max_size: int) -> int:
    return math.ceil(count / max(max_size, 1))


def _even_part(count: int, max_size: int) -> int:
    return _parts(count, _parts(count, max_size))
