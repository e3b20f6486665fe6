"""The text of prompts and answers, found by rendering the chat template: none is known by name."""

import hashlib
import json
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import Any

from jinja2 import TemplateSyntaxError

from draftsmith.data.messages import RECORD_KEYS
from draftsmith.data.unusable import UnusableRow
from draftsmith.errors import UserError

# A small chat that shows what the template puts around an answer.
MARK = "Q7probe7Q"
QUESTION = {"role": "user", "content": "Hello"}
ANSWER = {"role": "assistant", "content": MARK}
CALL = {"id": "call_1", "type": "function", "function": {"name": MARK, "arguments": {"key": "value"}}}
CALLING: dict = {"role": "assistant", "content": "", "tool_calls": [CALL]}
RESULT = {"role": "tool", "content": "Done", "tool_call_id": "call_1"}

RESERVED_OPTIONS = {"conversation", "messages", "tools", "chat_template", "add_generation_prompt", "tokenize"}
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
        return [_adapt(self._parse_channels(message), *style) for message in messages]

    def prompt(self, messages: list[dict], tools: list | None) -> str:
        return self._render(messages, tools, is_prompt=True)

    def answer(self, prompt: str, messages: list[dict], tools: list | None, is_cut: bool = False) -> str:
        """What the model writes after `prompt` to make the last message, up to and with its end token."""
        message = messages[-1]
        finished = self._render(messages, tools)
        answer = finished[len(prompt) :] if finished.startswith(prompt) else self._answer_alone(message)
        if prompt[-32:].rstrip().endswith("<think>"):
            # The model goes on from inside the block, though the template drops it from finished replies.
            reasoning, _ = _split_reasoning(message)
            if answer.startswith("</think>"):
                answer = reasoning + answer
            elif "</think>" not in answer:
                answer = f"{reasoning.strip()}\n</think>\n\n{answer.lstrip()}"
        end, after_end = self._ending
        if is_cut:
            return _cut_short(answer.removesuffix(after_end).removesuffix(end), message)
        if not end:
            return answer + self._next_markers["tool_calls" in message]
        return answer.removesuffix(after_end)

    def has_output(self, message: dict) -> bool:
        said = message["content"].strip() or message.get("reasoning_content")
        return bool(said or ("tool_calls" in message and self.renders_calls))

    @cached_property
    def renders_calls(self) -> bool:
        with suppress(UnusableRow):
            return MARK in self._render(self.adapt([QUESTION, CALLING]))
        return False

    @cached_property
    def example(self) -> str:
        return self.prompt([QUESTION, ANSWER, QUESTION], None)

    def _render(self, messages: list[dict], tools: list | None = None, is_prompt: bool = False) -> str:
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

    def _parse_channels(self, message: dict) -> dict:
        """A generated answer is raw text, which a server would split into reasoning and content."""
        if message["role"] != "assistant" or not message.get("content") or not self._channels:
            return message
        content = message["content"]
        before_reasoning, between, before_content = self._channels
        if content.startswith(before_reasoning):
            reasoning, _, content = content.removeprefix(before_reasoning).partition(between)
            return message | {"content": content, "reasoning_content": reasoning}
        return message | {"content": content.removeprefix(before_content)}

    @cached_property
    def _channels(self) -> tuple[str, str, str] | None:
        """The markup around reasoning and content, if the template refuses to find it in a message."""
        prompt = self.prompt([QUESTION], None)
        reasoned = self._render([QUESTION, _adapt(ANSWER | {"reasoning_content": MARK})]).removeprefix(prompt)
        if reasoned.count(MARK) != 2:
            return None
        before_reasoning, between, _ = reasoned.split(MARK)
        try:
            self._render([QUESTION, ANSWER | {"content": before_reasoning + between}])
        except UnusableRow:
            before_content = self._render([QUESTION, ANSWER]).removeprefix(prompt).partition(MARK)[0]
            return before_reasoning, between, before_content
        return None

    def _answer_alone(self, message: dict) -> str:
        """For templates whose finished chat does not begin with the prompt."""
        # Earlier turns changed, as when the system message moves to the last user turn.
        prompt, finished = self.prompt([QUESTION], None), self._render([QUESTION, message])
        if finished.startswith(prompt):
            return finished[len(prompt) :]
        # The prompt opens or closes a think block of its own, so take what follows the reasoning.
        header = self._render([QUESTION, ANSWER]).partition(MARK)[0]
        plain = {key: value for key, value in message.items() if key not in ("reasoning_content", "thinking")}
        finished = self._render([QUESTION, plain | {"content": _split_reasoning(message)[1]}])
        if finished.startswith(header):
            return finished[len(header) :]
        raise UnusableRow("cannot tell where the answer starts in the chat template's text")

    @cached_property
    def _ending(self) -> tuple[str, str]:
        """What the template writes after an answer: up to and with the end token, and the rest."""
        _, found, tail = self._render([QUESTION, ANSWER]).partition(MARK)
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
                finished = self._render(self.adapt([QUESTION, answer]))
                rest = self._render(self.adapt([QUESTION, answer, following])).partition(MARK)[2]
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
                if "{'key'" not in self._render([QUESTION, _adapt(CALLING, *style)]):
                    return style
        return False, False


def _adapt(message: dict, text_arguments: bool = False, short_ids: bool = False) -> dict:
    def call_id(name: str) -> str:
        return hashlib.sha256(name.encode()).hexdigest()[:9] if short_ids and len(name) != 9 else name

    def adapt_call(call: dict) -> dict:
        function = call["function"]
        if text_arguments and not isinstance(function["arguments"], str):
            function = function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}
        return call | {"id": call_id(call.get("id", "")), "function": function}

    message = {key: value for key, value in message.items() if key not in RECORD_KEYS}
    if "reasoning_content" in message:
        message["thinking"] = message["reasoning_content"]
    if "tool_calls" in message:
        message["tool_calls"] = [adapt_call(call) for call in message["tool_calls"]]
    if "tool_call_id" in message:
        message["tool_call_id"] = call_id(message["tool_call_id"])
    return message


def _cut_short(answer: str, message: dict) -> str:
    """An answer that reached a length limit lacks whatever the template closes after its last words."""
    said = message["content"] if message["content"].strip() else message.get("reasoning_content", "")
    before, found, _ = answer.rpartition(said if said in answer and said else said.strip() or answer)
    return before + found if found and "tool_calls" not in message else answer


def _split_reasoning(message: dict) -> tuple[str, str]:
    """Reasoning and content, whether they come apart or as one text with think tags."""
    reasoning, closed, content = message["content"].partition("</think>")
    if "reasoning_content" in message or not closed:
        return message.get("reasoning_content", ""), message["content"]
    return reasoning.lstrip().removeprefix("<think>"), content.lstrip()
