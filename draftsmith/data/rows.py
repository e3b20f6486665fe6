"""One row of a data set, in any layout, to a chat in OpenAI form, a text or token ids."""

import json
from dataclasses import dataclass
from typing import Any

MAX_NESTING = 64
TOO_DEEP = f"nested more than {MAX_NESTING} deep"

ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "model", "bot", "function_call"], "assistant"),
    **dict.fromkeys(["tool", "observation", "function", "function_response", "ipython"], "tool"),
}
CHAT_KEYS = ("messages", "conversations", "conversation")
PROMPT_KEYS = ("prompt", "instruction", "question", "query", "problem", "input")
RESPONSE_KEYS = ("response", "completion", "output", "answer", "solution")
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
MEDIA_KEYS = ("image", "images", "video", "videos", "audio", "audios")


class UnusableRow(Exception):
    """Rows are counted by `reason`, so what varies from row to row goes in `detail`."""

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(reason, detail)
        self.reason, self.detail = reason, detail[:200]

    def __str__(self) -> str:
        return f"{self.reason} ({self.detail})" if self.detail else self.reason


@dataclass(frozen=True)
class Chat:
    messages: list[dict]  # an assistant message whose content is None is a place for an answer
    tools: list | None = None
    vocabulary_id: str | None = None  # of the tokenizer that the answers' `token_ids` belong to


@dataclass(frozen=True)
class Text:
    text: str


@dataclass(frozen=True)
class Tokens:
    ids: list[int]
    mask: list[bool]


def parse_row(value: Any) -> Chat | Text | Tokens:
    if isinstance(value, UnusableRow):
        raise value
    row = _fields(value, "the row")
    if messages := _first(row, CHAT_KEYS):
        return _chat(row, _list(messages, "messages"))
    if "input_ids" in row:
        return _tokens(row)
    if "turns" in row:
        turns = _list(row["turns"], "turns")
        return _chat(row, [message for turn in turns for message in _exchange(turn, None)])
    if prompt := _first(row, PROMPT_KEYS):
        if row.get("instruction") and (given := _first(row, ("input", "context"))):
            prompt = f"{_text(row['instruction'])}\n\n{_text(given)}"
        messages = _exchange(prompt, _first(row, RESPONSE_KEYS))
        history = [_list(pair, "history") for pair in _list(row.get("history", []), "history")]
        if any(len(pair) != 2 for pair in history):
            raise UnusableRow("history is not a list of prompt and response pairs")
        if reasoning := _first(row, REASONING_KEYS):
            messages[-1] = {**_fields(messages[-1], "a message"), "reasoning_content": reasoning}
        return _chat(row, [message for pair in history for message in _exchange(*pair)] + messages)
    if "text" in row:
        return Text(_text(row["text"]))
    raise UnusableRow("no messages, conversations, prompt, turns, text or input_ids", "has " + ", ".join(row))


def _exchange(prompt: Any, response: Any) -> list[dict]:
    """Either side may already be a list of messages."""

    def as_messages(role: str, side: Any) -> list[dict]:
        if isinstance(side, list) and side and isinstance(side[0], dict) and "role" in side[0]:
            return side
        return [{"role": role, "content": side}]

    return as_messages("user", prompt) + as_messages("assistant", response)


def _chat(row: dict, items: list) -> Chat:
    messages: list[dict] = []
    for item in items:
        message = _message(_fields(item, "a message"))
        role = message["role"]
        if role not in ("user", "assistant") or not messages or messages[-1]["role"] != role:
            messages.append(message)
        elif "tool_calls" in message and not message["content"]:  # ShareGPT gives a call a turn of its own
            messages[-1]["content"] = messages[-1]["content"] or ""
            messages[-1].setdefault("tool_calls", []).extend(message["tool_calls"])
        else:
            raise UnusableRow(f"two {role} turns in a row")
    if not any(message["role"] == "user" for message in messages):
        raise UnusableRow("no user turn")
    if (system := _first(row, ("system", "system_prompt"))) and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": _text(system)})
    _link_calls(messages)
    tools = [_tool(tool) for tool in _list(_first(row, ("tools", "functions")) or [], "tools")]
    return Chat(messages, tools or None, row.get("vocabulary_id"))


def _message(item: dict) -> dict:
    speaker = str(item.get("role", item.get("from", ""))).strip().lower()
    if speaker not in ROLES:
        raise UnusableRow("unknown role", repr(speaker))
    role, content = ROLES[speaker], item.get("content", item.get("value"))
    calls = item.get("tool_calls") or item.get("function_call")
    if speaker == "function_call":
        calls, content = content, ""
    if role == "tool" and not isinstance(content, str | None) and not _is_parts(content):
        content = json.dumps(_checked(content), ensure_ascii=False)
    if content is None and role == "user":
        raise UnusableRow("a user turn has no content")

    message: dict[str, Any] = {"role": role, "content": _text("" if content is None else content)}
    message |= {key: _text(item[key]) for key in ("name", "tool_call_id") if key in item}
    if role == "assistant":
        if reasoning := _first(item, REASONING_KEYS):
            message["reasoning_content"] = _text(reasoning)
        if calls and (calls := _list(calls, "tool calls")):
            message["tool_calls"] = [_call(_fields(call, "a tool call")) for call in calls]
        if "token_ids" in item:
            message["token_ids"] = _ids(item["token_ids"])
        if content is None and not (calls or reasoning):
            message["content"] = None
    return message


