"""Training from the transformers engine, over a real Mooncake master."""

import logging
import sys
from collections import deque
from contextlib import closing
from dataclasses import replace

import httpx
import numpy as np
import pytest
import torch

from draftsmith import host
from draftsmith.data.pack import Pack
from draftsmith.engines.processes import free_port
from draftsmith.errors import UserError
from draftsmith.features import sizes
from draftsmith.features.mooncake import start
from draftsmith.features.mooncake.receiver import Replicas
from draftsmith.features.source import StatesRequest
from draftsmith.host import host_memory
from draftsmith.run.capture import serve
from draftsmith.run.pipeline import train
from draftsmith.transport import rdma, store
from tests import tiny
from tests.features.helpers import (
    Child,
    Engine,
    as_rank,
    assert_features,
    losses_of,
    opened,
    reference_states,
    scattered,
    spec_of,
    using,
)
from tests.runs import recipe_with


def count_requests(monkeypatch):
    asked, ask = [], Replicas.ask

    def counted(self, replica, documents, ticket):
        if not ticket["describe"]:
            asked.append((replica.url, len(documents)))
        return ask(self, replica, documents, ticket)

    monkeypatch.setattr(Replicas, "ask", counted)
    return asked


def test_two_replicas_share_the_load_and_give_the_local_losses(
    recipe_file, master, engine, local_losses, monkeypatch, caplog
):
    asked = count_requests(monkeypatch)
    with Engine(recipe_with(recipe_file), master) as second, caplog.at_level(logging.INFO, "draftsmith"):
        assert losses_of(recipe_file, "run", *using(master, engine, second)) == pytest.approx(
            local_losses, rel=1e-4
        )
    assert {url for url, _ in asked} == {engine.url, second.url}
    assert "over TCP" in caplog.text
    assert master.metric("master_allocated_bytes") == 0


def test_repeated_documents_and_chosen_rows_arrive_as_asked(recipe_file, master, engine):
    recipe = recipe_with(recipe_file, *using(master, engine))
    opening, corpus = opened(recipe)
    request = scattered(corpus.pack([3, 1, 3]))
    with opening as source:
        waits = [
            source.request(each) for each in (request, request, replace(request, final_rows=np.arange(0)))
        ]
        first, again, without_final = (wait() for wait in waits)
    assert_features(first, request, reference_states(recipe, request.pack, spec_of(recipe).aux_layers))
    assert torch.equal(first.aux, again.aux) and torch.equal(first.aux, without_final.aux)
    assert without_final.final is None


def test_objects_that_spill_into_another_segment_are_read_from_there(recipe_file, master, engine):
    recipe = recipe_with(recipe_file, *using(master, engine))
    opening, corpus = opened(recipe)
    request = scattered(corpus.pack([3, 1]))
    with opening as source, closing(store.Store(source.store.link, sizes.MIN_SEGMENT)) as other:
        for holder in (source.store, other):
            source.store.segment = holder.segment
            with source.capture(source.replicas.all[0], request.pack, True) as (key, _):
                assert (source.store.in_place([key]) is None) == (holder is other)
                features = source.read(key, request)
            states = reference_states(recipe, request.pack, spec_of(recipe).aux_layers)
            assert_features(features, request, states)


def test_after_2000_samples_the_store_is_as_empty_as_before(recipe_file, master, engine):
    recipe = recipe_with(recipe_file, *using(master, engine))
    opening, generator, usage, window = opened(recipe)[0], np.random.default_rng(0), [], deque()
    with opening as source:
        for _ in range(100):
            documents = list(generator.integers(256, size=(20, 8)))
            window.append(source.request(StatesRequest.whole(Pack.of(range(20), documents, documents))))
            if len(window) == sizes.WINDOW:
                window.popleft()()
            usage.append(master.metric("master_allocated_bytes"))
        for wait in window:
            wait()
        assert master.metric("master_allocated_bytes") == master.metric("master_key_count") == 0
        assert 0 < max(usage) <= sizes.WINDOW * (160 * source.layout.token_bytes + 1)


@pytest.fixture(scope="module")
def deep_target(tmp_path_factory):
    return tiny.save_target(
        tmp_path_factory.mktemp("deep"), num_hidden_layers=9, hidden_size=512, intermediate_size=8
    )


