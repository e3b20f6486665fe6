"""Which samples make each optimiser step. A pure function of their sizes, the seed and the step's size,
so the position in the data is the step number, on any number of ranks."""

import heapq
import math
from functools import lru_cache

import numpy as np

from draftsmith.data.forest import BRANCH_ROOM, ChatForest

MIN_STEP_TOKENS, MAX_STEP_TOKENS, WANTED_STEPS_PER_EPOCH = 2048, 65536, 512
MAX_PLACES = 900_000  # in a pack: an engine is sent every sample's tokens, in a request of at most 8 MB


def step_tokens_for_data(tokens: int) -> int:
    """The step size that a corpus learns well with, whatever that costs."""
    fitting = 1 << (tokens // WANTED_STEPS_PER_EPOCH).bit_length()
    return min(max(fitting, MIN_STEP_TOKENS), MAX_STEP_TOKENS)


class Schedule:
    """Each epoch's groups are shuffled and cut into steps of nearly equal tokens. No sample is left over."""

    def __init__(
        self, samples: np.ndarray, forest: ChatForest, tokens_per_step: int | None, seed: int
    ) -> None:
        self.samples, self.seed = samples, seed
        self._starts = np.append(forest.group_starts(samples), len(samples))
        self.sizes = np.add.reduceat(forest.sizes[samples], self._starts[:-1], dtype=np.int64)  # by group
        self.tokens = int(self.sizes.sum())
        self.tokens_per_step = tokens_per_step or step_tokens_for_data(self.tokens)
        self.steps_per_epoch = min(max(round(self.tokens / self.tokens_per_step), 1), len(self.sizes))
        self._cut = lru_cache(maxsize=1)(self._cut_epoch)

    def epoch(self, step: int) -> int:
        return step // self.steps_per_epoch

    def __getitem__(self, step: int) -> np.ndarray:
        order, edges = self._cut(self.epoch(step))
        index = step % self.steps_per_epoch
        groups = order[edges[index] : edges[index + 1]]
        return np.concatenate([self.samples[self._starts[i] : self._starts[i + 1]] for i in groups])

    def _cut_epoch(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        order = np.random.default_rng([self.seed, epoch]).permutation(len(self.sizes))
        totals = self.sizes[order]
        np.cumsum(totals, out=totals)
        steps = np.arange(self.steps_per_epoch + 1)
        cuts = steps * self.tokens / self.steps_per_epoch
        edges = np.searchsorted(totals[:-1], cuts)
        edges += totals[edges] - self.sizes[order[edges]] / 2 < cuts  # a cut group goes by its middle
        # A group larger than a step would leave a step empty: make the edges rise strictly.
        spare = np.maximum.accumulate(edges - steps).clip(max=len(order) - self.steps_per_epoch)
        return order, spare + steps


def share_out(samples: np.ndarray, forest: ChatForest, work: np.ndarray, parts: int) -> list[list[int]]:
    """`work` is [samples, kinds], and each kind is shared evenly.

    Heaviest first, each group goes where it adds least to the sum of the squared loads.
    """
    starts = forest.group_starts(samples)
    groups, work = np.split(samples, starts[1:]), np.add.reduceat(work, starts) / work.sum(0).clip(min=1)
    shares: list[list[int]] = [[] for _ in range(parts)]
    loads = np.zeros((parts, work.shape[1]))
    for index in np.argsort(-work.sum(1), kind="stable").tolist():
        part = (loads * work[index]).sum(1).argmin()  # no matmul, whose rounding may differ between nodes
        loads[part] += work[index]
        shares[part] += groups[index].tolist()
    return shares


def _share_tokens(samples: np.ndarray, lengths: np.ndarray, parts: int) -> list[list[int]]:
    """Longest first, each to the part with the fewest tokens so far."""
    shares: list[list[int]] = [[] for _ in range(parts)]
    loads = [(0, part) for part in range(parts)]
    for sample in samples[np.argsort(-lengths[samples], kind="stable")].tolist():
        load, part = loads[0]
        heapq.heapreplace(loads, (load + int(lengths[sample]), part))
        shares[part].append(sample)
    return shares


def into_packs(samples: list[int], forest: ChatForest, pack_tokens: int) -> list[list[int]]:
    """Few packs of even size within the limit. A larger tree goes alone."""
    trees = _into_trees(samples, forest, pack_tokens)
    sizes = np.array(
        [
            max(forest.count_rows(tree), forest.lengths[tree].sum() * pack_tokens // MAX_PLACES)
            for tree in trees
        ],
        np.int64,
    )
    alone, rest = np.flatnonzero(sizes > pack_tokens), np.flatnonzero(sizes <= pack_tokens)
    count = math.ceil(sizes[rest].sum() / pack_tokens)
    while True:
        packs = _share_tokens(rest, sizes, count)
        if all(sizes[pack].sum() <= pack_tokens for pack in packs):
            return [
                [sample for i in pack for sample in trees[i]]
                for pack in [*alone[:, None], *packs]
                if len(pack)
            ]
        count += 1 + count // 8


def _into_trees(samples: list[int], forest: ChatForest, pack_tokens: int) -> list[list[int]]:
    """Samples that begin alike, as many as fit a pack."""
    by_root: dict[int, list[int]] = {}
    for sample in samples:
        by_root.setdefault(int(forest.roots[sample]), []).append(sample)
    trees: list[list[int]] = []
    for family in by_root.values():
        reach: dict[int, int] = {}
        rows = places = longest = 0
        trees.append([])
        for sample in forest.in_tree_order(family):
            length = int(forest.lengths[sample])
            rows, places, longest = (
                rows + forest.count_rows([sample], reach),
                places + length,
                max(longest, length),
            )
            if trees[-1] and (rows > max(pack_tokens, BRANCH_ROOM * longest) or places > MAX_PLACES):
                reach.clear()
                rows = places = longest = forest.count_rows([sample], reach)
                trees.append([])
            trees[-1].append(sample)
    return trees
