"""A chat whose answers the target writes anew, turn by turn."""

import random
from dataclasses import dataclass, field
from typing import Any, Self

from draftsmith.data.messages import ID_KEYS, NEW_ANSWER
from draftsmith.data.rows import Chat, parse_row
from draftsmith.data.template import ALL_MARKED_OFF, ChatTemplate
from draftsmith.data.unusable import UnusableRow
from draftsmith.target.generate import GenerationRequest


def parse_chat(value: Any) -> Chat:
    chat = parse_row(value)
    if not isinstance(chat, Chat):
        raise UnusableRow("plain text or token ids hold no prompt to answer")
    return chat


def outline(chat: Chat) -> list[dict | None]:
    """The messages, with None wherever a new answer takes an old one's place.

    In an agent's trace, results belong to the logged calls. So its answers stay, as context, and each has
    room for a new one beside it. A greeting before any user turn, and an answer of weight 0, get none.
    """
    is_trace = any(message["role"] == "tool" for message in chat.messages)
    messages: list[dict | None] = []
    has_user = False
    for message in chat.messages:
        has_user |= message["role"] == "user"
        is_wanted = has_user and ("weight" not in message or NEW_ANSWER in message)
        kept = {key: value for key, value in message.items() if key not in (*ID_KEYS, NEW_ANSWER)}
        if message["role"] == "assistant" and is_wanted:
            is_context = is_trace and message["content"] is not None and message is not chat.messages[-1]
            messages.append(kept | {"weight": 0, NEW_ANSWER: None} if is_context else None)
        elif message["content"] is not None:
            messages.append(kept)
    return messages if chat.messages[-1]["role"] == "assistant" else [*messages, None]


def answer_places(outline: list[dict | None]) -> list[int]:
    return [index for index, message in enumerate(outline) if message is None or NEW_ANSWER in message]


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
    options: dict | None = None  # the row's own, for the template
    messages: list[dict] = field(default_factory=list)  # up to the last new answer
    is_cut: bool = False  # of the last new answer

    @classmethod
    def of(
        cls, chat: Chat, template: ChatTemplate, max_new_tokens: int, max_length: int, name: str = ""
    ) -> Self:
        options = chat.template_options
        return cls(outline(chat), chat.tools, template, max_new_tokens, max_length, name, name, None, options)

    @property
    def has_next_turn(self) -> bool:
        return bool(answer_places(self.outline[len(self.messages) :]))

    @property
    def ends_in_cut_answer(self) -> bool:
        """If so, the next turn would follow an unfinished one."""
        return self.is_cut and NEW_ANSWER not in self.messages[-1]

    def _context(self) -> list[dict]:
        """What comes between the last answer and the next."""
        rest = self.outline[len(self.messages) :]
        if not (places := answer_places(rest)):
            raise UnusableRow(ALL_MARKED_OFF)
        return [message for message in rest[: places[0]] if message]

    def next_turn(self) -> Turn:
        """Raises UnusableRow if the chat cannot go on."""
        prompt = self.template.prompt(self.messages + self._context(), self.tools, self.options)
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
        answer = {"role": "assistant", "content": text, "token_ids": tokens}
        if self.is_cut:
            answer["finish_reason"] = "length"
        self.messages += self._context()
        logged = self.outline[len(self.messages)]
        self.messages.append(logged | {NEW_ANSWER: answer} if logged else answer)

    def as_row(self) -> dict:
        given = {"tools": self.tools, "chat_template_kwargs": self.options}
        fields = {key: value for key, value in given.items() if value}
        category = {"category": self.category} if isinstance(self.category, str) else {}
        return {"messages": self.messages, **fields, **category, "vocabulary_id": self.template.vocabulary_id}
