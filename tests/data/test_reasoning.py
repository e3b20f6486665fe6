"""Reasoning in every form that rows have, through templates with every kind of marker."""

import re
from functools import cache

import pytest

from draftsmith.data.corpus import prepare
from draftsmith.data.rows import parse_row
from draftsmith.data.show import print_summary
from tests.data import chats, families
from tests.data.chats import assistant, calling, make_template, marked, result, user

# What each model writes for the content A, with the reasoning R and without any.
WRITTEN = {
    "qwen3": ("<think>\nR\n</think>\n\nA", "<think>\n\n</think>\n\nA"),
    "qwen3.5": ("R\n</think>\n\nA", "\n</think>\n\nA"),
    "deepseek-v3": ("R\n</think>\n\nA", "\n</think>\n\nA"),
    "deepseek-v3.1": ("R</think>A", "</think>A"),
    "gpt-oss": ("<|analysis|>R<|over|><|start|>assistant<|final|>A", "<|final|>A"),
    "cohere": ("R<|mused|><|text|>A<|over|>", "<|mused|><|text|>A<|over|>"),
    "gemma4": ("<|lane>thought\nR\n<lane|>A", "A"),
    "kimi": ("<think>R</think>A", "<think></think>A"),
    "ministral": ("[THINK]R[/THINK]A", "A"),
    "olmo": ("R\n</ponder>\n\nA", "\n</ponder>\n\nA"),
    "apriel": ("R\nFinal: A", "\nFinal: A"),
    "horizon": ("R</x:muse>A", "</x:muse>A"),
}
TEXT = {"type": "text", "text": "A"}
FORMS = [
    *([assistant("A", **{key: "R"})] for key in ("reasoning_content", "reasoning", "thinking", "tool_plan")),
    [assistant("A", reasoning={"content": [{"type": "reasoning_text", "text": "R"}], "summary": ["S"]})],
    [assistant("A", reasoning_details=[{"type": "reasoning.text", "text": "R"}, {"data": "xyz"}])],
    [assistant([{"type": "thinking", "thinking": "R"}, {"type": "redacted_thinking", "data": "xyz"}, TEXT])],
    [assistant([{"type": "thinking", "thinking": [{"type": "text", "text": "R"}]}, TEXT])],
    [assistant([{"text": "R", "thought": True}, {"text": "A"}])],
    [assistant("R", channel="analysis"), assistant("A", channel="final")],
    [assistant("<think>\nR\n</think>\n\nA")],
    [assistant("R\n</think>\n\nA", thinking=True)],
    [assistant("[THINK]R[/THINK]A")],
    [assistant("<think>R</think>A", reasoning_content="R")],
]


@cache
def load(name, thinking=True):
    return make_template((families.TEMPLATES | families.REASONERS)[name], enable_thinking=thinking)


def trained(template, messages):
    return re.findall("⟦(.*?)⟧", "".join(marked(template, messages)), re.DOTALL)


@pytest.mark.parametrize("name", WRITTEN)
def test_every_form_is_trained_as_the_model_writes_it(name):
    reasoned, plain = (text + "<|end|>" for text in WRITTEN[name])
    for form in [*FORMS, [assistant(WRITTEN[name][0])]]:
        assert trained(load(name), [user("Q"), *form]) == [reasoned], form
    assert trained(load(name), [user("Q"), assistant("A")]) == [plain]


@pytest.mark.parametrize("name", WRITTEN)
def test_each_step_of_an_agent_keeps_its_reasoning_once(name):
    steps = [calling("Oslo") | {"reasoning": "R1"}, result("Snow"), assistant("A", reasoning="R2")]
    for before in ([], [assistant("")]):  # ShareGPT gives a call a turn of its own
        call, answer = trained(load(name), [user("Q"), *before, *steps])
        assert re.findall(r"R\d|Oslo|Snow", call + answer) == ["R1", "Oslo", "R2"]


@pytest.mark.parametrize("name", WRITTEN)
def test_a_generated_answer_enters_the_history_as_a_server_parses_it(name):
    template = load(name)
    for raw, reasoning in zip(WRITTEN[name], ("R", ""), strict=True):
        parsed = assistant("A", reasoning=reasoning, reasoning_content=reasoning)
        if name == "ministral" and reasoning:
            parsed = assistant([{"type": "thinking", "thinking": "R"}, TEXT])
        served = template.tokenizer.apply_chat_template(
            [user("Q"), parsed, user("Q2")], add_generation_prompt=True, enable_thinking=True
        )
        assert template.prompt([user("Q"), assistant(raw), user("Q2")]) == served["input_ids"]


def test_white_space_that_the_model_chose_stays_in_the_history():
    template, raw = load("horizon"), " R\n</x:muse>\nA"
    assert raw in template.tokenizer.decode(template.prompt([user("Q"), assistant(raw, token_ids=[1])]))


@pytest.mark.parametrize(("name", "raw"), [("cohere", "So far"), ("gemma4", "<|lane>thought\nSo far")])
def test_an_answer_cut_while_it_reasons_leaves_no_content(name, raw):
    cut = assistant(raw, finish_reason="length")
    assert load(name).prompt([user("Q"), cut, user("Q2")]) == load(name).prompt(
        [user("Q"), assistant(""), user("Q2")]
    )
    assert trained(load(name), [user("Q"), cut]) == [raw]


@pytest.mark.parametrize("name", ["qwen3", "qwen3.5", "deepseek-v3.1", "cohere", "gemma4", "qwen2.5"])
def test_with_thinking_off_or_unknown_the_answer_alone_is_trained_and_the_loss_is_noted(name):
    template = load(name, thinking=False)
    for fields in ({}, {"reasoning": "R"}):
        [sample] = template.samples(parse_row({"messages": [user("Q"), assistant("A", **fields)]}))
        assert sample.loses_reasoning == bool(fields)
        assert "R" not in template.tokenizer.decode(sample.tokens)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen2.5", "<think>R</think>A"),
        ("ministral", "<thinking>R</thinking>A"),
        ("ministral", "Close it with [/THINK] or </think>."),
        ("ministral", "[THINK] opens it."),
        ("ministral", "It looks so:\n<think>\nR\n</think>\nA"),
    ],
)
def test_text_that_only_looks_like_reasoning_stays_as_it_is(name, text):
    assert trained(load(name), [user("Q"), assistant(text)]) == [text + "<|end|>"]


def test_a_thought_that_quotes_the_content_is_not_trained_twice():
    steps = [assistant("Look first. `ls`", thought="Look first.", action="ls"), assistant("A", thought="R")]
    found = [trained(load("ministral"), [user("Q"), step]) for step in steps]
    assert found == [["Look first. `ls`<|end|>"], ["[THINK]R[/THINK]A<|end|>"]]


def test_rows_that_lose_their_reasoning_are_counted(recipe_for, capsys):
    rows = [{"messages": [user(f"Q{n}"), assistant("Yes", reasoning="Why" * (n % 2))]} for n in range(6)]
    rows[1]["chat_template_kwargs"] = {"enable_thinking": True}
    corpus = prepare(recipe_for(rows, chats.THINKS, template_options={"enable_thinking": False}))
    print_summary(corpus)
    assert "no place for the reasoning of 2 rows" in capsys.readouterr().out
