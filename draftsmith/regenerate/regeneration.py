"""Replace the answers in the training chats with the target's own."""

import hashlib
import itertools
import json
import logging
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import Progress

from draftsmith.data.sources import read_rows
from draftsmith.data.tokenise import RowTokeniser
from draftsmith.data.unusable import Reasons, UnusableRow
from draftsmith.errors import UserError
from draftsmith.recipe.schema import Recipe
from draftsmith.regenerate.answerers import REFUSED, Answerer, open_answerer
from draftsmith.regenerate.chat_file import Author, RegeneratedFile, open_regenerated
from draftsmith.regenerate.conversation import Conversation, Turn, outline, parse_chat
from draftsmith.run_directory import RunDirectory
from draftsmith.target.fingerprint import find_fingerprint
from draftsmith.target.model import Target
from draftsmith.wording import count

SHAPING_KEYS = ("max_new_tokens", "temperature", "top_p", "top_k")
LOG_SECONDS = 60
MAX_REFUSED, MAX_REFUSED_SHARE = 100, 0.1  # past both, the fault is the server's and not the rows'

logger = logging.getLogger(__name__)
progress_logger = logger.getChild("progress")


def regenerate(recipe: Recipe, target: Target | None = None) -> dict[str, Any]:
    """Answer the chats that the regenerated file lacks. Nothing is loaded or started if there are none.

    Of the ranks of a run, whichever locks the file first does the work, and frees the GPUs before it lets go.
    """
    job = _Job(recipe)
    # A first pass refuses unreadable sources before anything is written, and sizes the progress bar.
    total = sum(1 for _ in read_rows(recipe.data.train, recipe.data.max_rows))
    if recipe.data.regenerate and recipe.data.validation:
        _check_validation(recipe, job.tokeniser)
    path = RunDirectory.of(recipe).regenerated
    with open_regenerated(path, _author(recipe), job.settings(), recipe.data.train) as file:
        turns = job.first_turns(file)
        if first := next(turns, None):
            progress_logger.info("Regenerating the answers of %s with the target.", count(total, "chat"))
            console = Console(stderr=True)
            with (
                open_answerer(recipe, job.tokeniser, target) as answerer,
                Progress(console=console, disable=not console.is_terminal, transient=True) as progress,
            ):
                bar = progress.add_task("Regenerating", total=total)
                for conversation in job.answer(answerer, itertools.chain([first], turns)):
                    file.append(conversation.key, conversation.as_row())
                    progress.update(bar, completed=job.counts["generated"] + job.counts["resumed"])
        if job.refused:
            file.notes.refused |= job.refused
            file.save_notes()
        stale = file.keep(job.keys)
        rows = len(file.offsets) - stale

    counts = job.counts
    if not counts["generated"] + counts["resumed"]:
        raise job.dropped.error("No row of data.train can be regenerated.")
    job.dropped.warn("chat", "could not be regenerated")
    job.shortened.warn("chat", "ended early")
    if stale:
        logger.info("Moved %s, no longer in the data, to %s.", count(stale, "chat"), file.unused_path)
    if counts["generated"]:
        logger.info("%s holds %s.", path, count(rows, "chat"))
    if counts["cut"]:
        cut = count(counts["cut"], "new answer was", "new answers were")
        logger.info("%s cut at regenerate.max_new_tokens or data.max_length.", cut)
    reasons = {"dropped": dict(job.dropped), "shortened": dict(job.shortened)}
    return {"file": str(path), "rows": rows, "stale": stale, **counts, **reasons}


def _author(recipe: Recipe) -> Author:
    model = recipe.target.model
    return Author(str(Path(model).resolve()) if Path(model).is_dir() else model, find_fingerprint(model))


