"""The data as it will be once the target has answered its prompts."""

import bisect
import heapq
import random
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from draftsmith.data.build import HELD_OUT_SHARE, MAX_HELD_OUT
from draftsmith.data.forest import ChatForest
from draftsmith.data.sources import Row, read_rows
from draftsmith.data.template import ChatTemplate, load_template
from draftsmith.data.unusable import UnusableRow
from draftsmith.errors import UserError
from draftsmith.plan.workload import ASSUMED_SAMPLES, Workload
from draftsmith.prefixes import Forest, find_forest
from draftsmith.recipe.schema import Recipe
from draftsmith.regenerate.conversation import answer_places, outline, parse_chat
from draftsmith.run_directory import RunDirectory
from draftsmith.target.info import longest_sample

SURVEYED_ROWS, ASSUMED_PROMPT_TOKENS = 256, 300
MIN_ANSWER_TOKENS, ANSWER_SHARE = 256, 0.25  # the default answer, as a share of regenerate.max_new_tokens
FINISHED_SHARE = 0.95  # of the rows: a file with this many chats is taken to lack only dropped ones


@dataclass(frozen=True)
class Answers:
    """What is left to regenerate. The arrays have an entry for each surveyed chat."""

    chats: int
    chats_left: int
    answer_tokens: int
    prompts: np.ndarray
    generated: np.ndarray
    openings: Forest  # what their prompts share
    note: str

    def workload(self, recipe: Recipe) -> Workload:
        lengths, prompts = self.prompts + self.generated, self.prompts
        indices, share = np.arange(self.chats), recipe.data.validation_fraction
        held_out = (
            min(round(HELD_OUT_SHARE * self.chats), MAX_HELD_OUT)
            if share is None
            else int(share * self.chats)
        )
        held_out = 0 if recipe.data.validation else held_out

        def mask(index: int) -> np.ndarray:
            return np.arange(lengths[index % len(lengths)]) >= prompts[index % len(lengths)]

        whole, parents, shared = (
            np.resize(column, self.chats) for column in (lengths, self.openings.parents, self.openings.shared)
        )
        forest = ChatForest(whole, parents, shared, whole - shared, indices)
        return Workload(forest, indices[held_out:], indices[:held_out], mask)


def find_answers(recipe: Recipe, answer_tokens: int | None) -> Answers | None:
    """None if the run regenerates nothing, or has done so already."""
    run, limit, max_length = RunDirectory.of(recipe), recipe.regenerate.max_new_tokens, longest_sample(recipe)
    if not recipe.data.regenerate or (run.regenerated.exists() and run.saved_steps()):
        return None
    rows, surveyed = _survey(recipe)
    chats, done = rows or recipe.data.max_rows or ASSUMED_SAMPLES, 0
    if run.regenerated.is_file():
        with run.regenerated.open("rb") as file:
            done = sum(1 for _ in file)
    if done >= FINISHED_SHARE * chats:
        return None
    answer_tokens = min(answer_tokens or max(int(ANSWER_SHARE * limit), MIN_ANSWER_TOKENS), limit)
    measured = _measure(recipe, surveyed, max_length, is_cut=answer_tokens == limit)
    assumed = np.arange(min(ASSUMED_PROMPT_TOKENS, max_length // 2)), 1
    tokens, turns = zip(*measured or [assumed], strict=True)
    openings = find_forest(tokens)
    prompts = openings.lengths
    if measured:
        chats = round(chats * len(measured) / len(surveyed))
    generated = np.minimum(np.array(turns) * answer_tokens, max_length - prompts)
    source = f"as in {len(measured):,} of them" if measured else "since none could be read"
    note = (
        f"An answer has {answer_tokens:,} tokens (--answer-tokens), within regenerate.max_new_tokens, and a "
        f"chat at most {max_length:,}. The data is {chats:,} samples with {prompts.mean():,.0f} tokens of "
        f"prompts ({source}) and {generated.mean():,.0f} of answers."
    )
    return Answers(chats, max(chats - done, 0), answer_tokens, prompts, generated, openings, note)


def _survey(recipe: Recipe) -> tuple[int, list[Row]]:
    """The number of rows, and some of them drawn at random, in one pass."""
    drawn: list[tuple[float, int, Row]] = []
    rows, draw = 0, random.Random(0).random
    try:
        for rows, row in enumerate(read_rows(recipe.data.train, recipe.data.max_rows, recipe), 1):
            (heapq.heappush if rows <= SURVEYED_ROWS else heapq.heappushpop)(drawn, (draw(), rows, row))
    except UserError:
        return 0, []
    return rows, [row for _, _, row in drawn]


def _measure(recipe: Recipe, rows: list[Row], max_length: int, is_cut: bool) -> list[tuple[np.ndarray, int]]:
    """The last prompt, with its answers left empty, and the number of answers, for each usable chat."""
    try:
        template = load_template(recipe.target, recipe.data.chat_template, recipe.data.template_options)
    except UserError:
        return []
    measured = []
    for row in rows:
        with suppress(UnusableRow):
            measured.append(_measure_chat(row, template, max_length, is_cut))
    return measured


def _measure_chat(row: Row, template: ChatTemplate, max_length: int, is_cut: bool) -> tuple[np.ndarray, int]:
    """A chat ends before a prompt that is too long, and with a cut answer that the next turn would follow."""
    chat = parse_chat(row.value)
    parts = outline(chat)
    places = answer_places(parts[: parts.index(None) + 1] if is_cut and None in parts else parts)
    messages = [message or {"role": "assistant", "content": ""} for message in parts]

    def prompt(place: int) -> list[int]:
        return template.prompt(messages[:place], chat.tools, chat.template_options)

    if not (answers := bisect.bisect_left(places, max_length, key=lambda place: len(prompt(place)))):
        raise UnusableRow("no answer is left within data.max_length")
    return np.array(prompt(places[answers - 1])), answers
