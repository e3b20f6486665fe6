"""One row of a data set, in any layout, to a chat in OpenAI form, a text or token ids."""

from dataclasses import dataclass
from itertools import compress
from typing import Any

from draftsmith.data.apis import as_function, from_blocks
from draftsmith.data.messages import REASONING_KEYS, parse_messages, parse_tool
from draftsmith.data.unusable import UnusableRow
from draftsmith.data.values import as_fields, as_ids, as_json, as_list, as_text, first_given

CHAT_KEYS = ("messages", "conversations", "conversation")
PROMPT_KEYS = ("prompt", "instruction", "question", "query", "problem", "input")
RESPONSE_KEYS = ("response", "completion", "output", "answer", "solution")
# TRL, SpecForge, verl and others. A token is trained on only if every such column has a 1 for it.
MASK_KEYS = (
    *("loss_mask", "loss_masks", "assistant_masks", "assistant_mask", "assistant_tokens_mask"),
    *("completion_mask", "response_mask", "action_mask"),
)


@dataclass(frozen=True)
class Chat:
    messages: list[dict]  # an assistant message whose content is None is a place for an answer
    tools: list | None = None
    vocabulary_id: str | None = None  # of the tokenizer that the answers' `token_ids` belong to
    template_options: dict | None = None  # the row's own, which win over the recipe's


@dataclass(frozen=True)
class Text:
    text: str


@dataclass(frozen=True)
class Completion(Text):
    """From a log of the completions API. `text` is the answer, and ids are empty unless logged."""

    prompt: str | list[int]
    prompt_ids: list[int]
    ids: list[int]
    has_end: bool
    adds_start: bool  # whether the server let the tokenizer add its start token


@dataclass(frozen=True)
class Tokens:
    ids: list[int]
    mask: list[bool]


def parse_row(value: Any) -> Chat | Text | Tokens:
    if isinstance(value, UnusableRow):
        raise value
    row = as_fields(value, "the row")
    if messages := first_given(row, CHAT_KEYS):
        return _chat(row, as_list(messages, "messages"))
    if "input_ids" in row:
        return _tokens(row)
    if "raw_prompt" in row and "has_end" in row:
        return _completion(row)
    if turns := row.get("turns"):
        return _chat(row, [message for turn in as_list(turns, "turns") for message in _exchange(turn, None)])
    if prompt := first_given(row, PROMPT_KEYS):
        return _chat(row, _pair(row, prompt))
    if "text" in row:
        return Text(as_text(row["text"]))
    raise UnusableRow("no messages, conversations, prompt, turns, text or input_ids", "has " + ", ".join(row))


def _chat(row: dict, items: list) -> Chat:
    messages = parse_messages(from_blocks(items))
    if (system := first_given(row, ("system", "system_prompt"))) and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": as_text(system)})
    given = as_list(first_given(row, ("tools", "functions")) or [], "tools")
    tools = [parse_tool(as_function(tool)) for tool in given]
    options = as_json(as_fields(row.get("chat_template_kwargs") or {}, "chat_template_kwargs"))
    return Chat(messages, tools or None, row.get("vocabulary_id"), options or None)


def _pair(row: dict, prompt: Any) -> list[dict]:
    if row.get("instruction") and (given := first_given(row, ("input", "context"))):
        prompt = f"{as_text(row['instruction'])}\n\n{as_text(given)}"
    messages = _exchange(prompt, first_given(row, RESPONSE_KEYS))
    if reasoning := first_given(row, REASONING_KEYS):
        messages[-1] = {**as_fields(messages[-1], "a message"), "reasoning_content": reasoning}
    history = [as_list(pair, "history") for pair in as_list(row.get("history") or [], "history")]
    if any(len(pair) != 2 for pair in history):
        raise UnusableRow("history is not a list of prompt and response pairs")
    return [message for pair in history for message in _exchange(*pair)] + messages


def _exchange(prompt: Any, response: Any) -> list[dict]:
    """Either side may already be a list of messages."""

    def as_messages(role: str, side: Any) -> list[dict]:
        if isinstance(side, list) and side and isinstance(side[0], dict) and "role" in side[0]:
            return side
        return [{"role": role, "content": side}]

    return as_messages("user", prompt) + as_messages("assistant", response)


def _completion(row: dict) -> Completion:
    prompt = row["raw_prompt"]
    prompt_ids, ids = (as_ids(row.get(key, [])) for key in ("prompt_token_ids", "token_ids"))
    prompt = as_text(prompt) if isinstance(prompt, str) else as_ids(prompt)
    adds_start = bool(row.get("add_special_tokens", True))
    return Completion(as_text(row.get("completion", "")), prompt, prompt_ids, ids, row["has_end"], adds_start)


def _tokens(row: dict) -> Tokens:
    ids = as_ids(row["input_ids"])
    masks = {key: as_list(row[key], key) for key in (*MASK_KEYS, "attention_mask") if key in row}
    if "labels" in row and "loss_mask" not in row:
        masks["labels"] = [label != -100 for label in as_ids(row["labels"])]
    for key, mask in masks.items():
        if len(mask) != len(ids) or any(flag not in (0, 1) for flag in mask):
            raise UnusableRow("the loss mask is not a 0 or 1 for each of input_ids", key)
    is_real = masks.get("attention_mask", [True] * len(ids))  # and not padding
    mask = list(map(all, zip(is_real, *masks.values(), strict=True)))
    return Tokens(list(compress(ids, is_real)), list(compress(mask, is_real)))
