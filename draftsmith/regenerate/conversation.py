"""A chat whose answers the target writes anew, turn by turn."""

import random
from dataclasses import dataclass, field
from typing import Any

from draftsmith.data.rows import Chat, parse_row
from draftsmith.data.template import ChatTemplate
from draftsmith.data.unusable import UnusableRow
from draftsmith.target.generate import GenerationRequest

TOOL_RESULT = "a tool's result belongs to the old answer's call"  # a key in `regenerate --json`
WORDING = {TOOL_RESULT: "a tool result follows a regenerated answer"}  # in messages


def parse_chat(value: Any) -> Chat:
    chat = parse_row(value)
    if not isinstance(chat, Chat):
        raise UnusableRow("plain text or token ids hold no prompt to answer")
    return chat


def outline(chat: Chat) -> list[dict | None]:
    """The messages, with None wherever an answer goes. A greeting before any user turn is kept."""
    messages: list[dict | None] = []
    has_user = False
    for message in chat.messages:
        has_user |= message["role"] == "user"
        if message["role"] == "assistant" and has_user:
            messages.append(None)
        elif message["content"] is not None:
            messages.append(message)
    return messages if messages[-1] is None else [*messages, None]


@dataclass(eq=False, kw_only=True)
class Turn(GenerationRequest):
    conversation: "Conversation"


@dataclass
class Conversation:
    outline: list[dict | None]
    tools: list | None
    template: ChatTemplate
    max_new_tokens: int
    max_length: int
    key: str = ""
    place: str = ""  # the source and row, for messages
    category: Any = None  # the row's, by which `eval` groups its results
    messages: list[dict] = field(default_factory=list)  # up to the last new answer
    is_cut: bool = False

    @property
    def has_next_turn(self) -> bool:
        return None in self.outline[len(self.messages) :]

    def _context(self) -> list[dict]:
        """What comes between the last answer and the next."""
        start = len(self.messages)
        return [message for message in self.outline[start : self.outline.index(None, start)] if message]

    def next_turn(self) -> Turn:
        """Raises UnusableRow if the chat cannot go on."""
        context = self._context()
        if any(message["role"] == "tool" for message in context):
            raise UnusableRow(TOOL_RESULT)
        prompt = self.template.prompt(self.messages + context, self.tools)
        room = self.max_length - len(prompt)
        if room < 1:
            raise UnusableRow(f"the prompt leaves no room for an answer within {self.max_length} tokens")
        randomness = random.Random(f"{self.key}/{len(self.messages)}")
        return Turn(prompt, min(self.max_new_tokens, room), randomness, conversation=self)

    def add_answer(self, tokens: list[int]) -> None:
        self.is_cut = tokens[-1] not in self.template.stop_ids
        text = self.template.tokenizer.decode(
            tokens if self.is_cut else tokens[:-1], clean_up_tokenization_spaces=False
        )
        self.messages += [*self._context(), {"role": "assistant", "content": text, "token_ids": tokens}]

    def as_row(self) -> dict:
        tools = {"tools": self.tools} if self.tools else {}
        category = {"category": self.category} if isinstance(self.category, str) else {}
        return {"messages": self.messages, **tools, **category, "vocabulary_id": self.template.vocabulary_id}
