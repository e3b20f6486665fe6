"""95% confidence intervals. The rounds of one chat are alike, so it is chats that count as independent."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from draftsmith.evaluate.breakdown import Trial

MIN_UNITS = 5  # chats, or the timed passes of `bench`
# Student's t at 97.5%, as a series in 1 / degrees of freedom. From 4 degrees on it is within 0.001.
T_SERIES = (1.95996, 2.37227, 2.8225, 2.55585, 1.58953)

Interval = list[float] | None
Counts = tuple[int, Sequence[float]]  # a chat's number, and what one of its turns adds to each total


def acceptance_interval(trials: Sequence[Trial]) -> Interval:
    counts = [(trial.chat, _rounds(trial)) for trial in trials]
    return _jackknife(counts, lambda accepted, rounds: 1 + accepted / rounds)


def difference_interval(trials: Sequence[Trial], first: Sequence[Trial]) -> Interval:
    """Of the acceptance length less that of `first`. On the same chats, their difficulty cancels."""
    counts = [(trial.chat, (*_rounds(trial), 0, 0)) for trial in trials]
    counts += [(trial.chat, (0, 0, *_rounds(trial))) for trial in first]
    return _jackknife(
        counts, lambda ours, rounds, theirs, their_rounds: ours / rounds - theirs / their_rounds
    )


def speedup_interval(trials: Sequence[Trial]) -> Interval:
    counts = [
        (each.chat, (len(each.speculative.tokens), each.seconds, len(each.plain.tokens), each.plain_seconds))
        for each in trials
        if each.plain
    ]
    return rate_ratio_interval(counts)


def rate_ratio_interval(counts: Sequence[Counts]) -> Interval:
    """Each unit gives its tokens and seconds with the draft, then without."""
    return _jackknife(
        counts, lambda ours, seconds, plain, plain_seconds: ours / seconds * plain_seconds / plain
    )


def _rounds(trial: Trial) -> tuple[int, int]:
    return sum(trial.speculative.accepted), len(trial.speculative.accepted)


def _jackknife(counts: Sequence[Counts], statistic: Callable[..., np.ndarray]) -> Interval:
    """`statistic` takes the totals. Its standard error comes from leaving out each chat in turn."""
    by_chat: dict[int, np.ndarray] = defaultdict(lambda: np.zeros(len(counts[0][1])))
    for chat, values in counts:
        by_chat[chat] += values
    rows = np.array([row for row in by_chat.values() if row.any()])
    if len(rows) < MIN_UNITS:
        return None
    totals, degrees = rows.sum(0), len(rows) - 1
    with np.errstate(divide="ignore", invalid="ignore"):  # one chat may hold all of a draft's rounds
        value, error = statistic(*totals), np.sqrt(degrees * statistic(*(totals - rows).T).var())
    margin = error * sum(term / degrees**power for power, term in enumerate(T_SERIES))
    return [float(value - margin), float(value + margin)] if np.isfinite(margin) else None
