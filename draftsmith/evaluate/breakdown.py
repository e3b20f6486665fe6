"""Where a draft does well and badly: by category, by context length, and character by character."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import regex

from draftsmith.data.template import ChatTemplate
from draftsmith.evaluate.decode import Decoded

MAX_CATEGORIES = 20
MAX_NAME_CHARACTERS = 80
FIRST_RANGE = 128  # of context lengths; each later range ends at twice the one before
LONG_CONTEXT, MIN_ROUNDS, MIN_KEPT_SHARE = 1024, 50, 0.75
SAMPLE_TOKENS, SAMPLE_PROMPT_CHARACTERS = 256, 600

Group = dict[str, Any]


@dataclass(frozen=True)
class Trial:
    """One turn of one chat."""

    prompt: list[int]
    speculative: Decoded
    seconds: float
    plain: Decoded | None = None
    plain_seconds: float = 0.0
    category: str = ""
    question: str = ""  # the last message before the answer
    chat: int = 0  # its chat's number among the prompts


def by_category(trials: Sequence[Trial]) -> list[Group]:
    """Best first. Past MAX_CATEGORIES, those with the fewest rounds are pooled at the end."""
    accepted: dict[str, list[int]] = defaultdict(list)
    for trial in trials:
        accepted[trial.category] += trial.speculative.accepted
    names = sorted((name for name in accepted if accepted[name]), key=lambda name: -len(accepted[name]))
    shown = len(names) if len(names) <= MAX_CATEGORIES else MAX_CATEGORIES - 1
    groups = [_group(_cut(name, MAX_NAME_CHARACTERS), accepted[name]) for name in names[:shown]]
    groups.sort(key=lambda group: -group["acceptance_length"])
    if rest := names[shown:]:
        groups.append(_group(f"({len(rest):,} others)", [count for name in rest for count in accepted[name]]))
    return groups


def by_context(trials: Sequence[Trial]) -> list[Group]:
    """A round's context is the prompt and the answer so far."""
    accepted: dict[int, list[int]] = defaultdict(list)
    for trial in trials:
        context = len(trial.prompt) + 1
        for count in trial.speculative.accepted:
            accepted[max(FIRST_RANGE, 1 << (context - 1).bit_length())].append(count)
            context += count + 1
    names = {end: f"{end // 2 + 1:,} to {end:,}" for end in accepted}
    names[FIRST_RANGE] = f"up to {FIRST_RANGE}"
    return [_group(names[end], accepted[end]) | {"up_to": end} for end in sorted(accepted)]


def context_warnings(groups: list[Group]) -> list[str]:
    """A draft that was trained on short samples can fail on long ones."""
    for index, group in enumerate(groups):
        rounds = [shorter["rounds"] for shorter in groups[:index]]
        if group["up_to"] <= LONG_CONTEXT or min(sum(rounds), group["rounds"]) < MIN_ROUNDS:
            continue
        short = fmean([shorter["acceptance_length"] for shorter in groups[:index]], rounds)
        if group["acceptance_length"] - 1 < MIN_KEPT_SHARE * (short - 1):
            return [
                f"Acceptance length falls from {short:.2f} to {group['acceptance_length']:.2f} in contexts "
                f"over {group['up_to'] // 2:,} tokens. Train on chats that long, and raise data.max_length "
                "to match."
            ]
    return []


def sample_answer(
    trials: Sequence[Trial], template: ChatTemplate, acceptance_length: float
) -> dict[str, str]:
    """The answer nearest the mean acceptance. `accepted` has a ^ for each character that was drafted."""
    trial = min(
        [trial for trial in trials if trial.speculative.accepted] or trials,
        key=lambda trial: abs(1 + fmean(trial.speculative.accepted or [0]) - acceptance_length),
    )
    tokens = [token for token in trial.speculative.tokens if token not in template.stop_ids]
    # The first token and the last of each round are the target's own.
    drafted = [False, *(s < count for count in trial.speculative.accepted for s in range(count + 1))]
    text, marks = mark_characters(template.tokenizer, tokens[:SAMPLE_TOKENS], drafted)
    ellipsis = "…" if len(tokens) > SAMPLE_TOKENS else ""
    return {
        "prompt": _cut(trial.question, SAMPLE_PROMPT_CHARACTERS),
        "answer": text + ellipsis,
        "accepted": "".join("^" if mark else "." for mark in marks) + "." * len(ellipsis),
    }


def mark_characters(tokenizer: Any, tokens: list[int], drafted: Iterable[bool]) -> tuple[str, list[bool]]:
    """The text, and for each character whether every token with a part in it was drafted."""

    def decode(count: int) -> str:
        return tokenizer.decode(tokens[:count], clean_up_tokenization_spaces=False)

    text, start = decode(len(tokens)), 0
    marks = [True] * len(text)
    for count, is_drafted in zip(range(1, len(tokens) + 1), drafted, strict=False):
        so_far = decode(count)
        end = start
        while end < min(len(so_far), len(text)) and so_far[end] == text[end]:
            end += 1
        ends_within_character = not text.startswith(so_far)
        if not is_drafted:
            for index in range(start, min(end + ends_within_character, len(text))):
                marks[index] = False
        start = end
    for cluster in regex.finditer(r"\X", text):  # a letter stays with its accents, and an emoji whole
        span = slice(*cluster.span())
        marks[span] = [all(marks[span])] * len(cluster[0])
    return text, marks


def _group(name: str, accepted: list[int]) -> Group:
    return {"name": name, "acceptance_length": 1 + fmean(accepted), "rounds": len(accepted)}


def _cut(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[: length // 2]}…{text[-(length // 2 - 1) :]}"
