"""Under the default recipe, hidden states are computed once when they fit."""

import errno
import logging
import os
from collections import Counter
from dataclasses import replace

import pytest
import torch

from draftsmith import host
from draftsmith.errors import UserError
from draftsmith.features.cache import tiers
from draftsmith.features.local import LocalSource
from draftsmith.plan.machine import Machine
from draftsmith.plan.memory import Setting
from draftsmith.plan.storage import plan_reuse
from draftsmith.plan.workload import Workload
from draftsmith.run import pipeline
from draftsmith.train.job import describe
from tests.distributed import launch
from tests.features import faulty_rank
from tests.runs import masters_of, recipe_with, write_recipe

PLENTY = 1 << 36


@pytest.fixture(scope="module")
def exact(tmp_path_factory, tiny_target):
    """The weights of a run that keeps nothing."""
    file = write_recipe(tmp_path_factory.mktemp("exact"), tiny_target)
    return masters_of(pipeline.train(recipe_with(file, "cache.memory_gib=0", "train.precision=fp32")).parent)


@pytest.fixture
def run(recipe_file, monkeypatch, caplog):
    """Trains, by default for two epochs, and returns how often the target ran each sample."""
    captured, request = Counter(), LocalSource.request
    monkeypatch.setattr(LocalSource, "request", lambda s, r: captured.update(r.pack.samples) or request(s, r))
    monkeypatch.setattr(tiers, "free_host_memory", lambda: PLENTY)
    caplog.set_level(logging.INFO, "draftsmith")

    def train(*overrides):
        captured.clear()
        caplog.clear()
        pipeline.train(recipe_with(recipe_file, "train.precision=fp32", *overrides))
        return Counter(captured.values())

    return train


def assert_same(run_folder, exact):
    torch.testing.assert_close(masters_of(run_folder), exact, rtol=1e-3, atol=1e-4)


def test_each_sample_is_captured_once_and_the_same_is_learnt(run, recipe_file, exact, caplog):
    assert run("cache.fp8=true") == {1: 24}  # that key is for `capture`, and for tiers with a size
    assert "Keeping the hidden states of 24 of 24 samples" in caplog.text
    assert_same(recipe_file.parent / "run", exact)


def test_half_of_the_spare_memory_is_taken(run, recipe_file, exact, monkeypatch, caplog):
    choose = pipeline.choose_reuse
    monkeypatch.setattr(
        pipeline, "choose_reuse", lambda *a: replace(choose(*a), reserved=PLENTY - 600 * 1024)
    )
    counts = run()
    kept = float(caplog.text.partition("for reuse: ")[2].partition(" KiB")[0])
    assert 250 < kept <= 300 and counts[1] and counts[2]
    assert_same(recipe_file.parent / "run", exact)


def test_keeping_stops_when_another_job_takes_the_memory(run, recipe_file, exact, monkeypatch, caplog):
    readings = iter([PLENTY] * 4)
    monkeypatch.setattr(tiers, "free_host_memory", lambda: next(readings, PLENTY // 8))
    counts = run()
    assert counts[1] and counts[2] and caplog.text.count("has become short") == 1
    assert_same(recipe_file.parent / "run", exact)


def test_nothing_is_kept_that_is_not_used_twice(run, caplog):
    run("train.max_steps=5")
    assert "Keeping" not in caplog.text
    run("train.max_steps=10")  # a resumed run with one epoch left
    assert "Keeping" not in caplog.text
    assert run("train.max_steps=20") == {1: 24} and "24 of 24 samples" in caplog.text


def test_zero_keeps_nothing(run):
    assert run("cache.memory_gib=0") == {2: 21, 3: 3}  # two epochs, and three validations


def test_only_a_given_size_needs_shared_memory(run, monkeypatch, caplog):
    def refuse(name):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr(os, "memfd_create", refuse)
    with pytest.raises(UserError, match=r"not implemented.*remove cache\.memory_gib"):
        run("cache.memory_gib=1")
    assert run() == {2: 21, 3: 3} and "computed again in each epoch" in caplog.text


def test_nothing_is_kept_on_a_full_gpu_or_on_more_nodes_than_epochs(recipe_file):
    job, data, machine = (
        describe(recipe_with(recipe_file, "train.epochs=4")),
        Workload.assumed(32, 50),
        Machine(8),
    )
    estimate = Setting.of(job, machine, 8, data).estimate()
    assert plan_reuse(job, estimate, data, machine, ranks=32, node_ranks=8, start=0)
    assert not plan_reuse(job, estimate, data, machine, ranks=40, node_ranks=8, start=0)
    full = replace(machine, memory=int(estimate.peak / 0.9) + 2)
    assert estimate.peak <= full.usable and not plan_reuse(job, estimate, data, full, 8, 8, start=0)


@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs two GPUs, or none")
@pytest.mark.parametrize(
    ("fault", "nodes", "ring", "said"),
    [
        ("none", 2, 2, "must be on one node"),
        ("none", 2, 1, "24 of 24 samples"),
        ("no_proc", 1, 2, "computed again in each epoch"),
        ("other_free_memory", 1, 2, "24 of 24 samples"),
    ],
)
def test_ranks_agree_and_the_run_goes_on(fault, nodes, ring, said, recipe_file, exact):
    log, overrides = recipe_file.with_name("log"), [f"parallel.ring={ring}", "train.precision=fp32"]
    launch.run(2, faulty_rank.__file__, fault, recipe_file, *overrides, log=log, nodes=nodes)
    assert said in log.read_text()
    assert_same(recipe_file.parent / "run", exact)


def test_free_memory_is_the_least_that_the_node_or_any_cgroup_has_left(tmp_path, monkeypatch):
    for name, file in {"CGROUPS": "", "OWN_CGROUPS": "own", "MEMINFO": "meminfo"}.items():
        monkeypatch.setattr(host, name, tmp_path / file)
    version_2 = {"job/memory.max": "9000", "job/memory.current": "8000", "job/step/memory.max": "max"}
    version_2["job/memory.stat"] = "file 5000\nshmem 2000\nactive_file 1000\ninactive_file 2000\n"
    version_1 = {"memory/memory.limit_in_bytes": "7000", "memory/memory.usage_in_bytes": "6000"}
    version_1["memory/memory.stat"] = "inactive_file 1\ntotal_inactive_file 500\n"
    node = {"own": "4:memory:/docker/abc\n0::/job/step\n", "meminfo": "MemFree: 1 kB\nMemAvailable: 8 kB\n"}
    for files, expected in [(node, 8192), (version_2, 4000), (version_1, 1500)]:
        for file, text in files.items():
            (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / file).write_text(text)
        assert host.free_host_memory() == expected
