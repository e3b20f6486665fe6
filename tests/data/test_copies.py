"""No held-out chat is trained on."""

import json
from pathlib import Path

import pytest

from draftsmith.data import build
from draftsmith.data.corpus import prepare
from draftsmith.data.show import print_summary
from draftsmith.data.tokenise import RowTokeniser
from draftsmith.errors import UserError
from draftsmith.run_directory import RunDirectory
from tests.data import chats
from tests.data.chats import assistant, numbered, user, write_lines
from tests.data.test_corpus import texts


def chat(*questions, answer="Yes"):
    return {"messages": [turn for question in questions for turn in (user(question), assistant(answer))]}


def names(corpus, side):
    """Of chats that hold theirs between two #."""
    return [text.split("#")[1] for text in texts(corpus, side)]


def test_a_validation_file_inside_the_train_folder_is_not_trained_on(recipe_for, tmp_path, capsys):
    (tmp_path / "data").mkdir()
    write_lines(tmp_path / "data/a.jsonl", [chat("#a#"), {"body": "unusable"}, chat("#b#")])
    validation = write_lines(tmp_path / "data/val.jsonl", [chat("#c#", answer="~~"), chat("#d#")])
    corpus = prepare(recipe_for(train=str(tmp_path / "data"), validation=validation))
    assert (names(corpus, corpus.train), names(corpus, corpus.validation)) == (["a", "b"], ["c", "d"])
    assert corpus.token_counts(272).sum() == 2 * len("Yes.")  # with the end token
    print_summary(corpus)
    assert "2 rows were left out" in capsys.readouterr().out


def test_copies_are_known_by_what_they_ask_in_any_layout_and_length(recipe_for, tmp_path):
    held_out = [chat("#same#"), chat("#shorter#", "More"), chat("#longer#"), chat("#parts#", "Left")]
    held_out += [chat("#system#"), chat("#tools#"), {"text": "#text#"}]
    rows = [
        {"prompt": "#same#", "response": "Another answer"},
        chat("#shorter#"),
        chat("#longer#", "More"),
        {"text": "#text#"},
        chat("#parts#", "Right"),
        chat("#system#") | {"system": "Be brief"},
        chat("#tools#") | {"tools": [{"name": "search"}]},
    ]
    corpus = prepare(recipe_for(rows, validation=write_lines(tmp_path / "val.jsonl", held_out)))
    assert names(corpus, corpus.train) == ["parts", "system", "tools"]
    assert (len(corpus.validation), corpus.summary["copies"]) == (7, 4)


def test_training_on_nothing_but_the_validation_data_is_refused(recipe_for, tmp_path):
    with pytest.raises(UserError, match=r"Every chat of data\.train is also in data\.validation"):
        prepare(recipe_for(numbered(3), validation=str(tmp_path / "chats.jsonl")))


def test_chats_that_all_open_alike_keep_their_copies_out_of_training(recipe_for):
    corpus = prepare(recipe_for([chat("Hi", f"#{n}#") for n in range(20)] * 2, validation_fraction=0.25))
    held_out, trained = set(names(corpus, corpus.validation)), set(names(corpus, corpus.train))
    assert (len(held_out), len(trained), corpus.summary["copies"]) == (10, 10, 10)
    assert not held_out & trained


def test_without_copies_such_chats_are_split_as_in_the_first_release(recipe_for):
    corpus = prepare(recipe_for([chat("Hi", f"#{n}#") for n in range(20)], validation_fraction=0.25))
    assert corpus.fingerprint == "143e754b54b985c8"  # given by commit 510bec5


def test_a_chat_that_makes_up_most_of_the_data_is_not_held_out(recipe_for):
    corpus = prepare(recipe_for(numbered(1) * 100))
    assert (len(corpus.train), len(corpus.validation), corpus.summary["copies"]) == (98, 0, 2)
    assert not list(corpus.held_out_lines())


def test_a_cache_without_a_split_gets_the_same_one_and_tokenises_only_rows_in_doubt(
    recipe_for, tmp_path, monkeypatch
):
    monkeypatch.setattr(RunDirectory, "has_first_readers", lambda run: True)
    (tmp_path / "data").mkdir()
    write_lines(tmp_path / "data/a.jsonl", [chat("#a#", "Again")])  # two samples, both of row 1
    write_lines(tmp_path / "data/b.jsonl", [chat("#b#"), {"body": "unusable"}])
    write_lines(tmp_path / "data/c.jsonl", [chat("#c#"), chat("#d#"), *numbered(20)])
    validation = write_lines(tmp_path / "val.jsonl", [chat("#a#"), chat("#d#")])
    recipe = recipe_for(template=chats.THINKS, train=str(tmp_path / "data"), validation=validation)
    built = prepare(recipe)
    lines = list(built.held_out_lines())
    assert [json.loads(line)["messages"][0]["content"] for line in lines] == ["#a#", "#d#"]
    assert names(built, built.train[:2]) == ["b", "c"] and len(built.train) == 22

    for name in ("split.safetensors", "held-out.jsonl"):
        next(recipe.output_dir.glob(f"tokens/*/{name}")).unlink()
    tokenise, tokenised = RowTokeniser.__call__, []
    monkeypatch.setattr(
        RowTokeniser, "__call__", lambda self, row: tokenised.append(row) or tokenise(self, row)
    )
    opened = prepare(recipe)
    assert (opened.fingerprint, list(opened.held_out_lines())) == (built.fingerprint, lines)
    assert max(row.number for row in tokenised) == 1


def test_an_edit_during_the_build_cannot_swap_the_held_out_chats(recipe_for, monkeypatch):
    recipe, write_split = recipe_for(numbered(8), validation_fraction=0.25), build.write_split

    def edit_first(*arguments):
        recipe_for(numbered(8, "edited"))
        write_split(*arguments)

    monkeypatch.setattr(build, "write_split", edit_first)
    with pytest.raises(UserError, match="changed while it was being read"):
        prepare(recipe)


def test_given_answers_are_trained_on_beside_new_ones_unless_their_chat_is_held_out(recipe_for, tmp_path):
    new = write_lines(tmp_path / "new.jsonl", [chat(f"#{n}#", answer="New") for n in range(8)])
    rows = [*(chat(f"#{n}#", answer="Given") for n in range(7)), {"messages": [user("#7#")]}]
    recipe = recipe_for(rows, regenerate=True, validation_fraction=0.25).changed(
        "regenerate", output=Path(new)
    )
    plain, both = prepare(recipe), prepare(recipe.changed("data", keep_answers=True))
    assert texts(both, both.validation) == texts(plain, plain.validation) and len(plain.validation) == 2
    trained = texts(plain, plain.train)
    given = [text.replace("New", "Given") for text in trained if "#7#" not in text]
    assert texts(both, both.train) == trained + given and both.summary["dropped"] == 0
