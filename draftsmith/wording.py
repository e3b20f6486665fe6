"""Numbers in messages."""


def count(number: int, singular: str, plural: str | None = None) -> str:
    """Such as "1 chat" or "1,200 chats"."""
    return f"{number:,} {singular if number == 1 else plural or singular + 's'}"
