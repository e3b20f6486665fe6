"""Templates and data like the published ones, and those themselves if DRAFTSMITH_TEST_DATA is set."""

import json
from functools import cache

import pytest

from draftsmith.data.rows import parse_row
from draftsmith.data.sources import read_rows
from draftsmith.data.template import load_template
from draftsmith.data.unusable import UnusableRow
from draftsmith.errors import UserError
from draftsmith.recipe.schema import TargetSection
from tests.data import chats, families
from tests.data.chats import ORIGINS, answers, assistant, calling, outside_data, result, system, user

DEEPSEEK_END = "<\uff5cend\u2581of\u2581sentence\uff5c>"
# The token that ends a reply, and the one that ends a tool call if that is another.
PUBLISHED_ENDS = {
    "qwen2.5": ["<|im_end|>"],
    "qwen3": ["<|im_end|>"],
    "qwen3.5": ["<|im_end|>"],
    "llama3.1": ["<|eot_id|>"],
    "llama4": ["<|eot|>"],
    "deepseek-v3": [DEEPSEEK_END],
    "deepseek-v3.1": [DEEPSEEK_END],
    "gpt-oss": ["<|return|>", "<|call|>"],
    "gemma3": ["<end_of_turn>"],
    "mistral-nemo": ["</s>"],
    "glm4-moe": ["<|user|>", "<|observation|>"],
}
REASONERS = {"qwen3", "qwen3.5", "deepseek-v3", "deepseek-v3.1", "gpt-oss", "glm4-moe"}
CHATS = {
    "plain": [user("Question 1"), assistant("Answer 1")],
    "turns": [system("Rules")]
    + [speak(f"{word} {n}") for n in "123" for speak, word in ((user, "Question"), (assistant, "Answer"))],
    "reasoning": [
        message
        for n in "12"
        for message in (user(f"Question {n}"), assistant(f"Answer {n}", reasoning_content=f"Thought {n}"))
    ],
    "tools": [
        *[user("Question 1"), calling("Oslo"), result("Snow"), assistant("Answer 1")],
        *[user("Question 2"), calling("Lima", "b"), result("Snow", "b"), assistant("Answer 2")],
    ],
}


ENDS = {"ours": families.ENDS, "published": PUBLISHED_ENDS}


@cache
def load(origin, name, thinking=None):
    text = families.TEMPLATES[name]
    if origin == "published":
        text = outside_data(f"chat-templates/{name}.jinja").read_text("utf-8")
    options = {} if thinking is None else {"enable_thinking": thinking}
    return chats.make_template(text, ENDS[origin][name], **options)


def served(name, template, messages, tools):
    """The prompt by transformers alone, with calls in the form that each template asks for."""
    messages = json.loads(json.dumps(messages))
    for message in messages:
        if "reasoning_content" in message:
            message["thinking"] = message["reasoning_content"]
        for call in message.get("tool_calls", []):
            if name == "deepseek-v3":
                call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
    if name == "mistral-nemo":
        messages = template.renderer.adapt(messages)
    options = template.renderer.options
    return template.tokenizer.apply_chat_template(messages, tools, add_generation_prompt=True, **options)[
        "input_ids"
    ]


@pytest.mark.parametrize("kind", CHATS)
@pytest.mark.parametrize("name", PUBLISHED_ENDS)
@pytest.mark.parametrize("origin", ORIGINS)
def test_every_answer_follows_the_served_prompt(origin, name, kind):
    chat = parse_row({"messages": CHATS[kind], "tools": [chats.WEATHER] if kind == "tools" else None})
    if (name, kind) == ("gemma3", "tools"):
        with pytest.raises(UnusableRow, match="roles must alternate"):
            list(load(origin, name).samples(chat))
        return
    turns = [turn for turn, message in enumerate(chat.messages) if message["role"] == "assistant"]
    for thinking in (None, True, False):
        template = load(origin, name, thinking)
        for turn, (prompt, answer) in zip(turns, answers(template.samples(chat)), strict=True):
            message, text = chat.messages[turn], template.tokenizer.decode(answer)
            assert prompt == served(name, template, chat.messages[:turn], chat.tools)
            if "tool_calls" in message:
                assert message["tool_calls"][0]["function"]["arguments"]["city"] in text
                assert text.endswith(ENDS[origin][name][-1])
            else:
                assert text.endswith(message["content"] + ENDS[origin][name][0])
            assert sum(token in template.stop_ids for token in answer) == 1
            assert not any(word in text for word in ("Question", "Rules", "Snow", "Assistant"))
            if kind == "reasoning" and thinking:
                assert (message["reasoning_content"] in text) == (name in REASONERS)
            this_turn = (template.tokenizer.decode(prompt) + text).rpartition("Question")[2]
            assert this_turn.count("<think>") == this_turn.count("</think>")


@pytest.mark.parametrize("thinking", [True, False])
@pytest.mark.parametrize("origin", ORIGINS)
def test_qwen3_think_block(origin, thinking):
    [text] = chats.marked(
        load(origin, "qwen3", thinking), [user("2+2"), assistant("4", reasoning_content="Add")]
    )
    [end] = ENDS[origin]["qwen3"]
    on, off = f"⟦<think>\nAdd\n</think>\n\n4{end}⟧", f"<think>\n\n</think>\n\n⟦4{end}⟧"
    assert text.endswith("assistant\n" + (on if thinking else off))


@pytest.mark.parametrize("name", ["qwen2.5", "qwen3", "llama3.1", "mistral-nemo", "gpt-oss", "deepseek-v3"])
@pytest.mark.parametrize("origin", ORIGINS)
def test_function_calling_files(origin, name, tmp_path):
    folder = chats.write_function_calls(tmp_path) if origin == "ours" else outside_data("formats")
    for row in read_rows([str(folder)], max_rows=30):
        chat = parse_row(row.value)
        found = list(answers(load(origin, name).samples(chat)))
        assert len(found) == sum(message["role"] == "assistant" for message in chat.messages)


def test_smollm2_on_real_chats():
    rows = read_rows([str(outside_data("train"))], max_rows=300)
    try:
        template = load_template(TargetSection(model="HuggingFaceTB/SmolLM2-135M-Instruct"))
    except UserError:
        pytest.skip("SmolLM2 cannot be downloaded")
    for row in rows:
        messages = row.value["messages"]
        found = answers(template.samples(parse_row(row.value)))
        for turn, (prompt, answer) in zip(range(1, len(messages), 2), found, strict=True):
            assert prompt == served("smollm2", template, messages[:turn], None)
            assert template.tokenizer.decode(answer) == messages[turn]["content"] + "<|im_end|>"
