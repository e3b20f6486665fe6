"""The default of `train.tokens_per_step`: as many steps as the data wants, unless they would waste GPUs."""

import math

import numpy as np

from draftsmith.data.forest import ChatForest
from draftsmith.data.schedule import Schedule, share_out, step_tokens_for_data
from draftsmith.train.work import SampleWork, UpdateWork

UPDATE_SHARE = 0.135  # of a step, which stays under 15% where the draft's FLOPs are counted a tenth too high
TOKENS_PER_OPENING_TOKEN = 2
SMALL_CORPUS_TOKENS = 1_000_000
SAMPLES_PER_RANK = (1, 2, 3, 4, 5, 6, 8, 10, 12, 16)  # tried in turn
SURVEYED_SAMPLES, MIN_SURVEYED_STEPS = 4096, 8


def choose_step_tokens(
    samples: np.ndarray, forest: ChatForest, work: SampleWork, update: UpdateWork, ranks: int, groups: int
) -> int:
    """`groups` of the `ranks` share out a step's samples."""
    tokens, edges = int(forest.sizes[samples].sum()), np.append(forest.group_starts(samples), len(samples))
    surveyed = range(0, len(edges) - 1, math.ceil((len(edges) - 1) / SURVEYED_SAMPLES))
    survey = np.array([work(samples[edges[i] : edges[i + 1]]).sum(0) for i in surveyed])
    # Every pack runs the opening that its chats share, however few of them it holds.
    for_openings = groups * TOKENS_PER_OPENING_TOKEN * forest.shared[samples[edges[:-1]]].mean()
    flops_per_token = survey[:, 0].sum() / survey[:, 1].sum()
    for_update = ranks * update.total * (1 / UPDATE_SHARE - 1) / flops_per_token
    efficient = max(for_update, for_openings, _tokens_for_balance(survey, groups))
    # A small corpus trains in minutes and needs its steps, so the smaller it is, the more steps it keeps.
    efficient *= min(tokens / SMALL_CORPUS_TOKENS, 1) ** 2
    if efficient <= step_tokens_for_data(tokens):
        return step_tokens_for_data(tokens)
    steps = max(int(tokens / efficient), 1)  # an epoch is cut evenly, which must not shrink its steps
    return 1024 * math.ceil(tokens / steps / 1024)


def _tokens_for_balance(survey: np.ndarray, groups: int) -> int:
    """The smallest step at which the busiest group has 4% over the mean, or on many groups up to 12%."""
    if groups == 1:
        return 0
    limit = 1 + min(max(0.00375 * groups, 0.04), 0.12)
    lengths = survey[:, 1].astype(np.int64)
    for count in SAMPLES_PER_RANK:
        step_tokens = math.ceil(groups * count * lengths.mean())
        drawn = np.resize(np.arange(len(survey)), max(SURVEYED_SAMPLES, MIN_SURVEYED_STEPS * groups * count))
        forest, loads = ChatForest.unshared(lengths[drawn]), survey[drawn]
        schedule = Schedule(np.arange(len(drawn)), forest, step_tokens, seed=0)
        busiest = np.zeros(2)
        for step in range(schedule.steps_per_epoch):
            shares = share_out(schedule[step], forest, loads[schedule[step]], groups)
            busiest += np.max([loads[share].sum(0) for share in shares], axis=0)
        if (busiest <= limit * loads.sum(0) / groups).all():
            break
    return step_tokens
