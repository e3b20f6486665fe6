"""A chat's messages and tools, in OpenAI's or ShareGPT's form, to OpenAI's."""

import json
import re
from typing import Any

from draftsmith.data.unusable import UnusableRow
from draftsmith.data.values import (
    as_fields,
    as_ids,
    as_json,
    as_list,
    as_text,
    decoded,
    first_given,
    is_parts,
)

ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "model", "bot", "function_call"], "assistant"),
    **dict.fromkeys(["tool", "observation", "function", "function_response", "ipython"], "tool"),
}
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
OTHER_REASONING_KEYS = ("reasoning_details", "thinking_blocks", "thought", "tool_plan")  # of a message
# In a joined chat, how many ids a prompt takes from the last logged one, before those in `prompt_token_ids`.
SHARED_IDS = "shared_prompt_ids"
PROMPT_ID_KEYS = ("prompt_token_ids", SHARED_IDS)
ID_KEYS = ("token_ids", *PROMPT_ID_KEYS)
NEW_ANSWER = "new_answer"  # a regenerated message, which is trained in place of the logged one that holds it
RECORD_KEYS = (*ID_KEYS, NEW_ANSWER, "finish_reason", "weight")  # about an answer, and hidden from templates


def parse_messages(items: list) -> list[dict]:
    messages: list[dict] = []
    for item in items:
        message = _message(as_fields(item, "a message"))
        role = message["role"]
        if role == "system" and message["content"] is None:
            continue
        if role != "assistant" or not messages or messages[-1]["role"] != role:
            messages.append(message)
        elif set(messages[-1]) == {"role", "content", "reasoning_content"} and not messages[-1]["content"]:
            messages[-1] |= message | {"content": message["content"] or ""}  # reasoning had a turn of its own
        elif "tool_calls" in message and not message["content"]:  # ShareGPT gives a call a turn of its own
            said = {key: message[key] for key in ("reasoning_content", "weight") if key in message}
            messages[-1] = said | messages[-1] | {"content": messages[-1]["content"] or ""}
            messages[-1].setdefault("tool_calls", []).extend(message["tool_calls"])
        else:
            raise UnusableRow("two assistant turns in a row")
    if not any(message["role"] == "user" for message in messages):
        raise UnusableRow("no user turn")
    _link_calls(messages)
    return messages


def parse_tool(value: Any) -> dict:
    tool = as_fields(value, "a tool")
    return {"type": "function", "function": as_json(as_fields(tool.get("function", tool), "a tool"))}


def _message(item: dict) -> dict:
    if "role" not in item and "from" not in item:
        raise UnusableRow("a message has no role", "has " + ", ".join(item))
    speaker = as_text(item.get("role", item.get("from"))).strip().lower()
    if speaker not in ROLES:
        raise UnusableRow("unknown role", repr(speaker))
    role, content = ROLES[speaker], item.get("content", item.get("value"))
    calls = item.get("tool_calls") or item.get("function_call")
    if speaker == "function_call":
        calls, content = content, ""
    if role == "tool" and not isinstance(content, str) and not is_parts(content):
        content = "" if content is None else json.dumps(as_json(content), ensure_ascii=False)
    if content is None and role == "user":
        raise UnusableRow("a user turn has no content")
    reasoning, content = _split_parts(item, content) if role == "assistant" else ("", content)

    message: dict[str, Any] = {"role": role, "content": None if content is None else as_text(content)}
    message |= {key: as_text(item[key]) for key in ("name", "tool_call_id") if key in item}
    if role == "assistant":
        if reasoning:
            message["reasoning_content"] = reasoning
        if calls and (calls := as_list(calls, "tool calls")):
            message["tool_calls"] = [_call(as_fields(call, "a tool call")) for call in calls]
        message |= _record(item)
        if content is None and (calls or reasoning or "token_ids" in message):
            message["content"] = ""
    return message


def _split_parts(item: dict, content: Any) -> tuple[str, Any]:
    """An answer's reasoning, from wherever the message keeps it, and its content without that."""
    given = first_given(item, REASONING_KEYS + OTHER_REASONING_KEYS)
    if item.get("channel") == "analysis":
        given, content = content, ""
    elif isinstance(content, list):
        given = given or list(filter(_is_reasoning, content))
        content = [part for part in content if not _is_reasoning(part)]
    if isinstance(given, str) and given == item.get("thought") and given.strip() in as_text(content or ""):
        given = ""  # agents' trajectories quote the part of the content that comes before the action
    return _reasoning_text(as_json(given or "")), content


def _is_reasoning(part: Any) -> bool:
    return isinstance(part, dict) and bool(
        part.get("thought") is True or re.search("think|reasoning", str(part.get("type")))
    )


def _reasoning_text(value: Any) -> str:
    """An encrypted or redacted part has no text, and a summary is not what the model wrote."""
    if isinstance(value, list):
        return "".join(map(_reasoning_text, value))
    if isinstance(value, dict):
        fields = as_fields(value, "reasoning")
        return _reasoning_text(first_given(fields, (*REASONING_KEYS, "think", "text", "content")) or "")
    return "" if isinstance(value, bool) else as_text(value)


def _record(item: dict) -> dict:
    """How an answer was generated, and whether to train on it."""
    lists = ("token_ids", "prompt_token_ids")
    record: dict[str, Any] = {key: ids for key in lists if (ids := as_ids(item.get(key, [])))}
    if SHARED_IDS in item:
        [record[SHARED_IDS]] = as_ids([item[SHARED_IDS]])
    if item.get("finish_reason") == "length":
        record["finish_reason"] = "length"
    if not all(_is_on(item[key], key) for key in ("weight", "train") if key in item):
        record["weight"] = 0
    if NEW_ANSWER in item:
        answer = as_fields(item[NEW_ANSWER], NEW_ANSWER) | {"role": "assistant"}
        answer.pop(NEW_ANSWER, None)
        record[NEW_ANSWER] = _message(answer)
    return record


def _is_on(value: Any, key: str) -> bool:
    flag = decoded(value.lower()) if isinstance(value, str) else value
    if flag not in (0, 1):
        raise UnusableRow("a turn's weight or train is not 0, 1, true or false", f"{key}: {value}")
    return flag == 1


def _call(call: dict) -> dict:
    function = as_fields(call.get("function", call), "a tool call")
    if "name" not in function:
        raise UnusableRow("a tool call has no name")
    # Arguments that are not valid JSON stay the string that the model wrote.
    arguments = decoded(function.get("arguments", function.get("parameters")) or {})
    function = {"name": as_text(function["name"]), "arguments": as_json(arguments)}
    return {"id": as_text(call.get("id", "")), "type": "function", "function": function}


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
