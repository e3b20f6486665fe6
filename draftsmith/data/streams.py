"""A streamed response, as the one object that its API would have sent without streaming."""

import re
from typing import Any

from draftsmith.data.values import decoded

EVENT_STREAM = re.compile(r"\s*(:.*\s+)?(event: ?[\w.]+\s+)?data: ?\{")
EVENT_DATA = re.compile(r"^data: ?(\{.*)$", re.MULTILINE)
ADDED_UP = ("content", "refusal", "reasoning", "reasoning_content", "text", "arguments", "token_ids")


def unstreamed(response: Any) -> Any:
    """Takes a list of chunks, or the text of server-sent events. Anything else passes as it is."""
    is_text = isinstance(response, str) and EVENT_STREAM.match(response)
    lines = EVENT_DATA.findall(response) if is_text else response
    if not isinstance(lines, list):
        return response
    chunks = [decoded(line.removeprefix("data:") if isinstance(line, str) else line) for line in lines]
    chunks = [chunk for chunk in chunks if isinstance(chunk, dict)]
    kinds = [str(chunk.get("type")) for chunk in chunks]
    is_chunks = any(map(has_choices, chunks))
    is_responses = any(kind.startswith("response.") for kind in kinds)
    if not (is_text or is_chunks or is_responses or "message_start" in kinds):
        return response  # an answer may be a list of any objects
    if errors := [chunk for chunk in chunks if chunk.get("error") or chunk.get("type") == "error"]:
        return {"object": "error", "error": errors[0].get("error") or errors[0]}
    if is_chunks:
        return _from_chunks(chunks)
    if "message_start" in kinds:
        return _from_events(chunks)
    if is_responses:  # the last such event holds all of it
        return [chunk["response"] for chunk in chunks if "response" in chunk][-1]
    return response


def has_choices(value: Any) -> bool:
    """Of a response or a chunk in OpenAI's form, and not of a quiz."""
    choices = value.get("choices") if isinstance(value, dict) else None
    if not isinstance(choices, list) or not all(isinstance(choice, dict) for choice in choices):
        return False
    is_marked = all({"message", "delta", "finish_reason"} & choice.keys() for choice in choices)
    return "completion" in str(value.get("object")) or (is_marked and bool(choices or value.get("object")))


def _from_chunks(chunks: list[dict]) -> dict:
    choices: dict[int, dict] = {}
    calls: dict[int, dict[int, dict]] = {}
    for piece in (piece for chunk in chunks for piece in chunk.get("choices") or []):
        index = piece.get("index", 0)
        choice = choices.setdefault(index, {"finish_reason": "length"})  # unless the stream gets to its end
        _add(choice, piece)
        for call in (piece.get("delta") or {}).get("tool_calls") or []:
            _add(calls.setdefault(index, {}).setdefault(call.get("index", 0), {}), call)
    for index, choice in choices.items():
        if "delta" in choice:
            choice["message"] = choice.pop("delta") | {"tool_calls": list(calls.get(index, {}).values())}
    prompt_ids = next(filter(None, (chunk.get("prompt_token_ids") for chunk in chunks)), None)
    whole = [_joined(choice) for choice in choices.values()]
    return {"object": "stream", "choices": whole, "prompt_token_ids": prompt_ids}


def _add(whole: dict, piece: dict) -> None:
    for key, value in piece.items():
        if key in ADDED_UP and value:
            whole.setdefault(key, []).append(value)
        elif key in ("delta", "function", "function_call") and value is not None:
            _add(whole.setdefault(key, {}), value)
        elif value or value == 0:
            whole[key] = value


def _joined(whole: dict) -> dict:
    for key, value in whole.items():
        if key == "token_ids":
            whole[key] = [token for piece in value for token in piece]
        elif key in ADDED_UP:
            whole[key] = "".join(value)
        elif key in ("message", "function", "function_call"):
            _joined(value)
        elif key == "tool_calls":
            whole[key] = [_joined(call) for call in value]
    return whole


def _from_events(events: list[dict]) -> dict:
    """Anthropic's."""
    blocks: dict[int, dict] = {}
    pieces: dict[tuple[int, str], list[str]] = {}
    stop_reason = "max_tokens"  # unless the stream gets to its end
    for event in events:
        if event.get("type") == "content_block_start":
            blocks[event["index"]] = dict(event["content_block"])
        elif event.get("type") == "message_delta":
            stop_reason = event["delta"].get("stop_reason") or stop_reason
        elif event.get("type") == "content_block_delta":
            for key, field in (("text", "text"), ("thinking", "thinking"), ("partial_json", "input")):
                if event["delta"].get(key):
                    pieces.setdefault((event["index"], field), []).append(event["delta"][key])
    for (index, field), texts in pieces.items():
        blocks[index][field] = "".join(texts)
    content = list(blocks.values())
    return {"type": "message", "role": "assistant", "content": content, "stop_reason": stop_reason}
