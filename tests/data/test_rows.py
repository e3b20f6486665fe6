import json

import pytest

from draftsmith.data.rows import Chat, Text, Tokens, UnusableRow, parse_row
from draftsmith.data.unusable import Reasons
from tests.data.chats import WEATHER, assistant, calling, result, system, user

PAIR = [user("Q"), assistant("A")]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": PAIR, "tools": None, "images": []},
        {"messages": json.dumps(PAIR)},
        {"conversations": PAIR, "system": "", "tools": "[]"},
        {"conversations": [{"from": "Human", "value": "Q"}, {"from": "GPT", "value": "A"}]},
        {"messages": [{"role": "USER", "content": "Q", "name": None}, assistant("A", tool_calls=None)]},
        {"messages": [user([{"type": "text", "text": "Q"}]), assistant(["A"], tool_calls=[], reasoning="")]},
        {"messages": None, "prompt": "Q", "response": "A"},
        {"prompt": [user("Q")], "completion": [assistant("A")]},
        {"instruction": "Q", "input": "", "output": "A", "text": "Q A"},
        {"question": "Q", "answer": "A"},
    ],
)
def test_layouts_of_one_chat(row):
    assert parse_row(row) == Chat(PAIR)


def test_alpaca_fields():
    row = {"system": "S", "history": [["Q", "A"]], "instruction": "Add", "input": "2, 2", "output": 4}
    assert parse_row(row).messages == [system("S"), *PAIR, user("Add\n\n2, 2"), assistant("4")]


def test_sharegpt_calls_become_openai_calls():
    turns = [
        ("human", "Q"),
        ("gpt", "Looking"),
        ("function_call", '{"name": "weather", "arguments": {"city": "Oslo"}}'),
        ("observation", {"sky": "snow"}),
        ("gpt", "A"),
    ]
    row = {"conversations": [{"from": r, "value": v} for r, v in turns], "tools": json.dumps([WEATHER])}
    call = calling("Oslo", "call00001") | {"content": "Looking"}
    assert parse_row(row) == Chat(
        [user("Q"), call, result('{"sky": "snow"}', "call00001"), assistant("A")],
        [{"type": "function", "function": WEATHER}],
    )


def test_malformed_arguments_stay_as_written():
    call = {"function": {"name": "weather", "arguments": '{"city": '}}
    message = parse_row({"messages": [user("Q"), assistant(None, tool_calls=[call])]}).messages[1]
    assert message["content"] == ""
    assert message["tool_calls"][0]["function"] == call["function"]


def test_prompts_leave_a_place_for_each_answer():
    assert parse_row({"prompt": "Q"}).messages == [user("Q"), assistant(None)]
    assert parse_row({"turns": ["Q", "R"]}).messages == [
        user("Q"),
        assistant(None),
        user("R"),
        assistant(None),
    ]


def test_text_and_tokens():
    assert parse_row({"text": "Once"}) == Text("Once")
    assert parse_row({"input_ids": [7, 8]}) == Tokens([7, 8], [True, True])
    assert parse_row({"input_ids": [7, 8], "loss_mask": [0, 1]}) == Tokens([7, 8], [False, True])
    assert parse_row({"input_ids": [7, 8], "labels": [-100, 8]}) == Tokens([7, 8], [False, True])


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        (3, "not an object"),
        ({"body": "Q"}, "has body"),
        ({"messages": "Q"}, "list of messages"),
        ({"messages": [{"role": "critic", "content": "Q"}]}, "unknown role .'critic'"),
        ({"messages": [{"Role": "user", "Content": "Q"}]}, "no role .has Role, Content"),
        ({"prompt": "Q", "response": {"city": "Oslo"}}, "not text .an object with city"),
        ({"messages": [user("Q"), assistant([{"type": "document", "text": "R"}])]}, "document"),
        ({"input_ids": [1, 2], "labels": ["-100", "2"]}, "whole numbers"),
        ({"messages": [*PAIR, assistant("B")]}, "two assistant turns"),
        ({"messages": [system("S")]}, "no user turn"),
        ({"messages": [user(None), assistant("A")]}, "no content"),
        ({"messages": [user([{"type": "image_url", "image_url": {"url": "a.png"}}])]}, "image"),
        ({"messages": [user("Q"), calling("Oslo"), result([{"type": "image"}])]}, "image"),
        ({"messages": PAIR, "images": ["a.png"]}, "image"),
        ({"messages": [user("half a pair \ud83d")]}, "UTF-8"),
        ({"messages": PAIR, "tools": '[{"a": ' + "[" * 100 + "]" * 100 + "}]"}, "nested"),
        ({"input_ids": [1, 2.5]}, "whole numbers"),
        ({"input_ids": [1, 2], "loss_mask": [1]}, "loss mask"),
    ],
)
def test_unusable_rows_say_why(row, reason):
    with pytest.raises(UnusableRow, match=reason):
        parse_row(row)


def test_any_field_of_any_type_is_parsed_or_refused():
    def changed(value, other):
        yield other
        if isinstance(value, dict):
            yield from (value | {key: new} for key in value for new in changed(value[key], other))
        elif isinstance(value, list):
            yield from (
                [*value[:i], new, *value[i + 1 :]] for i, v in enumerate(value) for new in changed(v, other)
            )

    rows = [
        {
            "messages": [user("Q"), calling("Oslo"), result("Snow"), assistant("A", token_ids=[1])],
            "tools": [WEATHER],
        },
        {
            "instruction": "Q",
            "input": "I",
            "output": "A",
            "history": [["Q", "A"]],
            "reasoning": "R",
            "system": "S",
        },
        {"input_ids": [1], "loss_mask": [1]},
        {"turns": ["Q"]},
    ]
    refused = 0
    for other in (None, True, 1.5, "", "x", [], [None], [[1]], {}, {"type": []}, b"x"):
        for row in (new for original in rows for new in changed(original, other)):
            try:
                parse_row(row)
            except UnusableRow:
                refused += 1
    assert refused > 100


def test_reasons_are_told_in_whole_sentences():
    reasons = Reasons()
    for line in range(1, 5):
        reasons.add(f"a:{line}", UnusableRow("no user turn"))
    for line in (5, 6):
        reasons.add(f"a:{line}", UnusableRow("the chat template refuses it"))
    reasons.add("a:7", UnusableRow("unknown role", "'narrator'"))
    assert reasons.lines("chat", "ended early") == [
        "4 chats ended early, because each has no user turn. See a:1, a:2, a:3 and 1 more.",
        "2 chats ended early, because the chat template refuses them. See a:5, a:6.",
        "1 chat ended early, because it has an unknown role. See a:7 ('narrator').",
    ]
    assert list(reasons) == ["no user turn", "the chat template refuses it", "unknown role"]
