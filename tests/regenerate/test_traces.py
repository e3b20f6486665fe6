"""Agents' traces, and what rows say about their turns, through `regenerate`."""

import json

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from draftsmith.data.corpus import prepare
from draftsmith.data.template import Sample
from draftsmith.recipe.schema import Recipe
from draftsmith.regenerate.regeneration import regenerate
from draftsmith.run_directory import RunDirectory
from tests.data.chats import TRACE, TRACE_ROW, TRACE_TEMPLATE, answers, assistant, user, write_lines
from tests.target.helpers import reference_answer


@pytest.fixture
def make(tmp_path, tiny_target):
    def recipe(rows, **data):
        (tmp_path / "chat.jinja").write_text(TRACE_TEMPLATE)
        data |= {
            "train": write_lines(tmp_path / "chats.jsonl", rows),
            "chat_template": tmp_path / "chat.jinja",
        }
        return Recipe(
            target={"model": tiny_target},
            data=data | {"regenerate": True, "validation_fraction": 0},
            regenerate={"max_new_tokens": 5},
            output_dir=tmp_path / "run",
        )

    return recipe


def trained(recipe):
    corpus = prepare(recipe)
    return list(answers(Sample(corpus.tokens(i).tolist(), corpus.mask(i).tolist()) for i in corpus.train))


def expected(folder, histories, tools=None, **options):
    """Each prompt and its greedy answer, by transformers alone."""
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
    options |= {"chat_template": TRACE_TEMPLATE, "add_generation_prompt": True, "return_dict": False}
    prompts = [tokenizer.apply_chat_template(history, tools, **options) for history in histories]
    return [(prompt, reference_answer(model, prompt, 5, [257])) for prompt in prompts]


@pytest.mark.parametrize("length", [8, 7])
def test_every_turn_of_a_trace_is_answered_and_trained_once_after_the_logged_history(
    make, tiny_target, length
):
    recipe = make([TRACE_ROW | {"messages": TRACE[:length]}])
    summary = regenerate(recipe)
    assert (summary["answers"], summary["cut"], summary["shortened"]) == (4, 4, {})
    histories = [TRACE[:turn] for turn in (1, 3, 5, 7)]
    assert trained(recipe) == expected(tiny_target, histories, TRACE_ROW["tools"], effort="low")


def test_a_regenerated_trace_can_be_regenerated(make):
    regenerate(recipe := make([TRACE_ROW]))
    path = RunDirectory.of(recipe).regenerated
    row = json.loads(path.read_text())
    path.unlink()
    regenerate(make([row]))
    assert json.loads(path.read_text()) == row


def test_a_trace_ends_before_a_prompt_that_is_too_long(make, tiny_target):
    wanted = expected(tiny_target, [TRACE[:1], TRACE[:3]])
    recipe = make([{"messages": TRACE}], max_length=len(wanted[-1][0]) + 5)
    assert "no room" in str(regenerate(recipe)["shortened"]) and trained(recipe) == wanted


def test_an_answer_of_weight_zero_stays_as_context(make, tiny_target):
    shown = [user("Example"), assistant("Like this", weight=0)]
    recipe = make(
        [{"messages": [*shown, user("Now"), assistant("Old")]}, {"messages": [user("Other"), shown[1]]}]
    )
    assert list(regenerate(recipe)["dropped"]) == ["every answer is marked as not to be trained on"]
    assert trained(recipe) == expected(tiny_target, [[*shown, user("Now")]])


def test_a_row_whose_options_change_is_answered_again(make):
    regenerate(make([{"prompt": "Why?"}]))
    summary = regenerate(make([{"prompt": "Why?", "chat_template_kwargs": {"effort": "low"}}]))
    assert (summary["generated"], summary["stale"]) == (1, 1)


@pytest.mark.parametrize("is_training", [False, True])
def test_a_trace_that_an_earlier_version_ended_early_is_redone_unless_a_run_trains_on_it(make, is_training):
    regenerate(recipe := make([{"prompt": "Plain"}, {"messages": TRACE[:2]}]))
    run = RunDirectory.of(recipe)
    run.regenerated.write_text(old := run.regenerated.read_text().replace('"version": 3', '"version": 2'))
    if is_training:
        run.checkpoint(1).mkdir(parents=True)
    summary = regenerate(make([{"prompt": "Plain"}, {"messages": TRACE}]))
    assert (summary["resumed"], summary["answers"]) == ((2, 0) if is_training else (1, 4))
    assert (run.regenerated.read_text() == old) == is_training
