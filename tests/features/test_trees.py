"""Shared prefixes through whole runs: the same losses from every source, each prefix run and stored once."""

import json

import numpy as np
import pytest

from draftsmith import token_tree
from draftsmith.data import pack as packs
from draftsmith.data.corpus import prepare
from draftsmith.features.source import StatesRequest
from draftsmith.host import GIB
from draftsmith.run.capture import capture
from draftsmith.run.pipeline import train
from draftsmith.target.prefill import Prefill
from draftsmith.transport.store import Store
from tests.features.helpers import (
    Engine,
    assert_features,
    opened,
    reference_states,
    scattered,
    spec_of,
    using,
)
from tests.models.cases import random_tree
from tests.runs import metrics_of, recipe_with, write_recipe

SETTINGS = ["train.pack_tokens=400", "data.max_length=256", "train.precision=fp32", "train.max_steps=7"]


@pytest.fixture(scope="module")
def recipe_file(tmp_path_factory, tiny_target):
    recipe_file = write_recipe(tmp_path_factory.mktemp("trees"), tiny_target)
    tokens, masks = random_tree(np.random.default_rng(3), 30, 30)
    rows = [
        {"input_ids": each.tolist(), "loss_mask": (1 * mask).tolist()}
        for each, mask in zip(tokens, masks, strict=True)
    ]
    recipe_file.with_name("chats.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return recipe_file


def figures_of(recipe_file, name, *overrides):
    run = train(
        recipe_with(recipe_file, *SETTINGS, f"output_dir={recipe_file.with_name(name)}", *overrides)
    ).parent
    lines = metrics_of(run)
    return [line[key] for line in lines[1:] for key in ("loss", "grad_norm")] + [
        lines[-1]["validation"]["loss"]
    ]


@pytest.fixture(scope="module")
def unshared(recipe_file):
    """The same steps, with every sample run by itself."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(packs, "lay_out", lambda documents: token_tree.lay_out(documents, min_shared=10_000))
        return pytest.approx(figures_of(recipe_file, "unshared", "cache.memory_gib=0"), rel=1e-5)


@pytest.mark.parametrize("kept_rows", [0, 300, 10_000])
def test_from_the_local_target_whatever_is_kept_in_memory(kept_rows, recipe_file, unshared):
    token_bytes = spec_of(recipe_with(recipe_file)).layout().token_bytes
    kept = f"cache.memory_gib={kept_rows * token_bytes / GIB:.12f}"
    assert figures_of(recipe_file, f"kept-{kept_rows}", kept) == unshared


def test_a_cache_runs_and_stores_each_prefix_once(recipe_file, unshared, monkeypatch):
    cached = ["engine.backend=cache", f"cache.dir={recipe_file.with_name('cache')}"]
    recipe, rows, run = recipe_with(recipe_file, *SETTINGS, *cached), [], Prefill.run
    monkeypatch.setattr(
        Prefill,
        "run",
        lambda self, tree, *rest: rows.append(len(tree.tokens) * bool(rest)) or run(self, tree, *rest),
    )
    capture(recipe)
    corpus = prepare(recipe)
    distinct = len(corpus.pack(range(len(corpus.lengths))).tokens)
    assert corpus.summary["distinct_tokens"] == distinct < corpus.summary["tokens"] / 3
    assert sum(rows) <= 1.3 * distinct
    stored = sum(path.stat().st_size for path in recipe.cache.dir.glob("*.states"))
    assert stored <= distinct * spec_of(recipe).layout().token_bytes + 4096 * len(corpus.lengths)
    assert figures_of(recipe_file, "cached", *cached) == unshared

    opening, shorter = opened(recipe_with(recipe_file, *SETTINGS, *cached, "data.max_length=85"))
    request = scattered(shorter.pack(range(len(shorter.lengths))))
    with opening as source:
        features = source.request(request)()
    assert_features(features, request, reference_states(recipe, request.pack, spec_of(recipe).aux_layers))


def test_an_engine_sends_each_prefix_once(recipe_file, master, unshared, monkeypatch):
    with Engine(recipe_with(recipe_file, *SETTINGS), master) as engine:
        streamed = [*using(master, engine), "cache.memory_gib=0"]
        assert figures_of(recipe_file, "streamed", *streamed) == unshared
        recipe, sizes, in_place = recipe_with(recipe_file, *SETTINGS, *streamed), [], Store.in_place
        opening, corpus = opened(recipe)
        pack = corpus.pack([*range(10), 3])
        with opening as source:
            monkeypatch.setattr(
                Store,
                "in_place",
                lambda store, keys: sizes.extend(map(store.size, keys)) or in_place(store, keys),
            )
            source.request(StatesRequest.whole(pack))()
            monkeypatch.setattr(Store, "in_place", lambda *_: None)  # as a rank reads another's segment
            features = source.request(request := scattered(pack))()
    assert 0 < sum(sizes) <= len(pack.tokens) * spec_of(recipe).layout().token_bytes
    assert_features(features, request, reference_states(recipe, pack, spec_of(recipe).aux_layers))
