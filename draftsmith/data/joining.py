"""Joins rows that repeat a chat's history, so that each answer counts once.

A log has a line for each request, and each request holds the chat so far. One pass notes how every row ends,
and which beginnings it repeats. A row that another one continues is then skipped, and the longer row takes
over its answer in the form in which it was logged. Where several rows hold an answer, the first trains on it.
"""

import hashlib
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from draftsmith.data.messages import SHARED_IDS
from draftsmith.data.rows import Chat, parse_row
from draftsmith.data.scratch import open_scratch, packed, unpacked
from draftsmith.data.unusable import UnusableRow
from draftsmith.data.values import decoded
from draftsmith.prefixes import common_length

COUNTS = ("joined", "repeated_requests", "repeated_rows")
TABLES = """
CREATE TABLE ends (row INTEGER PRIMARY KEY, chat, turn, exact, is_logged, answer);
CREATE TABLE beginnings (chat, turn);
CREATE TABLE owners (answer INTEGER PRIMARY KEY, exact);
"""
INDEXES = """
CREATE INDEX ends_by_chat ON ends (chat, exact, is_logged);
CREATE INDEX ends_by_turn ON ends (turn);
CREATE INDEX beginnings_by_chat ON beginnings (chat);
"""
# Of the rows that end alike but for their reasoning or ids, only one is taken over.
STATES = """
SELECT row, is_logged,
    EXISTS (SELECT 1 FROM beginnings WHERE chat = e.chat)
        AND exact = (SELECT min(exact) FROM ends WHERE chat = e.chat),
    row != (SELECT min(row) FROM ends WHERE chat = e.chat AND exact = e.exact AND is_logged = e.is_logged)
FROM ends e
"""
REPEATS_AN_ANSWER = "SELECT 1 FROM beginnings b WHERE EXISTS (SELECT 1 FROM ends WHERE turn = b.turn) LIMIT 1"
# Clients often strip an answer up to here before they send it back.
END_OF_REASONING = re.compile(r"[<\[](/|\|END_)[\w:]*(think|thought|reason)\w*\|?[>\]]", re.IGNORECASE)


@dataclass(frozen=True)
class Answer:
    """A chat's answer, by its place and three hashes, none of reasoning, token ids or the ids of calls."""

    place: int
    prompt: int  # of the tools, options and messages before it
    chat: int  # of those and the answer
    turn: int  # of less of the prompt, so that it stays when a client changes that from turn to turn