def _call(call: dict) -> dict:
    function = _fields(call.get("function", call), "a tool call")
    if "name" not in function:
        raise UnusableRow("a tool call has no name")
    # Arguments that are not valid JSON stay the string that the model wrote.
    arguments = _decoded(function.get("arguments", function.get("parameters")) or {})
    function = {"name": _text(function["name"]), "arguments": _checked(arguments)}
    return {"id": _text(call.get("id", "")), "type": "function", "function": function}


def _link_calls(messages: list[dict]) -> None:
    """Give each call an id, and each result that lacks one the id of the oldest unanswered call."""
    count = 0
    unanswered: list[str] = []
    for message in messages:
        if message["role"] == "assistant":
            for call in message.get("tool_calls", []):
                count += 1
                call["id"] = call["id"] or f"call{count:05}"
            unanswered = [call["id"] for call in reversed(message.get("tool_calls", []))]
        elif message["role"] == "tool" and unanswered:
            message.setdefault("tool_call_id", unanswered.pop())


def _tool(value: Any) -> dict:
    tool = _checked(_fields(value, "a tool"))
    return {"type": "function", "function": _fields(tool.get("function", tool), "a tool")}


def _tokens(row: dict) -> Tokens:
    ids = _ids(row["input_ids"])
    if "labels" in row and "loss_mask" not in row:
        mask = [label != -100 for label in _list(row["labels"], "labels")]
    else:
        mask = _list(row.get("loss_mask", [1] * len(ids)), "loss_mask")
    if len(mask) != len(ids) or any(flag not in (0, 1) for flag in mask):
        raise UnusableRow("the loss mask is not a 0 or 1 for each of input_ids")
    return Tokens(ids, [flag == 1 for flag in mask])


def _ids(value: Any) -> list[int]:
    ids = _list(value, "token ids")
    if not set(map(type, ids)) <= {int}:
        raise UnusableRow("token ids are not whole numbers")
    return ids


def _text(content: Any) -> str:
    if isinstance(content, str):
        return _checked(content)
    if type(content) in (int, float):
        return str(content)
    if not isinstance(content, list | dict):
        raise UnusableRow("content is not text", type(content).__name__)
    texts = []
    for part in content if isinstance(content, list) else [content]:
        text = part.get("text") if isinstance(part, dict) else part
        kind = str(part.get("type") or "text") if isinstance(part, dict) else "text"
        if not isinstance(text, str) or not kind.lower().endswith("text"):
            raise UnusableRow("holds an image or another part that is not text", kind)
        texts.append(text)
    return _checked("".join(texts))


def _is_parts(content: Any) -> bool:
    """Tells a list of content parts from a tool's result that happens to be a list."""
    kinds = ("text", "image", "image_url", "audio", "input_audio", "video")
    return isinstance(content, list) and any(isinstance(p, dict) and p.get("type") in kinds for p in content)


def _fields(value: Any, what: str) -> dict:
    value = _decoded(value)
    if not isinstance(value, dict):
        raise UnusableRow(f"{what} is not an object")
    if _first(value, MEDIA_KEYS):
        raise UnusableRow("holds an image or another part that is not text")
    return {key: item for key, item in value.items() if item is not None}


def _list(value: Any, what: str) -> list:
    value = _decoded(value)
    if not isinstance(value, list | dict):
        raise UnusableRow(f"expected a list of {what}")
    return value if isinstance(value, list) else [value]


def _first(fields: dict, keys: tuple[str, ...]) -> Any:
    for key in keys:
        if key in fields and fields[key] not in (None, "", []):
            return fields[key]
    return None


def _decoded(value: Any) -> Any:
    """Columns of mixed type are often stored as JSON text."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def _checked(value: Any, depth: int = 0) -> Any:
    """Refuses what would crash a tokenizer or a template."""
    if depth > MAX_NESTING:
        raise UnusableRow(TOO_DEEP)
    if isinstance(value, str):
        try:
            value.encode()
        except UnicodeEncodeError:
            raise UnusableRow("text is not valid UTF-8") from None
    elif isinstance(value, list | dict):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            _checked(item, depth + 1)
    elif not isinstance(value, int | float | None):
        raise UnusableRow("content is not text", type(value).__name__)
    return value
