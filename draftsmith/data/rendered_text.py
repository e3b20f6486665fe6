"""Where the answers lie in a chat that was rendered to text beforehand."""

import re
from collections.abc import Iterator
from contextlib import suppress

from draftsmith.data.markup import TAG, shared_start
from draftsmith.data.probes import ANSWER, ASKED, CALLING, MARK, QUESTION, RESULT, RETURNED, VALUE
from draftsmith.data.rendering import Renderer
from draftsmith.data.unusable import UnusableRow

UNCLEAR = "the chat template does not show where this text's answers start and end; give it as messages"


class AnswerFinder:
    def __init__(self, renderer: Renderer) -> None:
        self.blocks: dict[str, str] = {}  # by what leads up to an answer: the reasoning block of its prompt
        ends = [re.escape(stop) for stop in renderer.stops]
        for history, last in (([QUESTION], ASKED), ([QUESTION, CALLING, RESULT], RETURNED)):
            with suppress(UnusableRow):
                prompt = renderer.prompt(renderer.adapt(history), None).rpartition(last)
                block = renderer.block_at_end(prompt[2])
                finished = renderer.render(renderer.adapt([*history, ANSWER])).rpartition(last)[2]
                header = shared_start(prompt[2].removesuffix(block), finished)
                if prompt[1] and header.strip():
                    self.blocks[header[tag.start() :] if (tag := TAG.search(header)) else header] = block
        with suppress(UnusableRow):
            # An earlier answer may end otherwise than the last one, and the next question tells where.
            ending = renderer.example.partition(MARK)[2].partition(ASKED)[0]
            if ending.strip() and not any(stop in ending for stop in renderer.stops):
                cut = tag.end() if (tag := TAG.search(ending)) else 0
                ends.append(f"{re.escape(ending[:cut])}(?={re.escape(ending[cut:])})")
        self.header = re.compile("|".join(map(re.escape, self.blocks)) or "(?!)")
        self.end = re.compile("|".join([*ends, r"\Z"]))
        self.unclear = self._unclear_markers(renderer)

    def spans(self, text: str) -> list[tuple[int, int]]:
        """Each answer, with its end token. There is none in a text that is not a chat."""
        if marker := next((marker for marker in self.unclear if marker in text), None):
            raise UnusableRow(UNCLEAR, marker)
        return list(self._spans(text))

    def _unclear_markers(self, renderer: Renderer) -> list[str]:
        """Those that show a text to be like a probe whose answers are not found rightly."""
        known = "".join(renderer.stops)
        for opening, last in (([QUESTION], MARK), ([QUESTION, CALLING, RESULT], RETURNED)):
            with suppress(UnusableRow):
                text = renderer.render(renderer.adapt([*opening, ANSWER, QUESTION, ANSWER]))
                found = "".join(text[start:stop] for start, stop in self._spans(text))
                # A result may name its call, so the argument stands for the call.
                is_whole = found.count(MARK) >= 2 and found.count(VALUE) == text.count(VALUE)
                if last in text and (ASKED in found or RETURNED in found or not is_whole):
                    lead = re.split(f"{ASKED}|{VALUE}", text.partition(last)[0])[-1]
                    atoms = re.findall(rf"{TAG.pattern}|\w+", lead)
                    new = [atom for atom in atoms if atom not in known]
                    return list(filter(TAG.fullmatch, new)) or [
                        lead[lead.index(a) :] for a in (new or atoms)[:1]
                    ]
                known = text
        return []

    def _spans(self, text: str) -> Iterator[tuple[int, int]]:
        stop = 0
        while header := self.header.search(text, stop):
            block = self.blocks[header[0]]
            start = header.end() + len(block) * text.startswith(block, header.end())
            stop = next(self.end.finditer(text, start)).end()
            yield start, stop
