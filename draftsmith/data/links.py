"""Lines of a log that name each other by id: a batch's input and output, and `previous_response_id`."""

import sqlite3
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from draftsmith.data.apis import from_items
from draftsmith.data.logs import Exchange, as_rows, find_exchange, following_the_api, is_responses_api
from draftsmith.data.scratch import open_scratch, packed, unpacked
from draftsmith.data.unusable import UnusableRow
from draftsmith.data.values import MAX_ROW_CHARACTERS, TOO_LONG, within_limits
from draftsmith.errors import UserError

TABLES = """
CREATE TABLE inputs (id, folder, request, UNIQUE (id, folder, request));
CREATE TABLE outputs (id, folder, UNIQUE (id, folder));
CREATE TABLE responses (id PRIMARY KEY, previous, size, messages);
"""


class LogReader:
    def __init__(self, read_all: Callable[[], Iterable[tuple[str, Any]]]) -> None:
        """`read_all` gives each row's source and value. It is called only if a line names another."""
        self.read_all = read_all

    def rows(self, source: str, value: Any) -> list | None:
        """None if the row is not from a log. A batch's input gives none of its own, if it has an output."""
        try:
            with following_the_api():
                if not (exchange := find_exchange(value)):
                    return None
                return [within_limits(row) for row in self._rows(exchange, _folder(source))]
        except UnusableRow as problem:
            return [problem]

    def _rows(self, exchange: Exchange, folder: str) -> list[dict]:
        if _is_batch_input(exchange) and self._has_output(exchange, folder):
            return []
        if exchange.request is None and not exchange.failure:
            exchange = replace(exchange, request=self._find_input(exchange, folder))
        previous = None if exchange.failure else (exchange.request or {}).get("previous_response_id")
        return as_rows(exchange, self._history(previous))

    def _has_output(self, exchange: Exchange, folder: str) -> bool:
        """An output belongs to the input in its own folder, and to another's only if there is none."""
        query = """SELECT 1 FROM outputs WHERE id = ?1 AND folder = ?2 UNION ALL
            SELECT 1 FROM outputs o WHERE id = ?1 AND NOT EXISTS
            (SELECT 1 FROM inputs WHERE id = ?1 AND folder = o.folder) LIMIT 1"""
        return bool(self._tables.execute(query, (exchange.batch_id, folder)).fetchone())

    def _find_input(self, exchange: Exchange, folder: str) -> dict | None:
        query, name = "SELECT DISTINCT request FROM inputs WHERE id = ?", exchange.batch_id
        found = self._tables.execute(f"{query} AND folder = ? LIMIT 2", (name, folder)).fetchall()
        found = found or self._tables.execute(f"{query} LIMIT 2", (name,)).fetchall()
        if len(found) > 1:
            raise UserError(
                f"Several batch requests have the custom_id '{name}', so its output in {folder} could belong "
                "to either. Put each batch's input and output files in a folder of their own."
            )
        return unpacked(found[0][0]) if found else None

    def _history(self, previous: str | None) -> list[dict]:
        turns, size = [], 0
        while previous:
            query = "SELECT previous, size, messages FROM responses WHERE id = ?"
            if not (found := self._tables.execute(query, (str(previous),)).fetchone()):
                raise UnusableRow("the response that it continues is not in the log", str(previous))
            previous, size = found[0], size + found[1]
            turns.append(found[2])
            if size > MAX_ROW_CHARACTERS:  # which also ends a circle of ids
                raise UnusableRow(TOO_LONG)
        return [message for turn in reversed(turns) for message in unpacked(turn)]

    @cached_property
    def _tables(self) -> sqlite3.Connection:
        tables = open_scratch(TABLES)
        for source, value in self.read_all():
            with suppress(UnusableRow), following_the_api():  # reported when the row is read for use
                if exchange := find_exchange(value):
                    _store(tables, exchange, _folder(source))
        return tables


def _store(tables: sqlite3.Connection, exchange: Exchange, folder: str) -> None:
    request, response, name = exchange.request, exchange.response, exchange.batch_id
    if request is None:
        tables.execute("INSERT OR IGNORE INTO outputs VALUES (?, ?)", (name, folder))
    elif _is_batch_input(exchange):
        tables.execute("INSERT OR IGNORE INTO inputs VALUES (?, ?, ?)", (name, folder, packed(request)))
    elif is_responses_api(response) and not exchange.failure:
        messages = from_items(request["input"]) + from_items(response["output"])
        previous = str(request.get("previous_response_id") or "")
        entry = str(response["id"]), previous, len(str(messages)), packed(messages)
        tables.execute("INSERT OR IGNORE INTO responses VALUES (?, ?, ?, ?)", entry)


def _is_batch_input(exchange: Exchange) -> bool:
    return bool(exchange.batch_id) and exchange.response is None and not exchange.failure


@lru_cache(1)
def _folder(source: str) -> str:
    return ascii(str(Path(source).parent))[1:-1]  # SQLite takes no name that is not UTF-8
