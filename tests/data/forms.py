"""Model-written chats, and the logs that each API would leave of them."""

import json

from tests.data.chats import WEATHER, assistant, calling, result, system, user

TOOLS = [{"type": "function", "function": WEATHER}]
# Shows all that a reader could lose, in every turn.
TEMPLATE = (
    "{% if tools %}{{ tools|tojson }}{% endif %}{% if brief %}Brief.{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}{{ m.tool_call_id }}\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for c in m.tool_calls %}<call>{{ c.id }}{{ c.function|tojson }}{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def conversation(number):
    return [
        system("Be exact."),
        user(f'Is it cold in "town {number}", då?'),
        calling(f"town {number}", f"call_{number}") | {"reasoning_content": "Look it up."},
        result(f"-{number}", f"call_{number}"),
        assistant(f"Yes,\nminus {number}.", reasoning_content="That is cold."),
        user("Thanks"),
        assistant("Any time."),
    ]


def exchanges(chats):
    """Each request's messages and its answer. The client sends no reasoning back."""
    for messages in chats:
        sent = [{key: m[key] for key in m if key != "reasoning_content"} for m in messages]
        for place, message in enumerate(messages):
            if message["role"] == "assistant":
                yield sent[:place], message


def on_the_wire(message):
    message = {"reasoning" if key == "reasoning_content" else key: message[key] for key in message}
    if calls := message.get("tool_calls"):
        texts = [c["function"] | {"arguments": json.dumps(c["function"]["arguments"])} for c in calls]
        calls = [call | {"function": text} for call, text in zip(calls, texts, strict=True)]
        return message | {"content": None, "tool_calls": calls}
    return message


def chat_pair(history, answer, finish_reason="stop", **keys):
    choice = {"index": 0, "message": on_the_wire(answer), "finish_reason": finish_reason}
    return {
        "request": {"model": "m", "messages": list(map(on_the_wire, history)), "tools": TOOLS, **keys},
        "response": {"id": "chatcmpl-1", "object": "chat.completion", "choices": [choice]},
    }


def halves(text):
    return text[: len(text) // 2], text[len(text) // 2 :]


def streamed_pair(history, answer):
    message = on_the_wire(answer)
    deltas = [{"role": "assistant", "content": ""}]
    deltas += [{key: half} for key in ("reasoning", "content") for half in halves(message.get(key) or "")]
    for call in message.get("tool_calls", []):
        first, second = halves(call["function"]["arguments"])
        pieces = [
            call | {"function": call["function"] | {"arguments": first}},
            {"function": {"arguments": second}},
        ]
        deltas += [{"tool_calls": [{"index": 0, **piece}]} for piece in pieces]
    choices = [{"index": 0, "delta": delta, "finish_reason": None} for delta in deltas]
    choices.append({"index": 0, "delta": {}, "finish_reason": "stop"})
    chunks = [{"object": "chat.completion.chunk", "choices": [choice]} for choice in choices]
    return chat_pair(history, answer) | {"response": [*chunks, {"choices": [], "usage": {}}]}


def as_events(pair):
    return pair | {
        "response": "".join(f"data: {json.dumps(c)}\r\n\r\n" for c in pair["response"]) + "data: [DONE]"
    }


def blocks(message):
    if message["role"] == "tool":
        parts = [{"type": "text", "text": message["content"]}]
        return user([{"type": "tool_result", "tool_use_id": message["tool_call_id"], "content": parts}])
    content = []
    if "reasoning_content" in message:
        content.append({"type": "thinking", "thinking": message["reasoning_content"], "signature": "x"})
    if message["content"]:
        content.append({"type": "text", "text": message["content"]})
    for call in message.get("tool_calls", []):
        name, arguments = call["function"].values()
        content.append({"type": "tool_use", "id": call["id"], "name": name, "input": arguments})
    return {"role": message["role"], "content": content}


def anthropic_request(messages):
    tool = {"input_schema": WEATHER["parameters"], "name": "weather", "description": WEATHER["description"]}
    return {
        "system": blocks(messages[0])["content"],
        "messages": list(map(blocks, messages[1:])),
        "tools": [tool],
    }


def anthropic_pair(history, answer, stop_reason="end_turn"):
    response = {"id": "msg_1", "type": "message", **blocks(answer), "stop_reason": stop_reason}
    return {"request": anthropic_request(history), "response": response}


def anthropic_stream(history, answer):
    events = [{"type": "message_start", "message": {"role": "assistant", "content": []}}, {"type": "ping"}]
    for index, block in enumerate(blocks(answer)["content"]):
        field = "input" if block["type"] == "tool_use" else block["type"]
        key, text = ("partial_json", json.dumps(block[field])) if field == "input" else (field, block[field])
        events.append({"type": "content_block_start", "index": index, "content_block": block | {field: ""}})
        events += [
            {"type": "content_block_delta", "index": index, "delta": {key: half}} for half in halves(text)
        ]
    events.append({"type": "message_delta", "delta": {"stop_reason": "end_turn"}})
    return {"request": anthropic_request(history), "response": events}


def items(message):
    if message["role"] == "tool":
        return [
            {"type": "function_call_output", "call_id": message["tool_call_id"], "output": message["content"]}
        ]
    if message["role"] == "user":
        return [user([{"type": "input_text", "text": message["content"]}])]
    found = []
    if "reasoning_content" in message:
        content = [{"type": "reasoning_text", "text": message["reasoning_content"]}]
        found.append({"type": "reasoning", "summary": [], "content": content})
    if message["content"]:
        found.append({"type": "message", **assistant([{"type": "output_text", "text": message["content"]}])})
    for call in on_the_wire(message).get("tool_calls", []):
        found.append({"type": "function_call", "id": "fc_1", "call_id": call["id"], **call["function"]})
    return found


def responses_pair(history, answer, is_stored=False, status="completed"):
    def name(length):
        return f"resp_{history[1]['content']}_{length}"

    request = {
        "instructions": history[0]["content"],
        "tools": [{"type": "function", **WEATHER, "strict": None}],
    }
    if is_stored and len(history) > 2:
        request |= {"input": items(history[-1]), "previous_response_id": name(len(history) - 2)}
    else:
        request["input"] = [item for message in history[1:] for item in items(message)]
    response = {"id": name(len(history)), "object": "response", "status": status, "error": None}
    return {"request": request, "response": response | {"output": items(answer)}}


def batch(pairs):
    """The input file's lines and the output file's."""
    return (
        [
            {"custom_id": f"r{n}", "url": "/v1/chat/completions", "body": p["request"]}
            for n, p in enumerate(pairs)
        ],
        [
            {"custom_id": f"r{n}", "response": {"status_code": 200, "body": p["response"]}, "error": None}
            for n, p in enumerate(pairs)
        ],
    )


def anthropic_batch(pairs):
    return (
        [{"custom_id": f"r{n}", "params": pair["request"]} for n, pair in enumerate(pairs)],
        [
            {"custom_id": f"r{n}", "result": {"type": "succeeded", "message": p["response"]}}
            for n, p in enumerate(pairs)
        ],
    )
