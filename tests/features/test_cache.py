"""The offline cache, and the tiers of an online run."""

import json
import logging
import re
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from draftsmith.cli import main
from draftsmith.data.pack import Pack
from draftsmith.errors import UserError
from draftsmith.features.cache import fill as filling
from draftsmith.features.cache import shards
from draftsmith.features.local import LocalSource
from draftsmith.features.reading import Records, read_mapped
from draftsmith.features.source import HiddenStates
from draftsmith.run.capture import capture
from draftsmith.run.pipeline import train
from draftsmith.run_directory import RunDirectory
from draftsmith.transport.record import Layout, record_name
from tests import tiny
from tests.distributed.launch import FORKS
from tests.features.helpers import (
    CPU,
    Child,
    assert_features,
    losses_of,
    opened,
    reference_states,
    scattered,
    spec_of,
    using,
)
from tests.runs import recipe_with, write_chats


@pytest.fixture
def captured(monkeypatch):
    """The samples that the in-process target is asked for."""
    samples, request = [], LocalSource.request
    monkeypatch.setattr(filling, "SHARD_TOKENS", 400)
    monkeypatch.setattr(
        LocalSource, "request", lambda self, r: samples.extend(r.pack.samples) or request(self, r)
    )
    return samples


def check_cache(recipe_file, *overrides, **tolerance):
    recipe = recipe_with(recipe_file, "engine.backend=cache", *overrides)
    opening, corpus = opened(recipe)
    request = scattered(corpus.pack(range(len(corpus.lengths))))
    with opening as source:
        states = reference_states(recipe, request.pack, spec_of(recipe).aux_layers)
        assert_features(source.request(request)(), request, states, **tolerance)


def test_the_same_recipe_fills_the_cache_and_trains_to_the_local_losses(recipe_file, local_losses, caplog):
    cached = ["engine.backend=cache", f"cache.dir={recipe_file.with_name('cache')}"]
    with caplog.at_level(logging.INFO, "draftsmith"), pytest.raises(SystemExit, match="0"):
        main(["capture", str(recipe_file), *cached])
    written = sum(path.stat().st_size for path in recipe_file.parent.glob("cache/*"))
    announced = re.search(r"The cache needs ([\d.]+) KiB", caplog.text)
    assert float(announced[1]) * 1024 == pytest.approx(written, rel=0.01)
    assert losses_of(recipe_file, "run", *cached) == pytest.approx(local_losses, rel=1e-4)


def test_an_engine_can_fill_the_cache(recipe_file, master, engine):
    capture(recipe_with(recipe_file, *using(master, engine)))
    check_cache(recipe_file)


def test_the_cache_outlives_another_split_shorter_samples_and_more_data(recipe_file, captured):
    capture(recipe_with(recipe_file))
    check_cache(recipe_file, "data.validation_fraction=0.5", "data.max_length=64")
    captured.clear()
    write_chats(recipe_file.with_name("chats.jsonl"), count=27)
    with pytest.raises(UserError, match="lacks 3 of the 27 samples"):
        check_cache(recipe_file)
    capture(recipe_with(recipe_file))
    assert sorted(captured) == [24, 25, 26]
    check_cache(recipe_file)


def test_an_interrupted_capture_redoes_only_the_unfinished_shard(recipe_file, captured, monkeypatch):
    recipe, write = recipe_with(recipe_file), Layout.write

    def stop_in_third_shard(*arguments):
        if len(list(RunDirectory.of(recipe).features.glob("*.index"))) == 2:
            raise KeyboardInterrupt
        write(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Layout, "write", stop_in_third_shard)
        capture(recipe)
    finished = {path: path.stat().st_mtime_ns for path in RunDirectory.of(recipe).features.glob("*.index")}
    capture(recipe)
    assert len(finished) == 2 and all(path.stat().st_mtime_ns == time for path, time in finished.items())
    assert (
        len(list(RunDirectory.of(recipe).features.glob("*.states")))
        == len(list(RunDirectory.of(recipe).features.glob("*.index")))
        > 3
    )
    check_cache(recipe_file)


def capture_with_another(recipe, barrier):
    """Neither goes past its first shard until the other has begun one."""
    written, write_shard, filling.SHARD_TOKENS = [], shards.write_shard, 400

    def write_together(folder, name, *arguments):
        if not written:
            barrier.wait(300)
        written.append(name)
        write_shard(folder, name, *arguments)

    shards.write_shard = write_together
    capture(recipe)
    return written


def test_two_writers_share_the_shards(recipe_file):
    recipe, barrier = recipe_with(recipe_file), FORKS.Barrier(2)
    with (
        Child(capture_with_another, recipe, barrier) as one,
        Child(capture_with_another, recipe, barrier) as two,
    ):
        written = one.result() + two.result()
    assert sorted(written) == sorted(path.stem for path in RunDirectory.of(recipe).features.glob("*.index"))
    check_cache(recipe_file)


