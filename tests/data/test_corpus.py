import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from draftsmith.data import build, corpus
from draftsmith.data.corpus import prepare
from draftsmith.data.show import print_samples, print_summary
from draftsmith.errors import UserError
from draftsmith.run_directory import RunDirectory
from tests import tiny
from tests.data import chats
from tests.data.chats import assistant, numbered, user, write_lines


@pytest.fixture
def builds(monkeypatch):
    folders = []
    monkeypatch.setattr(
        corpus, "build", lambda folder, *rest: (folders.append(folder), build.build(folder, *rest))
    )
    return folders


def texts(data, indices):
    tokenizer = tiny.make_tokenizer()
    return [tokenizer.decode(data.tokens(index)) for index in indices]


def test_bad_rows_are_counted_by_reason_and_place_and_the_rest_train(recipe_for):
    rows = numbered(100)
    rows[9]["messages"][0]["role"] = "critic"
    rows[19]["messages"].append(assistant("again"))
    rows[29]["messages"][0]["content"] = "forbidden"
    rows[39] = {"input_ids": [1, 2, 272]}
    rows[49] = {"input_ids": [1, -2, 3]}
    refusing = "{% if messages[0].content == 'forbidden' %}{{ raise_exception('Not that') }}{% endif %}"
    summary = prepare(recipe_for(rows, refusing + tiny.CHATML)).summary
    assert (summary["samples"], summary["dropped"]) == (95, 5)
    assert {
        reason: [Path(p).name for p in entry["places"]] for reason, entry in summary["reasons"].items()
    } == {
        "unknown role": ["chats.jsonl:10"],
        "two assistant turns in a row": ["chats.jsonl:20"],
        "the chat template refuses it": ["chats.jsonl:30"],
        "token ids outside the target's vocabulary": ["chats.jsonl:40", "chats.jsonl:50"],
    }
    listed = [json.loads(line) for line in Path(summary["dropped_file"]).read_text().splitlines()]
    assert [entry["detail"] for entry in listed[:3]] == ["'critic'", "", "Not that"]


def test_truncation_drops_a_row_whose_answer_is_gone(recipe_for):
    long_prompt = {"messages": [user("q" * 100), assistant("answer")]}
    long_answer = {"messages": [user("q"), assistant("a" * 100)]}
    data = prepare(recipe_for([long_prompt, long_answer], max_length=40))
    assert data.lengths.tolist() == [40]
    assert (data.summary["dropped"], data.summary["cut"]) == (1, 1)
    with pytest.raises(
        UserError, match=r"3 rows could not be used, because no answer is left .*chats\.jsonl:1"
    ):
        prepare(recipe_for([long_prompt] * 3, max_length=40))
    with pytest.raises(UserError, match="no rows"):
        prepare(recipe_for([]))


def test_token_rows_are_trimmed_packed_and_counted(recipe_for, monkeypatch):
    monkeypatch.setattr(corpus, "COUNTING_TOKENS", 3)
    masks = [[0, 1, 1, 0, 0], [1, 1, 0, 1, 0], [0, 0, 0, 0, 0], [1, 0, 0, 1, 1]]
    recipe = recipe_for([{"input_ids": [n, 11, 12, 13, 14], "loss_mask": m} for n, m in enumerate(masks)])
    recipe.data.validation = [
        write_lines(Path(recipe.data.train[0]).with_name("v.jsonl"), [{"text": "abcd"}])
    ]
    data = prepare(recipe)
    assert (data.train.tolist(), data.validation.tolist()) == ([0, 1], [2])
    assert texts(data, [2]) == ["abcd"]
    pack = data.pack([1, 0])
    assert pack.tokens.tolist() == [3, 11, 12, 13, 14, 0, 11, 12]
    assert pack.mask.tolist() == [1, 0, 0, 1, 1, 0, 1, 1]
    assert data.token_counts(272).tolist() == np.bincount([11, 12, 3, 13, 14], minlength=272).tolist()
    assert [data.summary[key] for key in ("samples", "tokens", "supervised_tokens", "dropped")] == [
        3,
        12,
        9,
        2,
    ]


def test_the_cache_follows_content_and_settings_alone(recipe_for, builds, tiny_target, tmp_path):
    other_tokenizer = shutil.copytree(tiny_target, tmp_path / "target")
    tiny.make_tokenizer(special=("<|im_start|>", "question", "<|im_end|>")).save_pretrained(other_tokenizer)
    changes = [
        {},
        {"template": chats.THINKS},
        {"template": chats.THINKS + " "},
        {"template": chats.THINKS, "template_options": {"enable_thinking": False}},
        {"model": other_tokenizer},
        {"max_length": 33},
        {"max_rows": 3},
        {"validation_fraction": 0.5},
        {"rows": numbered(6, "QUESTION")},
    ]
    fingerprints = [prepare(recipe_for(**{"rows": numbered(6)} | change)).fingerprint for change in changes]
    assert len(builds) == len(set(fingerprints)) == len(changes)

    recipe = recipe_for(train=write_lines(tmp_path / "moved.jsonl", numbered(6)))
    recipe.train.seed = 5
    assert prepare(recipe).fingerprint == fingerprints[0]
    assert len(builds) == len(changes)
    assert (
        prepare(recipe_for(numbered(6), max_length=999, cache_dir=tmp_path / "c")).fingerprint
        == fingerprints[0]
    )


