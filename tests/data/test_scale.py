"""What is held for each sample, however many there are."""

import tracemalloc

import numpy as np

from draftsmith.data import corpus as corpora
from draftsmith.data.build import build
from draftsmith.data.schedule import Schedule
from draftsmith.data.sources import Row
from draftsmith.data.tokenise import RowTokeniser
from draftsmith.plan.workload import Workload
from draftsmith.recipe.schema import Recipe


def peak_of(work, *arguments):
    tracemalloc.start()
    try:
        work(*arguments)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_building_and_starting_hold_under_a_hundred_bytes_a_sample(tiny_target, tmp_path, monkeypatch):
    monkeypatch.setattr(corpora, "COUNTING_TOKENS", 1024)
    recipe = Recipe(target={"model": tiny_target}, data={"train": "rows"}, output_dir=tmp_path)
    tokeniser = RowTokeniser(recipe)

    def prepare(count):
        values = ({"input_ids": [n // 256, n % 256, *[1] * 30]} if n % 9 else {} for n in range(count))
        build(tmp_path, recipe.data, tokeniser, (Row("rows", n, value) for n, value in enumerate(values)))

    def start():
        corpus = corpora.Corpus(tmp_path)
        schedule = Schedule(corpus.train, corpus.forest, 256, seed=0)
        assert corpus.token_counts(272).sum() == schedule.tokens
        Workload.of(corpus).typical_pack()
        for epoch in range(5):
            corpus.pack(schedule[epoch * schedule.steps_per_epoch])

    def peaks(count):
        """The lower of two tries: one may pay for an import, or for a table of Python's own that grows."""
        return np.min([[peak_of(prepare, count), peak_of(start)] for _ in range(2)], axis=0)

    few, many = peaks(1000), peaks(4000)
    assert ((many - few) / 3000 < 100).all()
