"""The markers around reasoning, read off a template's own output, and answers split at them."""

import re
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile

TAG = re.compile(r"<[^<>\s]+>|\[/?[A-Za-z][\w ]*\]")
ATOM = re.compile(rf"{TAG.pattern}|\w+|.", re.DOTALL)
# Data from another model has its markers. Tags such as <thinking> are asked for by prompts, and are text.
THINK_TAG = re.compile(r"[<\[]/?(\w+[:|])?think[>\]]", re.IGNORECASE)


@dataclass(frozen=True)
class Markup:
    """Each field holds the white space that the template puts around its marker."""

    opening: str
    closing: str
    between: str  # reasoning and content. It starts with `closing`, and may go on to open the content.

    @cached_property
    def _block(self) -> str:
        return rf"(?:({re.escape(self.opening.strip())})\s*)?(?:({re.escape(self.closing.strip())})\s*)?"

    def block_at_end(self, prompt: str) -> str:
        """The reasoning block that a prompt opens, or closes while it is empty."""
        ending = prompt[-len(self.opening + self.closing) - 16 :]
        return next(re.finditer(self._block + r"\Z", ending))[0]

    def is_open(self, block: str) -> bool:
        return bool(block) and not block.rstrip().endswith(self.closing.strip())

    def without_block(self, turn: str) -> str:
        """A turn without the empty block at its start."""
        block = next(re.finditer(r"\s*" + self._block, turn))
        return turn[block.end() :] if any(block.groups()) else turn

    def split(self, text: str, is_open: bool, is_cut: bool) -> tuple[str, str] | None:
        """Reasoning and content, less the template's own white space. None if the text has no reasoning.

        `is_open` says that the prompt opened the block.
        """
        start, opening = text.lstrip(), self.opening.strip()
        closings = [self.between, self.between.strip(), self.closing.strip()]
        if not start.startswith(opening):
            if (other := THINK_TAG.match(start)) and "/" not in other[0]:
                opening, closings = other[0], [_closing_tag(other[0])]
            elif "\n</think>\n" in text and "<think>" not in text:  # that model's prompt opened the block
                is_open, closings = True, ["</think>"]
        if start.startswith(opening):
            text = start.removeprefix(opening)
        elif not is_open:
            return None
        # The first marker closes it. What follows is matched as fully as it can be.
        closed = re.split("|".join(map(re.escape, closings)), text, maxsplit=1)
        if len(closed) == 1 and not is_cut:
            return None
        reasoning, content = closed if len(closed) == 2 else (text, "")
        return reasoning.removeprefix(self.opening[len(self.opening.rstrip()) :]), content


def shown_markup(prompt: str, plain: str, before: str, between: str) -> Markup | None:
    """From an answer whose reasoning the template wrote, with `before` and `between` on either side of it.

    `plain` leads up to the same answer without reasoning. All but `between` start where the question ends.
    """
    if tag := re.match(rf"\s*({TAG.pattern})\s*", between):
        closing = tag[0]
    else:
        closing = between.removesuffix(shared_start(between[::-1], plain[::-1])[::-1].lstrip()) or between
    opening = before.removeprefix(shared_start(prompt, plain, before))
    only_in_prompt = prompt.removeprefix(before) if prompt.startswith(before) else ""
    if only_in_prompt.strip() and closing.strip() not in only_in_prompt:
        opening = only_in_prompt
    elif not opening.strip():  # every answer has the block
        starts = [marker.start() for marker in re.finditer(TAG if tag else r"\S+", before)]
        opening = before[max(starts, default=0) :]
    return Markup(opening, closing, between) if opening.strip() and closing.strip() else None


def implied_markup(prompt: str, plain: str, source: str) -> Markup | None:
    """For a template that never writes reasoning: a tag that only its prompt has, or one that it cuts out."""
    only_in_prompt = prompt.removeprefix(shared_start(prompt, plain)).strip()
    if TAG.fullmatch(only_in_prompt) and _closing_tag(only_in_prompt) != only_in_prompt:
        opening = only_in_prompt.replace("/", "", 1)
    elif tag := THINK_TAG.search(source):
        opening = tag[0].replace("/", "")
    else:
        return None
    closing = _closing_tag(opening)
    empty = re.search(rf"{re.escape(opening)}(\s?)\s*{re.escape(closing)}(\s*)", plain)
    inside, after = empty.groups() if empty else ("\n", "\n\n")
    return Markup(opening + inside, inside + closing + after, inside + closing + after)


def shared_start(*texts: str) -> str:
    """It never ends inside a tag or a word."""
    columns = zip(*map(ATOM.findall, texts), strict=False)
    return "".join(column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns))


def _closing_tag(tag: str) -> str:
    """Unchanged unless it is of the kind that a slash closes."""
    return re.sub(r"^([<\[])/?(?=\w)", r"\1/", tag)
