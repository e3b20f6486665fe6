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

from draftsmith.data.rows import UnusableRow
from draftsmith.data.sources import read_rows
from draftsmith.data.template import load_template
from draftsmith.data.tokenise import RowTokeniser
from draftsmith.engines.conversation import Conversation, Reasons, Turn, outline, parse_chat
from draftsmith.engines.generate import generate
from draftsmith.engines.regenerated_file import RegeneratedFile, open_regenerated
from draftsmith.engines.sampling import Sampling
from draftsmith.engines.target import Target, load_target
from draftsmith.errors import UserError
from draftsmith.recipe import Recipe
from draftsmith.spec import default_device, read_target

WINDOW_BATCHES = 16  # read ahead, so that prompts of like length can share a batch
LOG_SECONDS = 60

logger = logging.getLogger(__name__)


def regenerate(recipe: Recipe, target: Target | None = None) -> dict[str, Any]:
    """Answer the chats that `recipe.regenerated_file` lacks. The target is loaded only if there are any."""
    job = _Job(recipe)
    # A first pass refuses unreadable sources before anything is written, and sizes the progress bar.
    total = sum(1 for _ in read_rows(recipe.data.train, recipe.data.max_rows))
    if recipe.data.regenerate and recipe.data.validation:
        _check_validation(recipe)
    path = recipe.regenerated_file
    with open_regenerated(path, job.settings(), recipe.data.train) as file:
        turns = job.first_turns(file)
        window = recipe.regenerate.batch_size * WINDOW_BATCHES
        if waiting := list(itertools.islice(turns, window)):
            target = target or load_target(recipe.target, default_device())
            console = Console(stderr=True)
            with Progress(console=console, disable=not console.is_terminal, transient=True) as progress:
                bar = progress.add_task("Regenerating", total=total)
                while waiting:
                    for conversation in job.answer(target, waiting):
                        file.append(conversation.key, conversation.as_row())
                        progress.update(bar, completed=job.counts["generated"] + job.counts["resumed"])
                    waiting += itertools.islice(turns, window)
        stale = file.keep(job.keys)
        rows = len(file.offsets) - stale

    counts = job.counts
    if not counts["generated"] + counts["resumed"]:
        raise UserError("\n  ".join(["No row of data.train can be regenerated.", *job.dropped.lines()]))
    for line in job.dropped.lines():
        logger.warning("Dropped %s", line)
    for line in job.shortened.lines():
        logger.warning("Ended early %s", line)
    if stale:
        logger.info("%d chats that are no longer in the data have moved to %s.", stale, file.unused_path)
    if counts["generated"]:
        logger.info(
            "%s holds %d chats. %d new answers were cut at the token limit.", path, rows, counts["cut"]
        )
    reasons = {"dropped": dict(job.dropped), "shortened": dict(job.shortened)}
    return {"file": str(path), "rows": rows, "stale": stale, **counts, **reasons}


def _check_validation(recipe: Recipe) -> None:
    """Training would refuse it too, but only after all the answers have been generated."""
    rows = map(RowTokeniser(recipe), read_rows(recipe.data.validation))
    if not any(row.samples for row in rows):
        raise UserError(
            "No row of data.validation has a usable answer, and only data.train is regenerated. "
            "Remove data.validation to hold out some regenerated chats."
        )


class _Job:
    def __init__(self, recipe: Recipe) -> None:
        self.recipe, self.options = recipe, recipe.regenerate
        self.template = load_template(recipe.target, recipe.data.chat_template, recipe.data.template_options)
        self.max_length = min(recipe.data.max_length, read_target(recipe.target).max_positions)
        self.sampling = Sampling(self.options.temperature, self.options.top_k, self.options.top_p)
        self.keys: list[str] = []  # in the input's order
        self.counts = dict.fromkeys(("resumed", "generated", "answers", "tokens", "cut"), 0)
        self.dropped, self.shortened = Reasons(), Reasons()
        self.logged_at = time.monotonic()

    def settings(self) -> dict[str, Any]:
        """All that shapes an answer, by recipe key."""
        data, model = self.recipe.data, self.recipe.target.model
        own = self.template.tokenizer.chat_template
        text = data.chat_template.read_text("utf-8-sig") if data.chat_template else own
        return {
            "target.model": str(Path(model).resolve()) if Path(model).is_dir() else model,
            "data.chat_template": _digest([text, self.template.vocabulary_id]),
            "data.template_options": data.template_options,
            "data.max_length": data.max_length,
            **{
                f"regenerate.{key}": value
                for key, value in self.options
                if key not in ("output", "batch_size")
            },
        }

    def first_turns(self, file: RegeneratedFile) -> Iterator[Turn]:
        copies: Counter[str] = Counter()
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
                limits = (self.options.max_new_tokens, self.max_length)
                yield Conversation(messages, chat.tools, self.template, *limits, key, place).next_turn()
            except UnusableRow as error:
                self.dropped.add(place, error)

    def answer(self, target: Target, waiting: list[Turn]) -> Iterator[Conversation]:
        """Yield each conversation once it has all the answers it can get."""
        for turn in generate(target, waiting, self.sampling, self.template.stop_ids, self.options.batch_size):
            conversation = turn.conversation
            conversation.add_answer(turn.answer)
            self._count(turn)
            if conversation.has_next_turn and not conversation.is_cut:
                try:
                    waiting.append(conversation.next_turn())
                    continue
                except UnusableRow as error:
                    self.shortened.add(conversation.place, error)
            self.counts["generated"] += 1
            yield conversation

    def _count(self, turn: Turn) -> None:
        self.counts["answers"] += 1
        self.counts["tokens"] += len(turn.answer)
        self.counts["cut"] += turn.conversation.is_cut
        if time.monotonic() - self.logged_at > LOG_SECONDS:
            self.logged_at = time.monotonic()
            logger.info("Regenerated %(generated)d chats and %(tokens)d tokens so far", self.counts)


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:24]