class Joiner:
    def __init__(self, rows: Iterable[tuple[Any, bool]]) -> None:
        """Takes each row's value, and whether it came from a request and a response."""
        self.tables = open_scratch(TABLES)
        count = 0
        for count, (value, is_logged) in enumerate(rows, 1):
            self._note(count - 1, value, is_logged)
        self.tables.executescript(INDEXES)
        self.is_kept = bytearray([True]) * count
        self.counts = dict.fromkeys(COUNTS, 0)
        for row, is_logged, is_continued, is_copy in self.tables.execute(STATES):
            if is_copy and is_logged:
                self.counts["repeated_requests"] += 1
            elif is_continued or is_copy:
                self.counts["joined" if is_continued else "repeated_rows"] += 1
            self.is_kept[row] = not (is_continued or (is_copy and is_logged))
        self.shares_answers = bool(self.tables.execute(REPEATS_AN_ANSWER).fetchone())

    def joined(self, value: Any, is_logged: bool) -> Any:
        """The row as it is to be used. Call it in the rows' order, for those that are kept."""
        chat = _parse(value) if is_logged or self.shares_answers else None
        if not isinstance(chat, Chat):
            return value
        answers, whole = _hashes(chat, is_logged)
        messages, exact = list(chat.messages), _hash(whole, chat.messages) if answers else 0
        last_prompt = np.array([])
        for answer in answers:
            message = messages[answer.place]
            if answer.place < len(messages) - 1:
                message = self._settle(message, answer, exact, is_logged)
            # Each prompt repeats the one before, which would make the row quadratic in its turns.
            if ids := message.get("prompt_token_ids"):
                prompt = np.array(ids)
                if shared := common_length(prompt[:-1], last_prompt):
                    message = message | {SHARED_IDS: shared, "prompt_token_ids": ids[shared:]}
                last_prompt = prompt
            messages[answer.place] = message
        if messages == chat.messages:
            return value
        fields = {"tools": chat.tools, "chat_template_kwargs": chat.template_options}
        return {"messages": messages, **fields, "category": decoded(value).get("category")}

    def _note(self, row: int, value: Any, is_logged: bool) -> None:
        if (parsed := _parse(value)) is None:
            return
        turn = stored = None
        if not isinstance(parsed, Chat):
            whole = exact = _hash(vars(parsed))
        else:
            answers, whole = _hashes(parsed, is_logged)
            exact = _hash(whole, parsed.messages)
            if answers and answers[-1].place == len(parsed.messages) - 1:
                turn, stored = answers.pop().turn, _logged_form(parsed.messages[-1])
            begun = [pair for each in answers for pair in ((each.prompt, None), (each.chat, each.turn))]
            self.tables.executemany("INSERT INTO beginnings VALUES (?, ?)", begun)
        entry = row, whole, turn, exact, is_logged, stored
        self.tables.execute("INSERT INTO ends VALUES (?, ?, ?, ?, ?, ?)", entry)

    def _settle(self, message: dict, answer: Answer, exact: int, is_logged: bool) -> dict:
        """An answer in a row's history: as it was logged, as it stands, or as context only."""
        query = "SELECT answer FROM ends WHERE chat = ? ORDER BY exact LIMIT 1"
        if found := self.tables.execute(query, (answer.chat,)).fetchone():
            plain = {key: item for key, item in message.items() if key != "weight"}
            logged = plain | (unpacked(found[0]) if found[0] else {"content": message["content"].strip()})
            return logged if self._claim(answer.chat, exact) else message | {"weight": 0}
        # Its own row may have had another prompt, and then trains on it there.
        has_row = self.tables.execute("SELECT 1 FROM ends WHERE turn = ?", (answer.turn,)).fetchone()
        is_trained_elsewhere = has_row or (is_logged and not self._claim(answer.turn, exact))
        return message | {"weight": 0} if is_trained_elsewhere else message

    def _claim(self, answer: int, exact: int) -> bool:
        self.tables.execute("INSERT OR IGNORE INTO owners VALUES (?, ?)", (answer, exact))
        return (
            self.tables.execute("SELECT exact FROM owners WHERE answer = ?", (answer,)).fetchone()[0] == exact
        )


def _parse(value: Any) -> Any:
    """None for a row that takes no part: an unusable one, or a chat whose answers are regenerated."""
    try:
        parsed = parse_row(value)
    except UnusableRow:
        return None
    return None if isinstance(parsed, Chat) and parsed.vocabulary_id else parsed


def _hashes(chat: Chat, is_logged: bool) -> tuple[list[Answer], int]:
    """The chat's answers, and the hash of all of it. A last place for an answer counts for nothing."""
    messages = chat.messages[:-1] if chat.messages[-1]["content"] is None else chat.messages
    whole = _hash(chat.tools, chat.template_options)
    answers, before = [], 0
    for place, message in enumerate(messages):
        own = _hash(*_visible(message))
        prompt, whole = whole, _mix(whole, own)
        if message["role"] == "assistant" and message["content"] is not None:
            answers.append(Answer(place, prompt, whole, _mix(before, own)))
        # A log may also trim old turns, so one message stands for the prompt. In other data that would
        # confuse chats that merely share a "Thanks" and its reply.
        if message["role"] != "system":
            before = own if is_logged else _mix(before, own)
    return answers, whole


def _visible(message: dict) -> tuple:
    """What a client can be counted on to send back unchanged."""
    content = message["content"]
    if message["role"] != "assistant" or content is None:
        return message["role"], content
    calls = [call["function"] for call in message.get("tool_calls", [])]
    return "assistant", END_OF_REASONING.split(content)[-1].strip(), calls


def _logged_form(answer: dict) -> bytes | None:
    """None if its copy in a history says it all. Calls stay those of the history, whose results name them."""
    form = {key: item for key, item in answer.items() if key not in ("role", "tool_calls")}
    return None if form == {"content": _visible(answer)[1]} else packed(form)


_encode = json.JSONEncoder(sort_keys=True, default=str).encode


def _hash(*values: Any) -> int:
    return int.from_bytes(hashlib.sha256(_encode(values).encode()).digest()[:8], signed=True)


def _mix(first: int, second: int) -> int:
    return int.from_bytes(hashlib.sha256(b"%d %d" % (first, second)).digest()[:8], signed=True)