@pytest.mark.parametrize(
    ("count", "overrides"),
    [
        (1, ["draft.aux_layers=[4]"]),
        (3, []),
        (5, ["draft.algorithm=dflash", "draft.layers=5"]),
        (8, ["draft.algorithm=dflash", "draft.layers=5", "draft.aux_layers=[1,2,3,4,5,6,7,8]"]),
    ],
)
def test_full_packs_fit_whatever_the_number_of_layers(
    count, overrides, recipe_file, deep_target, master, caplog
):
    """Every size is above Mooncake's least, and twice the window is asked for at once."""
    rows = 1024 if count < 5 else 512
    overrides = [
        f"target.model={deep_target}",
        f"train.pack_tokens={rows}",
        "data.max_length=128",
        *overrides,
    ]
    with Engine(recipe_with(recipe_file, *overrides), master) as engine:
        recipe = recipe_with(recipe_file, *overrides, *using(master, engine))
        assert sizes.stream_sizes(spec_of(recipe), recipe, 128).segment > sizes.MIN_SEGMENT
        with opened(recipe)[0] as source:
            documents = np.random.default_rng(0).integers(256, size=(2 * sizes.WINDOW, rows // 128, 128))
            packs = [Pack.of(range(len(each)), each, each) for each in documents]
            for wait in [source.request(StatesRequest.whole(pack)) for pack in packs]:
                assert wait().aux.shape == (rows, count * 512)
    assert "failed" not in caplog.text


def test_a_small_segment_narrows_the_window_and_one_too_small_gives_the_size_needed(recipe_file):
    recipe = recipe_with(recipe_file, "train.pack_tokens=100000", "engine.segment_gib=0.05")
    with pytest.raises(UserError, match=r"at least 0\.072"):
        sizes.stream_sizes(spec_of(recipe), recipe, 128)
    recipe.engine.segment_gib = 0.072
    assert sizes.stream_sizes(spec_of(recipe), recipe, 128).window == 1


def test_a_window_of_one_pack_serves_steps_of_several_while_another_job_asks_the_same(
    recipe_file, master, engine, local_losses, monkeypatch
):
    monkeypatch.setattr(sizes, "WINDOW", 1)
    opening, corpus = opened(recipe_with(recipe_file, *using(master, engine)))
    request = StatesRequest.whole(corpus.pack([0, 1]))
    with opening as other, other.capture(other.replicas.all[0], request.pack, True) as (key, _):
        before = other.read(key, request).aux
        losses = losses_of(recipe_file, "run", *using(master, engine))
        assert torch.equal(other.read(key, request).aux, before)
    assert losses == pytest.approx(local_losses, rel=1e-4)


def test_host_memory_is_the_least_that_any_enclosing_cgroup_allows(tmp_path, monkeypatch):
    monkeypatch.setattr(host, "CGROUPS", tmp_path)
    monkeypatch.setattr(host, "OWN_CGROUPS", tmp_path / "own")
    (tmp_path / "own").write_text("4:memory:/docker/abc\n1:cpu:/\n0::/job/step\n")
    assert host_memory() > 1 << 28
    for file, text, expected in [
        ("job/memory.max", "3000\n", 3000),
        ("job/step/memory.max", "max\n", 3000),
        ("memory/memory.limit_in_bytes", "2000\n", 2000),  # a container sees its own group as the root
    ]:
        (tmp_path / file).parent.mkdir()
        (tmp_path / file).write_text(text)
        assert host_memory() == expected


def train_as_rank(rank, size, recipe_file, overrides):
    with as_rank(rank, size, recipe_file.with_name("rendezvous")), pytest.MonkeyPatch.context() as patch:
        asked = count_requests(patch)
        return losses_of(recipe_file, "run", *overrides), sum(documents for _, documents in asked)


@pytest.mark.parametrize(
    ("tiers", "least", "most"),
    [
        (["cache.memory_gib=0"], 82, 4 * 21 + 5 * 3),  # four epochs and five validations
        (["cache.memory_gib=0.0002", "cache.disk_gib=0.0002"], 25, 62),
        ([], 24, 24),
    ],
    ids=["plain", "tiers", "default"],
)
def test_ranks_that_share_packs_capture_them_once(
    tiers, least, most, recipe_file, master, engine, local_losses
):
    overrides = [*using(master, engine), "parallel.ulysses=2", *tiers]
    with (
        Child(train_as_rank, 0, 2, recipe_file, overrides) as first,
        Child(train_as_rank, 1, 2, recipe_file, overrides) as second,
    ):
        (losses, captured), (_, by_second) = first.result(), second.result()
    assert losses == pytest.approx(local_losses, rel=1e-4)
    assert by_second == 0 and least <= captured <= most
    assert master.metric("master_allocated_bytes") == 0


def test_an_engine_that_is_not_this_runs_is_refused(recipe_file, master, engine, tmp_path):
    other = tiny.save_target(tmp_path / "other", seed=1)
    for override, message in [
        ("draft.aux_layers=[1,2,4]", r"aux layers \[1, 3, 5\], and this run needs \[1, 2, 4\]"),
        (f"target.model={other}", "weights"),
        ("target.dtype=bfloat16", "dtype torch.float32"),
        ("engine.backend=vllm", "backend transformers"),
        ("engine.backend=sglang", "status 400"),
    ]:
        with pytest.raises(UserError, match=message):
            train(recipe_with(recipe_file, *using(master, engine), override))
    with (
        Engine(recipe_with(recipe_file, "data.max_length=70"), master) as short,
        pytest.raises(UserError, match="takes 70 tokens"),
    ):
        train(recipe_with(recipe_file, *using(master, short)))


def test_a_teacher_that_disagrees_with_the_engine_is_refused(recipe_file, master, engine, monkeypatch):
    def with_wrong_head(*arguments, load=start.load_embedding_and_head):
        ends = load(*arguments)
        return replace(ends, teacher=replace(ends.teacher, head=ends.teacher.head.flip(0)))

    monkeypatch.setattr(start, "load_embedding_and_head", with_wrong_head)
    with pytest.raises(UserError, match="wrong teacher"):
        train(recipe_with(recipe_file, *using(master, engine)))


def test_what_cannot_start_is_said_at_once(recipe_file, master, monkeypatch, tmp_path):
    monkeypatch.setattr(rdma, "DEVICES", tmp_path / "none")
    monkeypatch.setenv("VLLM_API_KEY", "made-up")
    closed = f"127.0.0.1:{free_port()}"
    for overrides, message in [
        (["engine.protocol=rdma"], "lists no device"),
        (["engine.backend=sglang", "engine.pipeline_parallel=2"], "cannot capture with pipeline"),
        ([f"engine.python={tmp_path}/python"], "Cannot run engine.python"),
        ([f"engine.urls=http://{closed}"], "needs engine.master"),
        ([f"engine.urls=http://{closed}", f"engine.master={closed}"], "No Mooncake master answers"),
        ([f"engine.urls=http://{closed}", f"engine.master={master.address}"], "No engine answers"),
        ([f"engine.urls=http://{closed}", "engine.backend=local"], "needs engine.backend"),
        (["engine.backend=vllm"], "VLLM_API_KEY"),
        (["engine.args=--x"], "is for vLLM and SGLang"),
        (["train.pack_tokens=100000000000", "train.use_planner=false"], "needs .* of host memory"),
    ]:
        with pytest.raises(UserError, match=message):
            train(recipe_with(recipe_file, "engine.backend=transformers", *overrides))
    monkeypatch.setitem(sys.modules, "mooncake", None)
    with pytest.raises(UserError, match=r"Mooncake cannot be loaded.*apt-get install"):
        train(recipe_with(recipe_file, "engine.backend=transformers"))


def test_serving_on_a_busy_port_is_refused(recipe_file, master):
    port = master.address.partition(":")[2]
    with pytest.raises(UserError, match=f"Cannot listen at {master.address}"):
        serve(recipe_with(recipe_file, "engine.backend=transformers", f"engine.port={port}"))


def test_the_engine_refuses_a_bad_request_and_goes_on(engine):
    ticket = {
        "key": "k",
        "segment": "s",
        "endpoints": "",
        "trainer": "t",
        "with_final": True,
        "describe": False,
    }
    for prompt in ([], [[]], [[10**6]], [["a"]], [[1] * 5000], 7):
        body = {"prompt": prompt, "kv_transfer_params": {"draftsmith": ticket}}
        assert (
            httpx.post(
                f"{engine.url}/v1/completions", json=body, trust_env=False, verify=False, timeout=60
            ).status_code
            == 400
        )
    assert engine.process.is_alive()
