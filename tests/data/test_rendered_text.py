"""A `text` row that holds a chat, rendered beforehand by transformers."""

import pytest

from draftsmith.data.corpus import prepare
from draftsmith.data.rows import parse_row
from draftsmith.data.unusable import UnusableRow
from tests import tiny
from tests.data import families
from tests.data.chats import answers, assistant, calling, make_template, result, system, user

CHAT = [system("Rules"), user("Q1"), assistant("Reply 1"), user("Q2"), assistant("Reply 2")]
NO_END_OF_RESULTS = {"gemma3", "deepseek-v3", "deepseek-v3.1"}


@pytest.mark.parametrize("name", sorted(set(families.TEMPLATES) - NO_END_OF_RESULTS))
def test_only_answers_are_trained_and_not_questions_or_results(name):
    template = make_template(families.TEMPLATES[name], families.ENDS[name])
    messages = template.renderer.adapt([*CHAT[:2], calling("Oslo"), result("Snow"), *CHAT[2:]])
    sample = template.text_sample(template.tokenizer.apply_chat_template(messages, tokenize=False))
    found = [template.tokenizer.decode(ids) for _, ids in answers([sample])]
    assert all(word in text for word, text in zip(["Oslo", "Reply 1", "Reply 2"], found, strict=True))
    assert not any(word in "".join(found) for word in ("Rules", "Q1", "Q2", "Snow", "<|start|>"))


@pytest.mark.parametrize(
    ("name", "options", "turns"),
    [("qwen2.5", {}, 5), ("llama3.1", {}, 5), ("qwen3", {"enable_thinking": False}, 3), ("qwen3.5", {}, 3)],
)
def test_the_tokens_and_mask_are_those_of_the_messages(name, options, turns):
    template = make_template(families.TEMPLATES[name], **options)
    text = template.tokenizer.apply_chat_template(CHAT[:turns], tokenize=False)
    assert [template.text_sample(text)] == list(template.samples(parse_row({"messages": CHAT[:turns]})))


def test_a_start_token_that_was_cut_from_the_text_is_put_back():
    template = make_template(families.TEMPLATES["llama3.1"])
    text = template.tokenizer.apply_chat_template(CHAT, tokenize=False)
    assert template.text_sample(text.removeprefix("<s>")) == template.text_sample(text)


@pytest.mark.parametrize("marker", ["<|result|>", "Tool says: "])
def test_a_text_with_results_is_dropped_if_nothing_ends_a_call(marker):
    turn = "<|{{ m.role }}|>" + families.BODY + families.when("not m.tool_calls", "<|end|>")
    body = families.when("m.role == 'tool'", marker + "{{ m.content }}", turn)
    template = make_template(families.each(body, "<|assistant|>"))
    render = template.tokenizer.apply_chat_template
    with pytest.raises(UnusableRow, match="give it as messages"):
        template.text_sample(render([user("Q"), calling("Oslo"), result("Snow"), CHAT[2]], tokenize=False))
    assert len(list(answers([template.text_sample(render([*CHAT, user("Tool?")], tokenize=False))]))) == 2


def test_a_chat_is_not_taken_for_plain_text_if_the_prompt_has_no_header():
    thought = families.when("m.reasoning", "<|model|><|muse|>{{ m.reasoning }}<|over|>")
    turn = families.when(
        families.IS_ANSWER, "<|model|><|text|>{{ m.content }}<|end|>", "{{ m.content }}<|over|>"
    )
    template = make_template(families.each(thought + turn, ""))
    with pytest.raises(UnusableRow, match="give it as messages"):
        template.text_sample(template.tokenizer.apply_chat_template(CHAT, tokenize=False))
    assert all(template.text_sample("One text.<|end|>Another.").mask)


def test_plain_text_is_all_trained_and_a_rendered_prompt_is_not(recipe_for):
    prompt = tiny.make_tokenizer().apply_chat_template(
        [user("Q")], add_generation_prompt=True, tokenize=False
    )
    corpus = prepare(recipe_for([{"text": "The assistant\nspoke."}, {"text": prompt}]))
    assert corpus.mask(0).all() and (corpus.summary["samples"], corpus.summary["dropped"]) == (1, 1)
