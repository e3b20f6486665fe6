"""Prompts to evaluate on, from any file that training could read."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from draftsmith.data.rows import Chat
from draftsmith.data.sources import Row, read_rows, warn_of_reading
from draftsmith.data.unusable import Reasons, UnusableRow
from draftsmith.regenerate.conversation import parse_chat


@dataclass(frozen=True)
class Prompt(Chat):
    category: str = ""


def read_prompts(sources: list[str], limit: int | None = None) -> list[Prompt]:
    """The first `limit` chats. The answers that they hold mark where the target's own will go."""
    found: list[tuple[Chat, str, str]] = []
    skipped = Reasons()
    for row in read_rows(sources):
        if len(found) == limit:
            break
        try:
            found.append((parse_chat(row.value), _category(row), row.source))
        except UnusableRow as error:
            skipped.add(f"{row.source}:{row.number}", error)
    if not found:
        raise skipped.error(f"No prompt was found in {', '.join(sources)}.")
    warn_of_reading(sources)
    skipped.warn()
    names = _short_names({source for _, _, source in found})
    return [Prompt(**vars(chat), category=category or names[source]) for chat, category, source in found]


def _category(row: Row) -> str:
    value = row.value.get("category") if isinstance(row.value, dict) else None
    parts = value if isinstance(value, list) else [value]
    return " ".join(", ".join(str(part) for part in parts if part is not None).split())


def _short_names(sources: set[str]) -> dict[str, str]:
    """File names, except where two files share one."""
    counts = Counter(Path(source).name for source in sources)
    return {source: Path(source).name if counts[Path(source).name] == 1 else source for source in sources}