def _check_validation(recipe: Recipe, tokeniser: RowTokeniser) -> None:
    """Training would refuse it too, but only after all the answers have been generated."""
    rows = map(tokeniser, read_rows(recipe.data.validation))
    if not any(row.samples for row in rows):
        raise UserError(
            "No row of data.validation has a usable answer, and only data.train is regenerated. "
            "Remove data.validation to hold out some regenerated chats."
        )


class _Job:
    def __init__(self, recipe: Recipe) -> None:
        self.recipe, self.options = recipe, recipe.regenerate
        self.tokeniser = RowTokeniser(recipe)
        self.template = self.tokeniser.template
        self.keys: list[str] = []  # in the input's order
        self.counts = dict.fromkeys(("resumed", "generated", "answers", "tokens", "cut"), 0)
        self.dropped, self.shortened = Reasons(), Reasons()
        self.refused: dict[str, str] = {}  # by key
        self.logged_at = time.monotonic()

    def settings(self) -> dict[str, Any]:
        """All that shapes an answer besides the target, by recipe key."""
        data = self.recipe.data
        return {
            "data.chat_template": _digest([self.template.renderer.source, self.template.vocabulary_id]),
            "data.template_options": data.template_options,
            "data.max_length": data.max_length,
            **{f"regenerate.{key}": getattr(self.options, key) for key in SHAPING_KEYS},
        }

    def first_turns(self, file: RegeneratedFile) -> Iterator[Turn]:
        copies: Counter[str] = Counter()
        # A late answer to a dropped row would change the data, and the run could no longer resume.
        is_training = any(RunDirectory.of(self.recipe).checkpoints.glob("*"))
        for row in read_rows(self.recipe.data.train, self.recipe.data.max_rows):
            place = f"{row.source}:{row.number}"
            try:
                chat = parse_chat(row.value)
                messages = outline(chat)
                digest = _digest([messages, chat.tools])
                copies[digest] += 1
                key = f"{digest}-{copies[digest]}"
                self.keys.append(key)
                if file.has(key):
                    self.counts["resumed"] += 1
                    continue
                if is_training and key in file.notes.refused:
                    raise UnusableRow(REFUSED, file.notes.refused[key])
                limits = (self.options.max_new_tokens, self.tokeniser.max_length)
                category = row.value.get("category") if isinstance(row.value, dict) else None
                yield Conversation(
                    messages, chat.tools, self.template, *limits, key, place, category
                ).next_turn()
            except UnusableRow as error:
                self.dropped.add(place, error)

    def answer(self, answerer: Answerer, turns: Iterator[Turn]) -> Iterator[Conversation]:
        """Yield each conversation once it has all the answers it can get."""
        refused = 0
        for turn, problem in answerer.answer(turns):
            conversation, done = turn.conversation, self.counts["generated"] + self.counts["resumed"]
            refused += bool(problem)
            if problem and refused > max(MAX_REFUSED, MAX_REFUSED_SHARE * done):
                raise UserError(f"Stopped after {refused} refusals. For {conversation.place}, {problem}.")
            if problem and not conversation.messages:
                self.dropped.add(conversation.place, problem)
                self.refused[conversation.key] = problem.detail
                continue
            if not problem:
                conversation.add_answer(turn.answer)
                self._count(turn)
                if conversation.has_next_turn and not conversation.is_cut:
                    try:
                        answerer.waiting.append(conversation.next_turn())
                        continue
                    except UnusableRow as error:
                        problem = error
            if problem:
                self.shortened.add(conversation.place, problem)
            self.counts["generated"] += 1
            yield conversation

    def _count(self, turn: Turn) -> None:
        self.counts["answers"] += 1
        self.counts["tokens"] += len(turn.answer)
        self.counts["cut"] += turn.conversation.is_cut
        if time.monotonic() - self.logged_at > LOG_SECONDS:
            self.logged_at = time.monotonic()
            chats, tokens = count(self.counts["generated"], "chat"), count(self.counts["tokens"], "token")
            progress_logger.info("Regenerated %s and %s so far.", chats, tokens)


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:24]
