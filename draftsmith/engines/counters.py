"""Acceptance as an engine counts it: vLLM in its metrics, SGLang in each reply."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from draftsmith.engines.client import Reply

ROUNDS = -1
VLLM_COUNTER = re.compile(
    r"^vllm:spec_decode_num_(?:drafts|accepted_tokens_per_pos)_total"
    r'\{(?:.*\bposition="(\d+)")?.*\} ([\d.e+]+)$',
    re.MULTILINE,
)


@dataclass(frozen=True)
class Acceptance:
    rounds: int
    accepted: list[int]  # for each drafted position, the rounds that were accepted that far

    @property
    def length(self) -> float:
        return 1 + sum(self.accepted) / self.rounds

    @property
    def per_position(self) -> list[float]:
        return [count / self.rounds for count in self.accepted]


def from_metrics(before: str, after: str) -> Acceptance | None:
    """None if nothing was drafted in between."""
    change: Counter[int] = Counter()
    for sign, metrics in ((-1, before), (1, after)):
        for position, value in VLLM_COUNTER.findall(metrics):
            change[int(position or ROUNDS)] += sign * int(float(value))
    rounds = change.pop(ROUNDS, 0)
    return Acceptance(rounds, [change[position] for position in sorted(change)]) if rounds > 0 else None


def from_replies(replies: Iterable[Reply]) -> Acceptance | None:
    """SGLang's own `spec_accept_length` is not used: it counts the prefill's token, and not a cut round's."""
    rounds: Counter[int] = Counter()  # by the number of drafts accepted
    drafted = 0
    for reply in replies:
        details = (reply.sglext or {}).get("spec_tokens_details") or {}
        rounds.update(dict(enumerate(details.get("spec_correct_drafts_histogram", []))))
        drafted += details.get("spec_num_proposed_drafts", 0)
    if not (total := rounds.total()):
        return None
    depth = max(round(drafted / total), *rounds)
    return Acceptance(total, [sum(n for count, n in rounds.items() if count > s) for s in range(depth)])
