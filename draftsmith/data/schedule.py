"""Which samples make each optimiser step. A pure function of their lengths, the seed and the step's size,
so the position in the data is the step number, on any number of ranks."""

import heapq
import math
from functools import lru_cache

import numpy as np

MIN_STEP_TOKENS, MAX_STEP_TOKENS, WANTED_STEPS_PER_EPOCH = 2048, 65536, 512


def step_tokens_for_data(tokens: int) -> int:
    """The step size that a corpus learns well with, whatever that costs."""
    fitting = 1 << (tokens // WANTED_STEPS_PER_EPOCH).bit_length()
    return min(max(fitting, MIN_STEP_TOKENS), MAX_STEP_TOKENS)


class Schedule:
    """Each epoch is shuffled and cut into steps of nearly equal tokens. No sample is left over."""

    def __init__(
        self, samples: np.ndarray, lengths: np.ndarray, tokens_per_step: int | None, seed: int
    ) -> None:
        self.samples, self.lengths, self.seed = samples, lengths, seed
        self.tokens = int(lengths[samples].sum())
        self.tokens_per_step = tokens_per_step or step_tokens_for_data(self.tokens)
        self.steps_per_epoch = min(max(round(self.tokens / self.tokens_per_step), 1), len(samples))
        self._cut = lru_cache(maxsize=1)(self._cut_epoch)

    def epoch(self, step: int) -> int:
        return step // self.steps_per_epoch

    def __getitem__(self, step: int) -> np.ndarray:
        order, edges = self._cut(self.epoch(step))
        index = step % self.steps_per_epoch
        return order[edges[index] : edges[index + 1]]

    def _cut_epoch(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        order = np.random.default_rng([self.seed, epoch]).permutation(self.samples)
        totals = self.lengths[order].astype(np.int64, copy=False)
        np.cumsum(totals, out=totals)
        steps = np.arange(self.steps_per_epoch + 1)
        cuts = steps * self.tokens / self.steps_per_epoch
        edges = np.searchsorted(totals[:-1], cuts)
        edges += totals[edges] - self.lengths[order[edges]] / 2 < cuts  # a cut sample goes by its middle
        # A sample longer than a step would leave a step empty: make the edges rise strictly.
        spare = np.maximum.accumulate(edges - steps).clip(max=len(order) - self.steps_per_epoch)
        return order, spare + steps


def share_out(samples: np.ndarray, work: np.ndarray, parts: int) -> list[list[int]]:
    """`work` is [samples, kinds], and each kind is shared evenly.

    Heaviest first, each sample goes where it adds least to the sum of the squared loads.
    """
    work = work / work.sum(0).clip(min=1)
    shares: list[list[int]] = [[] for _ in range(parts)]
    loads = np.zeros((parts, work.shape[1]))
    for index in np.argsort(-work.sum(1), kind="stable").tolist():
        part = (loads * work[index]).sum(1).argmin()  # no matmul, whose rounding may differ between nodes
        loads[part] += work[index]
        shares[part].append(int(samples[index]))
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


def into_packs(samples: list[int], lengths: np.ndarray, pack_tokens: int) -> list[list[int]]:
    """Few packs of even size within the limit. A longer sample goes alone."""
    alone = [[sample] for sample in samples if lengths[sample] > pack_tokens]
    rest = np.array([sample for sample in samples if lengths[sample] <= pack_tokens], dtype=np.int64)
    count = math.ceil(lengths[rest].sum() / pack_tokens)
    while True:
        packs = _share_tokens(rest, lengths, count)
        if all(lengths[pack].sum() <= pack_tokens for pack in packs):
            return alone + [pack for pack in packs if pack]
        count += 1 + count // 8
