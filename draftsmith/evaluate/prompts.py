"""Prompts to evaluate on, from any file that training could read."""

import logging

from draftsmith.data.rows import Chat, UnusableRow
from draftsmith.data.sources import read_rows
from draftsmith.engines.conversation import Reasons, parse_chat
from draftsmith.errors import UserError

logger = logging.getLogger(__name__)


def read_prompts(sources: list[str], limit: int | None = None) -> list[Chat]:
    """The first `limit` chats. Any answers that they hold only mark where the target's own will go."""
    chats: list[Chat] = []
    skipped = Reasons()
    for row in read_rows(sources):
        if len(chats) == limit:
            break
        try:
            chats.append(parse_chat(row.value))
        except UnusableRow as error:
            skipped.add(f"{row.source}:{row.number}", error)
    if not chats:
        raise UserError("\n  ".join([f"No prompt was found in {', '.join(sources)}.", *skipped.lines()]))
    for line in skipped.lines():
        logger.warning("Skipped %s", line)
    return chats
