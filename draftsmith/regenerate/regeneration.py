"""Replace the answers in the training chats with the target's own."""

import hashlib
import json
import logging
import time
from collections import Counter
from collections.abc import Generator, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import Progress

from draftsmith.data.sources import identify, read_rows, warn_of_reading
from draftsmith.data.tokenise import RowTokeniser
from draftsmith.data.unusable import MAX_PLACES, Reasons, UnusableRow
from draftsmith.errors import UserError
from draftsmith.recipe.schema import Recipe
from draftsmith.regenerate.answerers import REFUSED, Answerer, is_served, open_answerer, suggest_engine
from draftsmith.regenerate.backlog import read_backlog, write_backlog
from draftsmith.regenerate.chat_file import Author, RegeneratedFile, locked, stamped_line, writing
from draftsmith.regenerate.conversation import Conversation, Turn, outline, parse_chat
from draftsmith.regenerate.receipt import read_receipt, write_receipt
from draftsmith.regenerate.team import Team, join_team
from draftsmith.run_directory import RunDirectory
from draftsmith.target.fingerprint import find_fingerprint
from draftsmith.target.model import Target
from draftsmith.wording import count

SHAPING_KEYS = ("max_new_tokens", "temperature", "top_p", "top_k")
LOG_SECONDS = 60
MAX_REFUSED, MAX_REFUSED_SHARE = 100, 0.1  # past both, the fault is the server's and not the rows'

logger = logging.getLogger(__name__)


def regenerate(recipe: Recipe, target: Target | None = None) -> dict[str, Any]:
    """Answer the chats that the regenerated file lacks. Nothing is loaded or started if there are none.

    Every rank of a run calls this. The first reads the input and owns the file, and the others help it.
    """
    with join_team() as team:
        if team.rank == 0:
            summary = _lead(_Job(recipe, team, target))
            team.send("summary", summary)
            return summary
        if backlog := team.receive("backlog", 0):
            _help(_Job(recipe, team, target), backlog)
        return team.receive("summary", 0)


def _lead(job: "_Job") -> dict[str, Any]:
    recipe, data = job.recipe, job.recipe.data
    inputs = [identify(data.train), data.fields]
    if data.regenerate and data.validation:
        _check_validation(recipe, job.tokeniser)
    path, author = RunDirectory.of(recipe).regenerated, _author(recipe)
    request = _digest([data.train, inputs, data.max_rows, author.fingerprint, job.settings()])
    with locked(path, data.train):
        summary = read_receipt(path, request)
        if summary and (job.is_training or REFUSED not in summary["dropped"]):
            job.team.send("backlog", None)
            summary |= {"file": str(path)}
        else:
            with path.open("a+b") as handle:
                summary = _complete(job, RegeneratedFile(path, handle, author, job.settings()))
            if author.fingerprint:
                later: dict[str, Any] = dict.fromkeys([*job.counts, "stale"], 0) | {
                    "resumed": summary["rows"],
                    "shortened": {},
                }
                write_receipt(path, request, summary | later)

    Reasons(summary["dropped"]).warn("chat", "could not be regenerated")
    Reasons(summary["shortened"]).warn("chat", "ended early")
    if summary["generated"]:
        logger.info("%s holds %s.", path, count(summary["rows"], "chat"))
    if summary["cut"]:
        cut = count(summary["cut"], "new answer was", "new answers were")
        logger.info("%s cut at regenerate.max_new_tokens or data.max_length.", cut)
    return summary


