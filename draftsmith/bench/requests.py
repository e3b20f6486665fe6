"""The requests that every server is timed on: the target answers each prompt once, which fixes its length."""

import random
from collections import deque
from collections.abc import Sequence
from functools import partial

from draftsmith.data.rows import Chat
from draftsmith.data.template import ChatTemplate
from draftsmith.data.unusable import Reasons, UnusableRow
from draftsmith.engines.client import Reply, Server, completion
from draftsmith.engines.dispatch import dispatch
from draftsmith.regenerate.conversation import Conversation, Turn, answer_places
from draftsmith.target.generate import GenerationRequest
from draftsmith.target.sampling import Sampling


class RequestSet:
    def __init__(
        self, chats: Sequence[Chat], template: ChatTemplate, count: int, max_new_tokens: int, limit: int
    ) -> None:
        """`count` chats at most, drawn at random since files are often sorted by kind."""
        self.template = template
        self.skipped = Reasons()
        self.first_turns: list[Turn] = []
        for number, chat in random.Random(0).sample(list(enumerate(chats, 1)), len(chats)):
            conversation = Conversation.of(chat, template, max_new_tokens, limit, f"prompt {number}")
            self.first_turns += self._next_turn(conversation)
            if len(self.first_turns) == count:
                break
        if not self.first_turns:
            raise self.skipped.error("None of the prompts can be answered.", "prompt")
        self.longest = min(limit, max(map(_max_tokens, self.first_turns)))

    def _next_turn(self, conversation: Conversation) -> list[Turn]:
        try:
            return [conversation.next_turn()] if conversation.has_next_turn else []
        except UnusableRow as error:
            self.skipped.add(conversation.place, error)
            return []

    def record(self, server: Server, sampling: Sampling, concurrency: int) -> list[GenerationRequest]:
        """Every turn with the target's answer, and limited to that answer's length."""
        turns: dict[str, list[GenerationRequest]] = {}
        for turn in self.first_turns:
            turn.conversation.max_length = self.longest
            turns[turn.conversation.key] = []
        waiting = deque(self.first_turns)
        body = partial(completion, sampling=sampling, template=self.template)
        for turn, reply in dispatch([server], [], body, concurrency, waiting, retries=False):
            assert isinstance(reply, Reply)
            answer, conversation = reply.tokens(self.template), turn.conversation
            turns[conversation.key].append(
                GenerationRequest(turn.prompt, len(answer), turn.randomness, answer)
            )
            conversation.add_answer(answer)
            waiting += self._next_turn(conversation)
        self.skipped.warn("prompt", "could not be answered")
        return [request for chat in turns.values() for request in chat]


def _max_tokens(first: Turn) -> int:
    """An upper bound for the whole chat. A message has fewer tokens than its repr has bytes."""
    conversation = first.conversation
    rest = conversation.outline[answer_places(conversation.outline)[0] :]
    sizes = (len(str(message).encode()) if message else conversation.max_new_tokens for message in rest)
    # The last answer may be one that goes beside a logged one.
    return len(first.prompt) + sum(sizes) + (conversation.max_new_tokens if rest[-1] else 0)
