"""A run's held-out chats are those that it held out, whatever becomes of its data."""

import json
import shutil
from pathlib import Path

import pytest

from draftsmith.cli import main
from draftsmith.data.corpus import prepare
from draftsmith.evaluate import loading
from draftsmith.run.pipeline import train
from draftsmith.run_directory import RunDirectory
from tests import tiny
from tests.bench.test_bench import run_json
from tests.data.chats import assistant, numbered, user, write_lines
from tests.runs import recipe_with

SHORT = ("--max-new-tokens", 2, "--no-baseline")


@pytest.fixture(autouse=True)
def in_the_recipes_folder(recipe_file, monkeypatch):
    monkeypatch.chdir(recipe_file.parent)
    write_lines(Path("chats.jsonl"), numbered(24))


@pytest.fixture
def evaluate(recipe_file, capsys, monkeypatch):
    """Runs `eval`, and gives the questions that it was asked."""
    original, asked = loading.run_trials, []

    def record(target, draft, template, prompts, *rest):
        asked[:] = [prompt.messages[0]["content"] for prompt in prompts]
        return original(target, draft, template, prompts, *rest)

    def run():
        assert "trained on" not in run_json(capsys, "eval", recipe_file, *SHORT)[1]
        return list(asked)

    monkeypatch.setattr(loading, "run_trials", record)
    return run


def questions(corpus, side):
    texts = (tiny.make_tokenizer().decode(corpus.tokens(index)) for index in side)
    return [text.removeprefix("<|im_start|>user\n").partition("<|im_end|>")[0] for text in texts]


@pytest.mark.parametrize("overrides", [[], ["data.validation=val.jsonl"]])
def test_editing_or_deleting_the_data_changes_nothing(overrides, recipe_file, evaluate):
    write_lines(Path("val.jsonl"), numbered(3, "unseen"))
    recipe = recipe_with(recipe_file, "train.max_steps=1", *overrides)
    corpus = prepare(recipe)
    held_out = questions(corpus, corpus.validation)
    assert len(held_out) == 3
    train(recipe)

    write_lines(Path("chats.jsonl"), numbered(48))
    write_lines(Path("val.jsonl"), numbered(5))
    with pytest.raises(SystemExit, match="fingerprint"):  # and the refused run stores nothing
        main(["train", str(recipe_file), *overrides])
    assert evaluate() == held_out
    for name in ("chats.jsonl", "val.jsonl"):
        Path(name).unlink()
    for name in ("run/tokens", "run/checkpoints"):
        shutil.rmtree(name)
    assert evaluate() == held_out


def test_a_regenerated_copy_of_a_validation_chat_is_not_trained_on(recipe_file, evaluate):
    long = {"messages": [user("long"), assistant("One"), user("more"), assistant("Two")]}
    write_lines(Path("chats.jsonl"), [*numbered(4), long])
    write_lines(Path("val.jsonl"), [*numbered(1), long])
    data = ["data.validation=val.jsonl", "data.regenerate=true", "regenerate.max_new_tokens=3"]
    recipe = recipe_with(recipe_file, *data, "train.max_steps=0")
    train(recipe)
    regenerated = json.loads(RunDirectory.of(recipe).regenerated.read_text().splitlines()[-1])
    assert len(regenerated["messages"]) == 2  # its first answer was cut, which ended it
    corpus = prepare(recipe)
    assert questions(corpus, corpus.train) == ["question 1", "question 2", "question 3"]
    assert evaluate() == ["question 0", "long"]


def test_deleted_held_out_chats_are_found_again_while_the_data_is_the_same(recipe_file, evaluate):
    train(recipe_with(recipe_file, "train.max_steps=0"))
    before, [path] = evaluate(), Path("run").glob("held-out-*.jsonl")
    path.unlink()
    assert evaluate() == before
    path.unlink()
    write_lines(Path("chats.jsonl"), numbered(48))
    with pytest.raises(SystemExit, match="Give --prompts"):
        main(["eval", str(recipe_file)])


def test_prompts_that_were_trained_on_are_counted(recipe_file, tiny_target, capsys):
    draft = train(recipe_with(recipe_file, "train.max_steps=1"))
    given = ["--target", tiny_target, "--draft", draft, "--prompts", "chats.jsonl", "--limit=1"]
    assert "trained on 21 of the 24 prompts" in run_json(capsys, "eval", *given, *SHORT)[1]
    longer = [{"messages": [*row["messages"], {"role": "user", "content": "Go on"}]} for row in numbered(24)]
    write_lines(Path("chats.jsonl"), longer)
    assert "trained on 21 of the 24 prompts" in run_json(capsys, "eval", *given, *SHORT)[1]