def test_a_split_is_disjoint_and_complete(recipe_for):
    rows = [{"input_ids": [n // 256, n % 256, 1]} for n in range(12_501)]
    data = prepare(recipe_for(rows, validation_fraction=0.2))
    assert len(data.validation) == 2500
    assert sorted([*data.train, *data.validation]) == list(range(12_501))


def test_turns_and_copies_of_a_chat_stay_on_one_side_in_any_order(recipe_for):
    rows = [{"messages": [user(f"#{n}#"), assistant("A"), user("Q"), assistant("B")]} for n in range(20)] * 2

    def sides(rows):
        data = prepare(recipe_for(rows, chats.THINKS, validation_fraction=0.25))
        assert len(data.lengths) == 80
        return [{text.split("#")[1] for text in texts(data, side)} for side in (data.train, data.validation)]

    train, validation = sides(rows)
    assert (len(train), len(validation)) == (15, 5) and not train & validation
    assert sides(rows[::-1]) == [train, validation]


@pytest.mark.parametrize(
    ("count", "fraction", "held_out"), [(1, 0.9, 0), (2, 0.9, 1), (9, 0, 0), (100, None, 2)]
)
def test_something_is_always_left_to_train_on(recipe_for, count, fraction, held_out):
    rows = [
        {"system": f"Rule {n}", "prompt": "Go", "response": "Gone"} for n in range(count)
    ]  # all open alike
    data = prepare(recipe_for(rows, validation_fraction=fraction))
    assert (len(data.train), len(data.validation)) == (count - held_out, held_out)


def test_regenerated_rows_replace_the_sources_and_are_not_capped_again(recipe_for):
    recipe = recipe_for([{"prompt": "Q"}], regenerate=True, max_rows=2)
    with pytest.raises(UserError, match="draftsmith regenerate"):
        prepare(recipe)
    recipe.output_dir.mkdir()
    write_lines(RunDirectory.of(recipe).regenerated, numbered(5))
    assert prepare(recipe).summary["samples"] == 5


def test_callers_at_once_share_one_build(recipe_for, builds):
    with ThreadPoolExecutor(4) as pool:
        corpora = list(pool.map(prepare, [recipe_for(numbered(300))] * 4))
    assert len(builds) == len({data.fingerprint for data in corpora}) == 1


@pytest.mark.parametrize(
    "name",
    [
        "tokens.bin",
        "mask.bin",
        "lengths.bin",
        "numbers.bin",
        "held_out.bin",
        "corpus.json",
        "split.safetensors",
        "held-out.jsonl",
    ],
)
def test_a_truncated_cache_is_built_again(recipe_for, builds, name):
    recipe = recipe_for(numbered(5), validation_fraction=0.2)
    before = texts(prepare(recipe), range(5))
    os.truncate(next(recipe.output_dir.glob(f"tokens/*/{name}")), 4)
    assert texts(prepare(recipe), range(5)) == before
    assert len(builds) == 2


def test_a_cache_cut_short_while_in_use_is_named_and_one_deleted_still_reads(recipe_for):
    recipe = recipe_for(numbered(5))
    data = prepare(recipe)
    before = texts(data, range(5))
    os.truncate(next(recipe.output_dir.glob("tokens/*/mask.bin")), 4)
    shutil.rmtree(recipe.output_dir)
    assert texts(data, range(5)) == before
    with pytest.raises(UserError, match=r"mask\.bin was cut short"):
        data.pack([0])


def test_a_full_disk_leaves_no_cache_behind(recipe_for, monkeypatch):
    def fail(_):
        raise OSError(28, "No space left on device")

    recipe = recipe_for(numbered(5))
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(UserError, match=r"No space left.*data\.cache_dir"):
        prepare(recipe)
    assert not list(recipe.output_dir.glob("tokens/*/"))


def test_workers_give_the_same_corpus(recipe_for, monkeypatch, tmp_path):
    rows = [*numbered(700), {"body": "unusable"}]
    alone = prepare(recipe_for(rows))
    monkeypatch.setattr(build, "count_workers", lambda size: 2)
    shared = prepare(recipe_for(rows, cache_dir=tmp_path / "shared"))
    assert shared.fingerprint == alone.fingerprint
    assert shared.summary["reasons"] == alone.summary["reasons"]


def test_show_marks_supervised_tokens_and_prints_text_as_text(recipe_for, capsys):
    rows = [{"messages": [user("[bold]Q\x1b[2J :smile:"), assistant("é漢")]}, {"\x1b[2J[/x]": 1}]
    data = prepare(recipe_for(rows))
    print_summary(data)
    print_samples(data, tiny.make_tokenizer(), 5)
    printed = capsys.readouterr().out
    assert "[bold]Q\\x1b[2J :smile:" in printed and "\x1b" not in printed
    assert "assistant\n⟦é漢<|im_end|>⟧" in printed
    assert "chats.jsonl:2 (has \\x1b[2J[/x])" in printed
