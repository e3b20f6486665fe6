"""A logged request and its response, to a row for each answer."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from draftsmith.data.apis import from_blocks, from_items
from draftsmith.data.messages import REASONING_KEYS
from draftsmith.data.rows import CHAT_KEYS
from draftsmith.data.streams import has_choices, unstreamed
from draftsmith.data.unusable import UnusableRow
from draftsmith.data.values import as_fields, as_list, decoded, first_given

REQUEST_KEYS = ("request", "request_body", "body", "params")
RESPONSE_KEYS = ("response", "response_body", "result")
CARRIED_KEYS = ("system", "system_prompt", "tools", "functions", "category")
FAILED = "the request failed"
# The reasons to stop after which the model wrote no end token, in all the APIs.
UNFINISHED = (
    *("length", "content_filter", "abort", "incomplete"),
    *("max_tokens", "stop_sequence", "refusal", "pause_turn", "model_context_window_exceeded"),
)
# A response that a logger cut short or printed as Python does, or a proxy's error page.
NO_ANSWER = re.compile(
    r"""^\s*((\[?\{\s*["']|\w+\()(id|type)["']?[:=]|<!DOCTYPE|<html)|["'](choices|object|stop_reason)["']:"""
)


@dataclass(frozen=True)
class Exchange:
    request: dict | None  # None in a batch's output file
    response: Any  # None where only the request was logged
    failure: str | None
    batch_id: str | None
    category: Any


@contextmanager
def following_the_api() -> Iterator[None]:
    """The readers take each API at its word, so a value of another type ends up here."""
    try:
        yield
    except (TypeError, AttributeError, LookupError, ValueError, RecursionError) as error:
        detail = f"{error} is missing" if isinstance(error, KeyError) else str(error)
        raise UnusableRow("the request or response does not follow its API", detail) from None


def find_exchange(value: Any) -> Exchange | None:
    """None for a row that is not from a log."""
    row = decoded(value)
    if not isinstance(row, dict):
        return None
    chat = first_given(row, CHAT_KEYS)
    bodies = (_body(row[key]) for key in REQUEST_KEYS if key in row and not chat)
    request = next(filter(_is_request, bodies), None)
    given = row if chat and has_choices(row) else first_given(row, RESPONSE_KEYS)
    response = unstreamed(_body(given))
    failure = _failure(row) or _failure(decoded(given)) or _failure(response)
    batch_id = None if row.get("custom_id") is None else str(row["custom_id"])
    if not _is_response(response):
        # Beside a request's body, JSON text is a response's body too, perhaps of another API.
        response = decoded(given) if request and isinstance(decoded(given), dict | list) else given
    if request is None and (chat or _is_request(row)):
        # Ordinary rows have such fields too, and an answer may be JSON of any shape.
        is_open = chat and "response" in row and _last_role(chat) in ("user", "human", "tool")
        if not (_is_response(response) or _is_response(_body(given)) or is_open):
            return None
        failure = _failure(row) if isinstance(response, str) and not _is_response(_body(given)) else failure
        request, batch_id = row, None
    elif request is None and not (batch_id and (failure or _is_response(response))):
        return None
    if request and isinstance(request.get("extra_body"), dict):  # as given to OpenAI's client
        request = request | request["extra_body"]
    return Exchange(request, response, failure, batch_id, row.get("category"))


def is_responses_api(response: Any) -> bool:
    return isinstance(response, dict) and isinstance(response.get("output"), list) and "id" in response


def as_rows(exchange: Exchange, earlier: list[dict]) -> list[dict]:
    """`earlier` holds the messages that the server kept, and the request only refers to."""
    request, response = exchange.request, exchange.response
    if exchange.failure:
        raise UnusableRow(FAILED, exchange.failure)
    if request is None:
        raise UnusableRow("no batch input has its custom_id", str(exchange.batch_id))
    as_fields(request, "the request")  # refuses images beside the messages
    row = {"category": exchange.category} | {key: request[key] for key in CARRIED_KEYS if key in request}
    row["chat_template_kwargs"] = _template_options(request)
    if "input" in request and isinstance(request.get("conversation"), str | dict):
        raise UnusableRow("the server kept the earlier turns, in a conversation that is not logged")
    if chat := first_given(request, CHAT_KEYS):
        history = from_blocks(as_list(chat, "messages"))
    elif "input" in request:
        system = [{"role": "system", "content": request.get("instructions")}]
        history = system * bool(request.get("instructions")) + earlier + from_items(request["input"])
    elif has_choices(response) and not any("message" in choice for choice in response["choices"]):
        return _completions(request, response)
    else:
        history = [{"role": "user", "content": request["prompt"]}]
    if response is None:
        return [row | {"messages": history}]
    if isinstance(response, str) and not NO_ANSWER.search(response):
        reasoning = first_given(request, REASONING_KEYS)  # in an API's request, these keys hold settings
        response = {
            "role": "assistant",
            "content": response,
            "reasoning": isinstance(reasoning, str) and reasoning,
        }
    return [row | {"messages": _answered(history, answer)} for answer in _answers(response)]


def _body(value: Any) -> Any:
    """Batch files and proxies wrap it, with a status code or headers."""
    value = decoded(value)
    if isinstance(value, dict) and value.get("type") == "succeeded":
        return value.get("message")
    return decoded(value["body"]) if isinstance(value, dict) and value.get("body") else value


def _is_request(value: Any) -> bool:
    return isinstance(value, dict) and first_given(value, ("messages", "prompt", "input")) is not None


def _is_response(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    error = value.get("error")
    is_error = value.get("object") == "error" or (
        isinstance(error, dict) and {"message", "type"} <= set(error)
    )
    is_message = value.get("role") == "assistant" and (
        "stop_reason" in value or value.get("type") == "message"
    )
    return is_error or is_message or has_choices(value) or is_responses_api(value)


def _last_role(chat: Any) -> Any:
    messages = decoded(chat)
    last = decoded(messages[-1]) if isinstance(messages, list) and messages else None
    return last.get("role", last.get("from")) if isinstance(last, dict) else None


def _failure(value: Any) -> str | None:
    if not isinstance(value, dict):
        return None
    error = decoded(value.get("error"))
    if error and not isinstance(error, float):  # pandas saves a gap as NaN
        return str(error.get("message", error) if isinstance(error, dict) else error)
    for key in ("status_code", "status", "type", "object"):
        if re.fullmatch(r"[45]\d\d(\.0)?|error(ed)?|failed|failure|cancell?ed|expired", str(value.get(key))):
            return str(value.get("message") or f"{key} {value[key]}")
    return None


def _template_options(request: dict) -> dict:
    """What vLLM gives the template for this request."""
    options = as_fields(request.get("chat_template_kwargs") or {}, "chat_template_kwargs")
    settings = {key: value for key, value in request.items() if isinstance(value, dict)}
    effort = request.get("reasoning_effort") or settings.get("reasoning", {}).get("effort")
    if settings.get("thinking", {}).get("type") == "disabled":
        effort = "none"
    effort = effort or settings.get("output_config", {}).get("effort")
    if effort:
        options = {"enable_thinking": effort != "none"} | options | {"reasoning_effort": effort}
    return options | ({"documents": request["documents"]} if request.get("documents") else {})


def _answers(response: Any) -> list[dict]:
    if has_choices(response):
        return [_choice(choice, response) for choice in _finished_choices(response)]
    if is_responses_api(response):
        if response.get("status") in ("queued", "in_progress") or not response["output"]:
            raise UnusableRow(FAILED, "the response has no output")
        return [from_items(response["output"])[-1] | _ending(response.get("status"))]
    if isinstance(response, dict) and response.get("role") == "assistant":
        return [from_blocks([response])[-1] | _ending(response.get("stop_reason"))]
    raise UnusableRow("the response is in no form that Draftsmith reads", str(response))


def _finished_choices(response: dict) -> list[dict]:
    if choices := [choice for choice in response["choices"] if choice.get("finish_reason") != "error"]:
        return choices
    raise UnusableRow(FAILED, "the response has no answer")


def _choice(choice: dict, response: dict) -> dict:
    message = as_fields(choice["message"], "a message")
    content = message.get("content") or message.get("refusal") or ""
    prompt_ids = choice.get("prompt_token_ids") or response.get("prompt_token_ids")
    ids = {"token_ids": choice.get("token_ids"), "prompt_token_ids": prompt_ids}
    is_at_stop_text = isinstance(choice.get("stop_reason", choice.get("matched_stop")), str)  # vLLM, SGLang
    ending = _ending("stop_sequence" if is_at_stop_text else choice.get("finish_reason"))
    return message | {"role": "assistant", "content": content} | ids | ending


def _ending(reason: Any) -> dict:
    return {"finish_reason": "length"} if reason in UNFINISHED else {}


def _answered(history: list, answer: dict) -> list:
    if _last_role(history) != "assistant":
        return [*history, answer]
    begun, rest = (_parts(decoded(message)) for message in (history[-1], answer))
    texts = ["".join(part.get("text") or "" for part in parts) for parts in (begun, rest)]
    # Either the logger appended the answer, or the request began it and the model went on.
    return [*history[:-1], answer if texts[1].startswith(texts[0]) else answer | {"content": begun + rest}]


def _parts(message: dict) -> list[dict]:
    content = message.get("content") or ""
    return content if isinstance(content, list) else [{"type": "text", "text": content}]


def _completions(request: dict, response: dict) -> list[dict]:
    if request.get("suffix"):
        raise UnusableRow("the server built the prompt from a suffix")
    prompts = request["prompt"]
    prompts = [prompts] if isinstance(prompts, str) or isinstance(prompts[0], int) else prompts
    rows = []
    for choice in _finished_choices(response):
        prompt = prompts[int(choice.get("index", 0)) // int(request.get("n") or 1)]
        text = choice.get("text") or ""
        stop = choice.get("stop_reason", choice.get("matched_stop"))
        # OpenAI's own API does not say whether a stop text or the end token ended the answer.
        is_at_stop_text = isinstance(stop, str) or (request.get("stop") and "stop_reason" not in choice)
        row = {
            "raw_prompt": prompt,
            "completion": text.removeprefix(prompt) if request.get("echo") else text,
            "add_special_tokens": request.get("add_special_tokens"),
            "has_end": not is_at_stop_text and not _ending(choice.get("finish_reason")),
        }
        rows.append(row | {key: choice.get(key) for key in ("prompt_token_ids", "token_ids")})
    return rows
