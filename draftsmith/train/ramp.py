"""Cheaper steps while a new draft is weak: it seldom gets past its first drafts, or to a rare token."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from draftsmith.models.draft import Draft
from draftsmith.models.start import frequent_tokens

MOST_SHARE, MOST_TOKENS, LEAST_STEPS = 0.875, 64_000_000, 100
# Where each stage ends, as a share of the ramp; what it divides the depth by; whether its head is narrow.
STAGES = ((3 / 7, 8, True), (6 / 7, 4, True), (1, 2, False))
NARROW_COVERAGE, NARROW_MULTIPLE = 0.95, 16


class Stage(NamedTuple):
    depth: int
    is_narrow: bool = False


def default_ramp(steps: int, tokens_per_step: int, is_warm_start: bool, is_cached: bool) -> float:
    """A trained draft needs its deep positions, and a short run has no steps left to learn them in. Where
    the target runs too, shallow steps save little, and waste the states that it was paid for."""
    if is_warm_start or not is_cached or steps < LEAST_STEPS:
        return 0.0
    return min(MOST_SHARE, round(MOST_TOKENS / (steps * tokens_per_step), 6))


def stage_at(step: int, ramp_steps: float, depth: int) -> Stage:
    """For the update that follows `step` finished ones."""
    for end, divisor, is_narrow in STAGES:
        if step + 1 <= end * ramp_steps:
            return Stage(-(-depth // divisor), is_narrow)
    return Stage(depth)


def narrow_rows(draft: Draft, token_counts: Callable[[], np.ndarray]) -> np.ndarray | None:
    """The rows of the head that most answer tokens fall in, if using just those is possible and pays."""
    if not draft.defaults.has_plain_head or draft.head_weight.requires_grad:
        return None
    counts = token_counts() if draft.kept_ids is None else token_counts()[draft.kept_ids.cpu().numpy()]
    covering = 1 + int(np.searchsorted(np.sort(counts)[::-1].cumsum(), NARROW_COVERAGE * counts.sum()))
    # Fewer rows than channels would leave most of the draft's state untaught.
    size = -(-max(covering, 2 * draft.config.width) // NARROW_MULTIPLE) * NARROW_MULTIPLE
    return frequent_tokens(counts, size) if 2 * size <= len(counts) else None
