"""Anthropic's content blocks and the items of OpenAI's Responses API, to chat completions' messages."""

from typing import Any

from draftsmith.data.unusable import UnusableRow
from draftsmith.data.values import as_fields, as_list, as_text, decoded

BLOCKS = ("tool_use", "tool_result")  # `parse_messages` reads those of text and thinking


def from_blocks(messages: list) -> list:
    """Messages without such blocks pass as they are."""
    return [part for message in messages for part in _split_blocks(message)]


def from_items(items: Any) -> list[dict]:
    """An answer's reasoning, text and calls are items of their own, and become one message."""
    messages: list[dict] = []
    for value in items if isinstance(items, list) else [{"role": "user", "content": items}]:
        item = as_fields(value, "an item")
        kind = item.get("type", "message")
        if kind in ("function_call_output", "custom_tool_call_output"):
            messages.append({"role": "tool", "tool_call_id": item.get("call_id"), "content": item["output"]})
        elif kind == "message" and item.get("role") != "assistant":
            messages.append(item)
        else:
            if not messages or messages[-1].get("role") != "assistant":
                messages.append({"role": "assistant", "content": ""})
            _add_item(messages[-1], kind, item)
    return messages


def as_function(value: Any) -> Any:
    """A tool of either API, with the keys that a server gives the template. Others pass as they are."""
    tool = decoded(value)
    if not isinstance(tool, dict) or "function" in tool:
        return value
    if "input_schema" not in tool and tool.get("type") != "function":
        return value
    parameters = tool.get("input_schema", tool.get("parameters"))
    function = {"name": tool.get("name"), "description": tool.get("description"), "parameters": parameters}
    return function | ({"strict": True} if tool.get("strict") else {})


def _split_blocks(value: Any) -> list:
    message = decoded(value)
    blocks = message.get("content") if isinstance(message, dict) else None
    if not isinstance(blocks, list) or not any(map(_is_block, blocks)):
        return [value]
    of_kind = {kind: [b for b in blocks if _is_block(b) and b["type"] == kind] for kind in BLOCKS}
    message = message | {"content": [block for block in blocks if not _is_block(block)]}
    if uses := of_kind["tool_use"]:
        message["tool_calls"] = [_call(use.get("id"), use.get("name"), use.get("input")) for use in uses]
    results = [
        {"role": "tool", "tool_call_id": block.get("tool_use_id"), "content": _lines(block.get("content"))}
        for block in of_kind["tool_result"]
    ]
    return results if results and not message["content"] else [*results, message]


def _is_block(block: Any) -> bool:
    return isinstance(block, dict) and block.get("type") in BLOCKS


def _lines(content: Any) -> str:
    return "\n".join(map(as_text, content)) if isinstance(content, list) else as_text(content or "")


def _add_item(answer: dict, kind: str, item: dict) -> None:
    if kind == "message":
        parts = item["content"] if isinstance(item["content"], list) else [item["content"]]
        answer["content"] += as_text([p.get("refusal") or p if isinstance(p, dict) else p for p in parts])
    elif kind == "reasoning":
        parts = as_list(item.get("content") or item.get("summary", []), "reasoning parts")
        answer["reasoning_content"] = answer.get("reasoning_content", "") + "".join(p["text"] for p in parts)
    elif kind in ("function_call", "custom_tool_call"):
        arguments = item.get("arguments", item.get("input"))
        answer.setdefault("tool_calls", []).append(_call(item.get("call_id"), item.get("name"), arguments))
    else:
        raise UnusableRow("holds an item that only its server can expand", kind)


def _call(call_id: str | None, name: str | None, arguments: Any) -> dict:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
