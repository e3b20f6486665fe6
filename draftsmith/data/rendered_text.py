"""Where the answers lie in a chat that was rendered to text beforehand."""

import re
from collections.abc import Iterator
from contextlib import suppress

from draftsmith.data.markup import TAG, shared_start
from draftsmith.data.probes import ANSWER, ASKED, CALLING, MARK, QUESTION, RESULT, RETURNED
from draftsmith.data.rendering import Renderer
from draftsmith.data.unusable import UnusableRow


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

    def spans(self, text: str) -> Iterator[tuple[int, int]]:
        """Each answer, with its end token. There is none in a text that is not a chat."""
        stop = 0
        while header := self.header.search(text, stop):
            block = self.blocks[header[0]]
            start = header.end() + len(block) * text.startswith(block, header.end())
            stop = next(self.end.finditer(text, start)).end()
            yield start, stop