def _complete(job: "_Job", file: RegeneratedFile) -> dict[str, Any]:
    team, folder = job.team, file.new_work_folder()
    total = write_backlog(folder, job.missing_chats(file))
    warn_of_reading(job.recipe.data.train, job.recipe)
    ranks = team.size if total and not is_served(job.recipe, job.target) else 1
    share = -(-total // ranks)
    backlog = {
        "folder": folder.relative_to(file.path.parent).as_posix(),
        "share": share,
        "settings": file.settings,
    }
    team.send("backlog", backlog if ranks > 1 else None)
    if total:
        on_ranks = f", on {ranks} ranks" if ranks > 1 else ""
        logger.info("Regenerating the answers of %s with the target%s.", count(total, "chat"), on_ranks)
        if not is_served(job.recipe, job.target):
            suggest_engine(job.recipe)
        console = Console(stderr=True)
        with (
            Progress(console=console, disable=not console.is_terminal, transient=True) as progress,
            closing(job.work(folder, share)) as conversations,  # an error here must stop the engines too
        ):
            bar = progress.add_task("Regenerating", total=share)
            for conversation in conversations:
                file.append(conversation.key, conversation.as_row())
                progress.advance(bar)
    for rank in range(1, ranks):
        job.add_tally(team.receive("tally", rank))
    file.collect()
    if job.refused:
        file.notes.refused |= job.refused
        file.save_notes()
    stale = file.keep(job.keys)
    if not job.counts["generated"] + job.counts["resumed"]:
        raise job.dropped.error("No row of data.train can be regenerated.")
    if stale:
        logger.info("Moved %s, no longer in the data, to %s.", count(stale, "chat"), file.unused_path)
    return {"file": str(file.path), "rows": len(file.offsets) - stale, "stale": stale, **job.tally()}


def _help(job: "_Job", backlog: dict[str, Any]) -> None:
    """Each answer goes straight to a file of this rank's own, which outlasts any rank's death."""
    folder = RunDirectory.of(job.recipe).regenerated.parent / backlog["folder"]
    path = folder / f"rank-{job.team.rank}"
    with writing(path):
        for conversation in job.work(folder, backlog["share"]):
            with path.open("ab") as file:
                file.write(stamped_line(conversation.key, backlog["settings"], conversation.as_row()))
    job.team.send("tally", job.tally())


def _author(recipe: Recipe) -> Author:
    model = recipe.target.model
    return Author(
        str(Path(model).resolve()) if Path(model).is_dir() else model, find_fingerprint(recipe.target)
    )


def _check_validation(recipe: Recipe, tokeniser: RowTokeniser) -> None:
    """Training would refuse it too, but only after all the answers have been generated."""
    rows = map(tokeniser, read_rows(recipe.data.validation, None, recipe))
    if not any(row.samples for row in rows):
        raise UserError(
            "No row of data.validation has a usable answer, and only data.train is regenerated. "
            "Remove data.validation to hold out some regenerated chats."
        )


class _Job:
    def __init__(self, recipe: Recipe, team: Team, target: Target | None) -> None:
        self.recipe, self.options, self.team, self.target = recipe, recipe.regenerate, team, target
        # A late answer to a dropped row would change the data, and the run could no longer resume.
        self.is_training = any(RunDirectory.of(recipe).checkpoints.glob("*"))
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

    def tally(self) -> dict[str, Any]:
        return {**self.counts, "dropped": dict(self.dropped), "shortened": dict(self.shortened)}

    def add_tally(self, tally: dict[str, Any]) -> None:
        for name in self.counts:
            self.counts[name] += tally[name]
        for reasons, others in ((self.dropped, tally["dropped"]), (self.shortened, tally["shortened"])):
            for reason, other in others.items():
                entry = reasons.setdefault(reason, other | {"count": 0, "places": []})
                entry["count"] += other["count"]
                entry["places"] = (entry["places"] + other["places"])[:MAX_PLACES]

    def missing_chats(self, file: RegeneratedFile) -> Iterator[dict[str, Any]]:
        """The first has room for an answer. The rest are tokenised only by the rank that takes them."""
        if self.is_training and file.is_outdated:
            logger.info(
                "This run trains on %s as an earlier version wrote it, so that it can resume.", file.path
            )
            self.keys, self.counts["resumed"] = list(file.offsets), len(file.offsets)
            return
        copies: Counter[str] = Counter()
        has_work = False
        for row in read_rows(self.recipe.data.train, self.recipe.data.max_rows, self.recipe):
            place = f"{row.source}:{row.number}"
            try:
                chat = parse_chat(row.value)
                messages = outline(chat)
                digest = _digest([messages, chat.tools, *filter(None, [chat.template_options])])
                copies[digest] += 1
                key = f"{digest}-{copies[digest]}"
                self.keys.append(key)
                if file.has(key):
                    self.counts["resumed"] += 1
                    continue
                if self.is_training and key in file.notes.refused:
                    raise UnusableRow(REFUSED, file.notes.refused[key])
                category = row.value.get("category") if isinstance(row.value, dict) else None
                category = category if isinstance(category, str) else None
                missing = {
                    "outline": messages,
                    "tools": chat.tools,
                    "key": key,
                    "place": place,
                    "category": category,
                    "options": chat.template_options,
                }
                if not has_work:
                    self._first_turn(missing)
                    has_work = True
                yield missing
            except UnusableRow as error:
                self.dropped.add(place, error)

    def _first_turn(self, chat: dict[str, Any]) -> Turn:
        new, longest = self.options.max_new_tokens, self.tokeniser.max_length
        return Conversation(
            template=self.template, max_new_tokens=new, max_length=longest, **chat
        ).next_turn()

    def _first_turns(self, chats: Iterator[dict[str, Any]]) -> Iterator[Turn]:
        for chat in chats:
            try:
                yield self._first_turn(chat)
            except UnusableRow as error:
                self.dropped.add(chat["place"], error)

    def work(self, folder: Path, share: int) -> Generator[Conversation]:
        """Take a chat from the backlog whenever there is room for one, and yield it once it is answered."""
        turns = self._first_turns(read_backlog(folder, self.team.tickets()))
        with open_answerer(self.recipe, self.tokeniser, self.target, share) as answerer:
            yield from self.answer(answerer, turns)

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
                if conversation.has_next_turn and not conversation.ends_in_cut_answer:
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
            where = " on this rank" if self.team.size > 1 else ""
            logger.info("Regenerated %s and %s%s so far.", chats, tokens, where)


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:24]
