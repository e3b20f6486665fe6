"""The token cache holds each shared prefix once, and gives back every sample whole."""

import json

import numpy as np

from draftsmith.data.corpus import prepare
from draftsmith.data.rows import parse_row
from draftsmith.data.schedule import Schedule
from draftsmith.data.sources import Row
from draftsmith.data.tokenise import RowTokeniser
from draftsmith.recipe.schema import Recipe
from draftsmith.run_directory import RunDirectory
from tests.data.test_scale import peak_of

# It opens a think block for the answer, and drops that from history.
REWRITING = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if loop.last and m.role == 'assistant' %}<think></think>{% endif %}{{ m.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def chat(turns, name="a", system=""):
    messages = [{"role": "system", "content": system}] if system else []
    for turn in range(turns):
        messages.append({"role": "user", "content": f"{name}: what follows {turn}? Say it in a few words."})
        messages.append({"role": "assistant", "content": f"It is {turn + 1}."})
    return {"messages": messages}


def recipe_for(rows, folder, target):
    (folder / "template.jinja").write_text(REWRITING)
    (folder / "chats.jsonl").write_text("\n".join(map(json.dumps, rows)))
    data = {"train": str(folder / "chats.jsonl"), "chat_template": folder / "template.jinja"}
    return Recipe(target={"model": target}, data=data | {"validation_fraction": 0}, output_dir=folder / "run")


def test_samples_come_back_whole_and_the_files_hold_the_distinct_tokens(tiny_target, tmp_path):
    rows = [chat(4, name, "Be brief. " * 12) for name in "abca"]
    recipe = recipe_for(rows, tmp_path, tiny_target)
    corpus, template = prepare(recipe), RowTokeniser(recipe).template
    expected = [sample for row in rows for sample in template.samples(parse_row(row))]
    assert len(expected) == len(corpus.lengths) == 16
    for index, sample in enumerate(expected):
        assert (corpus.tokens(index).tolist(), corpus.mask(index).tolist()) == (sample.tokens, sample.mask)
    supervised = np.concatenate([np.array(sample.tokens)[sample.mask] for sample in expected])
    assert corpus.token_counts(272).tolist() == np.bincount(supervised, minlength=272).tolist()

    distinct = len(
        {tuple(each.tokens[:stop]) for each in expected for stop in range(1, len(each.tokens) + 1)}
    )
    assert distinct <= corpus.summary["distinct_tokens"] <= distinct + 16
    [stored] = RunDirectory.of(recipe).tokens.glob("*/tokens.bin")
    assert stored.stat().st_size / 4 < 1.15 * distinct < corpus.summary["tokens"] / 3
    schedule = Schedule(corpus.train, corpus.forest, 1, seed=0)
    assert sorted(schedule[step].tolist() for step in range(4)) == np.arange(16).reshape(4, 4).tolist()


def test_a_run_of_the_first_release_keeps_its_steps(tiny_target, tmp_path, monkeypatch):
    monkeypatch.setattr(RunDirectory, "has_first_readers", lambda _: True)
    corpus = prepare(recipe_for([chat(4, name, "Be brief. " * 12) for name in "ab"], tmp_path, tiny_target))
    schedule = Schedule(corpus.train, corpus.forest, 1, seed=5)
    assert schedule.tokens == corpus.lengths.sum() and len(corpus.tokens(7)) == corpus.lengths[7]
    assert [schedule[step].item() for step in range(8)] == np.random.default_rng([5, 0]).permutation(
        8
    ).tolist()


def test_a_long_chat_takes_memory_in_proportion_to_its_turns(tiny_target, tmp_path):
    tokeniser = RowTokeniser(recipe_for([], tmp_path, tiny_target))
    tokeniser.max_length = 100_000
    assert len(tokeniser(Row("chats", 1, chat(3))).samples) == 3
    few, many = (peak_of(tokeniser, Row("chats", 1, chat(turns))) for turns in (25, 100))
    assert many < 5 * few
