"""The forms in which templates want a message. rendering.py finds out which one a template takes."""

import hashlib
import json

from draftsmith.data.messages import REASONING_KEYS, RECORD_KEYS


def adapted(message: dict, text_arguments: bool = False, short_ids: bool = False) -> dict:
    def call_id(name: str) -> str:
        return hashlib.sha256(name.encode()).hexdigest()[:9] if short_ids and len(name) != 9 else name

    def adapt_call(call: dict) -> dict:
        function = call["function"]
        if text_arguments and not isinstance(function["arguments"], str):
            function = function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}
        return call | {"id": call_id(call.get("id", "")), "function": function}

    message = {key: value for key, value in message.items() if key not in RECORD_KEYS}
    if "tool_calls" in message:
        message["tool_calls"] = [adapt_call(call) for call in message["tool_calls"]]
    if "tool_call_id" in message:
        message["tool_call_id"] = call_id(message["tool_call_id"])
    return message


def in_fields(message: dict) -> dict:
    if "reasoning_content" not in message:
        return message
    return message | dict.fromkeys(REASONING_KEYS, message["reasoning_content"])


def always_in_fields(message: dict) -> dict:
    return in_fields({"reasoning_content": ""} | message) if message["role"] == "assistant" else message


def in_parts(message: dict) -> dict:
    if "reasoning_content" not in message:
        return message
    thinking = {"type": "thinking", "thinking": message["reasoning_content"]}
    return message | {"content": [thinking, {"type": "text", "text": message["content"]}]}