@pytest.mark.parametrize("seed", range(12))
def test_any_rows_of_any_prefix_read_back_as_written(seed, tmp_path):
    random, dtype = np.random.default_rng(seed), (torch.float32, torch.bfloat16, torch.float16)[seed % 3]
    layout = Layout(tuple(range(1, random.integers(2, 7))), int(random.integers(1, 70)), dtype, fp8=seed >= 9)
    # Each starts with its own number, so that none is a prefix of another.
    documents = [np.append(n, random.integers(1 << 20, size=random.integers(200))) for n in range(9)]
    states = [
        torch.tensor(random.normal(size=(len(d), layout.slots, layout.hidden_size)), dtype=dtype)
        for d in documents
    ]

    def pack_of(documents):
        return Pack.of(range(len(documents)), documents, documents)

    def captured(numbers):
        joined = torch.cat([states[n] for n in numbers])
        return pack_of([documents[n] for n in numbers]), HiddenStates(
            joined[:, :-1].flatten(1), joined[:, -1]
        )

    shards.create(tmp_path, header := shards.describe(layout, "model", "weights"))
    for name, shard in enumerate(np.array_split(random.permutation(9), random.integers(1, 5))):
        shards.write_shard(tmp_path, str(name), layout, map(captured, np.array_split(shard, 2)))

    cuts = [(n, random.integers(len(documents[n])) + 1) for n in random.integers(9, size=6)] + [(0, None)]
    pack, cache = pack_of([documents[n][:cut] for n, cut in cuts]), shards.CacheFiles(tmp_path, header)
    *locations, absent = cache.locate(
        np.array([*map(record_name, pack.documents()), record_name([9])], np.uint64)
    )
    request = scattered(pack)
    features = read_mapped(cache.layout, request, Records(cache.forest, np.array(locations)), cache.view, CPU)
    expected = torch.cat(
        [states[cuts[i][0]][start : cuts[i][1]] for i, start in zip(pack.samples, pack.shared, strict=True)]
    )
    assert_features(features, request, expected, rtol=0.075 * layout.fp8, atol=1e-4 * layout.fp8)
    assert absent == -1


def test_fp8_is_scaled_for_each_row(recipe_file):
    layout = Layout((1,), 5, torch.bfloat16, fp8=True)
    states = torch.tensor([[1e4, -3e5, 900, 0, 1e3], [1e-4, 2e-4, 0, -7e-5, 1e-5], [0] * 5]).bfloat16()
    torch.testing.assert_close(layout.decode(layout.encode(states)), states, rtol=0.07, atol=0)
    assert layout.decode(layout.encode(states / 0)).isnan().all()  # so the trainer still skips the sample
    capture(recipe_with(recipe_file, "cache.fp8=true"))
    check_cache(recipe_file, rtol=0.07, atol=0.01)


def test_a_cache_that_is_not_this_runs_is_refused(recipe_file, tmp_path):
    with pytest.raises(UserError, match="holds no cache"):
        check_cache(recipe_file)
    recipe, other = recipe_with(recipe_file), tiny.save_target(tmp_path / "other", seed=1)
    capture(recipe)
    for override, message in [
        ("draft.aux_layers=[1,2,4]", r"aux_layers \[1, 3, 5\], and this run needs \[1, 2, 4\]"),
        (f"target.model={other}", "weights"),
    ]:
        with pytest.raises(UserError, match=message):
            train(recipe_with(recipe_file, "engine.backend=cache", override))
    with pytest.raises(UserError, match="fp8 False"):
        capture(recipe_with(recipe_file, "cache.fp8=true"))
    [shard] = RunDirectory.of(recipe).features.glob("*.states")
    shard.write_bytes(shard.read_bytes()[:-1])
    with pytest.raises(UserError, match=f"{shard} is damaged"):
        check_cache(recipe_file)
    header = RunDirectory.of(recipe).features / shards.HEADER
    header.write_text(json.dumps(json.loads(header.read_text()) | {"version": 99}))
    with pytest.raises(UserError, match="version 99"):
        check_cache(recipe_file)


def test_a_cache_that_would_not_fit_is_refused_before_any_capture(recipe_file, captured, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=102_400))
    with pytest.raises(UserError, match=r"needs [\d.]+ KiB, .* has 100\.0 KiB free"):
        capture(recipe_with(recipe_file))
    assert not captured


@pytest.mark.parametrize(("memory", "disk"), [(1, 0), (0.0003, 1), (0.0002, 0.0002)])
def test_tiers_spare_the_target_within_their_budget(
    memory, disk, recipe_file, local_losses, captured, caplog
):
    with caplog.at_level(logging.INFO, "draftsmith"):
        losses = losses_of(recipe_file, "run", f"cache.memory_gib={memory}", f"cache.disk_gib={disk}")
    assert losses == pytest.approx(local_losses, rel=1e-4)
    assert not list(recipe_file.parent.glob("run/features/*"))
    once = [sample for sample in set(captured) if captured.count(sample) == 1]
    if memory + disk >= 1:
        assert sorted(once) == list(range(24))
    else:
        opening, _ = opened(recipe_with(recipe_file, f"cache.memory_gib={memory}", f"cache.disk_gib={disk}"))
        with opening as source:
            assert all(0.7 < len(each) / (memory * 2**30) <= 1 for each in source.tiers.memory)
            assert sorted(once) == (source.tiers.tier < 2).nonzero()[0].tolist()
