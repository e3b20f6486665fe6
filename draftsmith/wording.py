"""Numbers and settings in messages."""

from collections.abc import Mapping
from typing import Any


def count(number: int, singular: str, plural: str | None = None) -> str:
    """Such as "1 chat" or "1,200 chats"."""
    return f"{number:,} {singular if number == 1 else plural or singular + 's'}"


def describe_sampling(settings: Mapping[str, Any]) -> str:
    if not settings["temperature"]:
        return "greedy"
    parts = [f"temperature {settings['temperature']:g}"]
    if settings.get("top_k"):
        parts.append(f"top-k {settings['top_k']}")
    if settings.get("top_p", 1) < 1:
        parts.append(f"top-p {settings['top_p']:g}")
    if settings.get("sample_drafts"):
        parts.append("sampled draft tokens")
    return ", ".join(parts)
