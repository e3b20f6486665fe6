"""The text of prompts and answers, found by rendering the chat template: none is known by name."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import Any

from jinja2 import TemplateSyntaxError

from draftsmith.data.adapting import adapted, always_in_fields, in_fields, in_parts
from draftsmith.data.markup import Markup, implied_markup, shown_markup
from draftsmith.data.probes import ANSWER, ASKED, CALLING, MARK, QUESTION, RESULT, THOUGHT
from draftsmith.data.unusable import UnusableRow
from draftsmith.errors import UserError

RESERVED_OPTIONS = {"conversation", "messages", "tools", "chat_template", "add_generation_prompt", "tokenize"}
THINKING_ON = {"enable_thinking": True, "thinking": True}
MAX_OPTION_SETS = 64  # for which what the probes found is remembered


def check_options(options: dict) -> None:
    if reserved := RESERVED_OPTIONS & set(options):
        raise UserError(f"data.template_options cannot set {', '.join(sorted(reserved))}. Remove it.")
    for name, value in options.items():
        if isinstance(value, str) and value.lower() in ("true", "false"):
            raise UserError(f"The template option {name} is the text '{value}'. Write it without quotes.")


class Renderer:
    def __init__(self, tokenizer: Any, text: str | None, options: dict, stop_ids: set[int]) -> None:
        self.tokenizer, self.text, self.options = tokenizer, text, options
        self.stop_ids = stop_ids
        self._with_options = lru_cache(MAX_OPTION_SETS)(self._copy)
        self.stops = [stop for token in stop_ids if (stop := tokenizer.decode([token]))]

    @property
    def source(self) -> Any:
        """The template's text, or the tokenizer's templates by name."""
        return self.text or self.tokenizer.chat_template

    def for_row(self, options: dict | None) -> "Renderer":
        """A row's own options go over the recipe's, as a request's go over a server's."""
        if not options:
            return self
        if reserved := RESERVED_OPTIONS & set(options):
            raise UnusableRow("chat_template_kwargs sets a reserved name", ", ".join(sorted(reserved)))
        return self._with_options(json.dumps(options))

    def _copy(self, options: str) -> "Renderer":
        return Renderer(self.tokenizer, self.text, self.options | json.loads(options), self.stop_ids)

    def adapt(self, messages: list[dict]) -> list[dict]:
        """Messages as this template reads them. `prompt` and `answer` take these."""
        has_calls = any("tool_calls" in message or "tool_call_id" in message for message in messages)
        style = self._call_style if has_calls else (False, False)
        return [adapted(self._parsed(message), *style) for message in messages]

    def prompt(self, messages: list[dict], tools: list | None) -> str:
        return self.render(messages, tools, is_prompt=True)

    def answer(self, prompt: str, messages: list[dict], tools: list | None, is_cut: bool = False) -> str:
        """What the model writes after `prompt` to make the last message, up to and with its end token."""
        message, block = messages[-1], self.block_at_end(prompt)
        stem = prompt.removesuffix(block)
        turn = self._turn(stem, messages, tools)
        answer = turn.removeprefix(block)
        markup = self._markup
        if markup and (
            not turn.startswith(block)
            or loses_reasoning(answer, message)
            or (markup.is_open(block) and markup.closing.strip() not in answer)
        ):
            # The template writes a finished turn otherwise than the model does, so put the turn together.
            if reasoning := message.get("reasoning_content", "").strip():
                plain = {key: value for key, value in message.items() if key != "reasoning_content"}
                turn = self._turn(stem, [*messages[:-1], plain], tools)
            answer = markup.without_block(turn)
            if markup.is_open(block):
                answer = reasoning + markup.closing + answer.lstrip()
            elif reasoning and not block and self._is_thinking_on:
                answer = markup.opening + reasoning + markup.closing + answer.lstrip()
            elif not block:
                answer = turn
        end, after_end = self._ending
        answer = answer.removesuffix(after_end)
        if is_cut:
            return _cut_short(answer.removesuffix(end), message)
        return answer if end else answer + self._next_markers["tool_calls" in message]

    def block_at_end(self, prompt: str) -> str:
        return self._markup.block_at_end(prompt) if self._markup else ""

    def has_output(self, message: dict) -> bool:
        said = message["content"].strip() or message.get("reasoning_content")
        return bool(said or ("tool_calls" in message and self.renders_calls))

    @cached_property
    def renders_calls(self) -> bool:
        with suppress(UnusableRow):
            return MARK in self.render(self.adapt([QUESTION, CALLING]))
        return False

    @cached_property
    def example(self) -> str:
        return self.prompt([QUESTION, ANSWER, QUESTION], None)

    def render(self, messages: list[dict], tools: list | None = None, is_prompt: bool = False) -> str:
        return self._apply(list(map(self._carrier, messages)), tools, is_prompt)

    def _apply(self, messages: list[dict], tools: list | None = None, is_prompt: bool = False) -> str:
        if not self.source:
            raise UserError("The target has no chat template. Name a Jinja file in data.chat_template.")
        try:
            return self.tokenizer.apply_chat_template(
                messages,
                tools=tools,
                chat_template=self.text,
                add_generation_prompt=is_prompt,
                tokenize=False,
                **self.options,
            )
        except TemplateSyntaxError as error:
            raise UserError(
                f"The chat template is not valid Jinja, at line {error.lineno}: {error}"
            ) from None
        except Exception as error:  # a template is a program, and can raise anything
            raise UnusableRow("the chat template refuses it", str(error)) from None

    def _turn(self, stem: str, messages: list[dict], tools: list | None) -> str:
        """The last message's text in the finished chat. `stem` is its prompt without any reasoning block."""
        finished = self.render(messages, tools)
        if finished.startswith(stem):
            return finished[len(stem) :]
        # Earlier turns changed, as when the system message moves to the last user turn.
        prompt, finished = self._first_prompt, self.render([QUESTION, messages[-1]])
        if finished.startswith(stem := prompt.removesuffix(self.block_at_end(prompt))):
            return finished[len(stem) :]
        if finished.startswith(header := self.render([QUESTION, ANSWER]).partition(MARK)[0]):
            return finished[len(header) :]
        raise UnusableRow("cannot tell where the answer starts in the chat template's text")

    def _parsed(self, message: dict) -> dict:
        """An answer may be raw text, which a server would have split into reasoning and content."""
        if message["role"] != "assistant" or not (content := message.get("content")):
            return message
        lead, trail = self._wrapping
        if self._markup:
            is_open = self._opens_block and "reasoning_content" not in message
            if parts := self._markup.split(content, is_open, "finish_reason" in message):
                # A server leaves the white space that its model wrote. A data set's is only layout.
                reasoning, content = (
                    parts if "token_ids" in message else (parts[0].strip(), parts[1].lstrip())
                )
                message = {"reasoning_content": reasoning} | message if reasoning else message
        return message | {"content": content.removeprefix(lead).removesuffix(trail)}

    @cached_property
    def _first_prompt(self) -> str:
        return self.prompt([QUESTION], None)

    @cached_property
    def _opens_block(self) -> bool:
        return bool(self._markup and self._markup.is_open(self.block_at_end(self._first_prompt)))

    @cached_property
    def _wrapping(self) -> tuple[str, str]:
        """The markers that the model writes before and after content, besides its end token."""
        with suppress(UnusableRow):
            lead, found, trail = self.answer(self._first_prompt, [QUESTION, ANSWER], None).partition(MARK)
            trail = next((trail.removesuffix(stop) for stop in self.stops if trail.endswith(stop)), "")
            if found:
                return lead if lead.strip() else "", trail if trail.strip() else ""
        return "", ""

    @cached_property
    def _carrier(self) -> Callable[[dict], dict]:
        """How the template takes reasoning."""
        for carry in (in_fields, in_parts, always_in_fields):
            with suppress(UnusableRow):
                self._apply([QUESTION, carry(ANSWER)])
                text = self._apply([QUESTION, carry(ANSWER | {"reasoning_content": THOUGHT})])
                if THOUGHT in text and not re.search(f"['\"]{THOUGHT}", text):  # or it only prints the parts
                    return carry
        return in_fields

    @cached_property
    def _markup(self) -> Markup | None:
        """None if the template shows no sign that its model reasons."""

        def after_question(answer: dict) -> str:
            return self.render([QUESTION, answer]).rpartition(ASKED)[2].partition(MARK)[0]

        with suppress(UnusableRow):
            prompt = self._first_prompt.rpartition(ASKED)[2]
            # Some templates write reasoning only before a call.
            for answer in (ANSWER, adapted(CALLING, *self._call_style)):
                with suppress(UnusableRow):
                    reasoned = after_question(answer | {"reasoning_content": THOUGHT})
                    before, found, between = reasoned.partition(THOUGHT)
                    if found:
                        return shown_markup(prompt, after_question(answer), before, between)
            return implied_markup(prompt, after_question(ANSWER), str(self.source))
        return None

    @cached_property
    def _is_thinking_on(self) -> bool:
        """For a prompt with no block to tell by: asking for thinking would change nothing."""
        with suppress(UnusableRow):
            return self.for_row(THINKING_ON)._first_prompt == self._first_prompt
        return True

    @cached_property
    def _ending(self) -> tuple[str, str]:
        """What the template writes after an answer: up to and with the end token, and the rest."""
        _, found, tail = self.render([QUESTION, ANSWER]).partition(MARK)
        if not found:
            raise UserError("The chat template leaves out the assistant's content. Check data.chat_template.")
        cuts = [tail.index(stop) + len(stop) for stop in self.stops if stop in tail]
        cut = min(cuts, default=len(tail.rstrip()))
        return tail[:cut], tail[cut:]

    @cached_property
    def _next_markers(self) -> dict[bool, str]:
        """With no end token, the next role's marker ends an answer. Keyed by whether it calls a tool."""
        added = [token.content for token in self.tokenizer.added_tokens_decoder.values()]

        def marker(answer: dict, following: dict) -> str:
            with suppress(UnusableRow):
                finished = self.render(self.adapt([QUESTION, answer]))
                rest = self.render(self.adapt([QUESTION, answer, following])).partition(MARK)[2]
                rest = rest.removeprefix(finished.partition(MARK)[2])
                return max(filter(rest.startswith, added), key=len, default="")
            return ""

        return {False: marker(ANSWER, QUESTION), True: marker(CALLING, RESULT)}

    @cached_property
    def _call_style(self) -> tuple[bool, bool]:
        """Whether the template needs arguments as JSON text, and call ids of nine characters."""
        for style in [(False, False), (True, False), (False, True)]:
            with suppress(UnusableRow):
                # A template that wants text either refuses an object or prints it as Python does.
                if "{'key'" not in self.render([QUESTION, adapted(CALLING, *style)]):
                    return style
        return False, False


def _cut_short(answer: str, message: dict) -> str:
    """An answer that reached a length limit lacks whatever the template closes after its last words."""
    said = message["content"] if message["content"].strip() else message.get("reasoning_content", "")
    said = said if said in answer else said.strip()
    if "tool_calls" in message or said not in answer:
        return answer
    return answer[: answer.rindex(said) + len(said)]


def loses_reasoning(answer: str, message: dict) -> bool:
    reasoning = message.get("reasoning_content", "").strip()
    return bool(reasoning) and answer.count(reasoning) <= message["content"].count(reasoning)
