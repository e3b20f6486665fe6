"""Something dies mid-run. The run recovers, or ends by itself and resumes to the same weights."""

import os
import signal
import time
from contextlib import closing, suppress

import psutil
import pytest
import torch

from draftsmith.engines.processes import free_port
from draftsmith.engines.replica import is_ready
from draftsmith.engines.transformers.stage import Stage
from draftsmith.errors import UserError
from draftsmith.features.mooncake import receiver
from draftsmith.run.capture import serve
from draftsmith.run.pipeline import train
from draftsmith.train.trainer import Trainer
from draftsmith.transport.links import link_to
from draftsmith.transport.record import record_name
from draftsmith.transport.store import Lost, Store, object_key
from draftsmith.transport.writer import RecordWriter
from tests.features.helpers import (
    CPU,
    Child,
    Engine,
    Master,
    children_of,
    have_ended,
    opened,
    scattered,
    using,
    wait_for,
)
from tests.runs import masters_of, recipe_with

NO_REUSE = "cache.memory_gib=0"  # so that later epochs still need the engine
STEPS = ["train.max_steps=12", "train.save_every=2", "train.precision=fp32", NO_REUSE]


@pytest.fixture(scope="module")
def whole_run(shared_recipe_file, master, engine):
    run = shared_recipe_file.with_name("whole")
    train(recipe_with(shared_recipe_file, *STEPS, *using(master, engine), f"output_dir={run}"))
    return masters_of(run)


def assert_same_weights(recipe, whole_run):
    torch.testing.assert_close(masters_of(recipe.output_dir), whole_run, atol=0, rtol=0)


def train_with_a_pause(recipe):
    """The process stops itself before step 6, so that the fault lands mid-run on a machine of any speed."""
    steps, step = [], Trainer.step

    def pausing(*arguments, **options):
        steps.append(None)
        if len(steps) == 6:
            os.kill(os.getpid(), signal.SIGSTOP)
        return step(*arguments, **options)

    Trainer.step = pausing
    train(recipe)


def paused(trainer):
    process = psutil.Process(trainer.process.pid)
    wait_for(lambda: process.status() == psutil.STATUS_STOPPED or trainer.pipe.poll(), 300)
    assert not trainer.pipe.poll(), trainer.pipe.recv()
    return process


def test_when_a_replica_dies_the_other_captures_again(recipe_file, master, engine, whole_run):
    with Engine(recipe_with(recipe_file), master) as doomed:
        recipe = recipe_with(recipe_file, *STEPS, *using(master, engine, doomed))
        with Child(train_with_a_pause, recipe) as trainer:
            process = paused(trainer)
            doomed.kill()
            process.resume()
            trainer.result()
    assert_same_weights(recipe, whole_run)


@pytest.mark.parametrize("victim", ["engine", "master"])
def test_the_run_ends_with_the_cause_and_resumes(victim, recipe_file, tmp_path, master, engine, whole_run):
    with Master(tmp_path) as own_master, Engine(recipe_with(recipe_file), own_master) as own_engine:
        recipe = recipe_with(recipe_file, *STEPS, *using(own_master, own_engine))
        with Child(train_with_a_pause, recipe) as trainer:
            process = paused(trainer)
            (own_engine if victim == "engine" else own_master).kill()
            process.resume()
            error = trainer.outcome()
        if victim == "master":  # as under torchrun, where nothing else watches the master for it
            assert f"master answers at {own_master.address}" in str(own_engine.outcome())
    cause = f"engine at {own_engine.url}" if victim == "engine" else f"master at {own_master.address}"
    assert isinstance(error, UserError) and cause in str(error)
    train(recipe_with(recipe_file, *STEPS, *using(master, engine)))
    assert_same_weights(recipe, whole_run)


def run_out_of_memory():
    def fail(*_):
        raise torch.OutOfMemoryError("no room for this pack")

    Stage.capture = fail


def test_an_engine_whose_model_fails_ends_and_the_trainer_hears_of_it(recipe_file, master):
    with Engine(recipe_with(recipe_file), master, first=run_out_of_memory) as failing:
        with pytest.raises(UserError, match=f"{failing.url} cannot capture"):
            train(recipe_with(recipe_file, *using(master, failing), "engine.timeout=300"))
        with pytest.raises(AssertionError, match="no room for this pack"):
            failing.outcome()


def drop_a_row():
    write = RecordWriter.write
    RecordWriter.write = lambda *arguments: write(*arguments[:-1], arguments[-1][1:])


def test_an_engine_that_answers_without_whole_states_is_refused(recipe_file, master, monkeypatch):
    monkeypatch.setattr(receiver, "ARRIVAL_SECONDS", 0)
    with (
        Engine(recipe_with(recipe_file), master, first=drop_a_row) as short,
        pytest.raises(UserError, match="states did not arrive"),
    ):
        train(recipe_with(recipe_file, *using(master, short)))


def test_a_lost_object_is_captured_again_and_what_has_arrived_outlives_the_engine(
    recipe_file, master, caplog
):
    with Engine(recipe_with(recipe_file), master) as doomed:
        opening, corpus = opened(recipe_with(recipe_file, *using(master, doomed)))
        request = scattered(corpus.pack([0, 1]))
        with opening as stream:
            expected, read, name = stream.request(request)().aux, stream.read, record_name(corpus.tokens(0))

            def lose_one(key, request):
                stream.store.remove([object_key(key, name, 0)])
                stream.read = read
                return read(key, request)

            stream.read = lose_one
            assert torch.equal(stream.request(request)().aux, expected) and "is missing" in caplog.text
            with stream.capture(stream.replicas.all[0], request.pack, True) as (key, _):
                doomed.kill()
                assert torch.equal(stream.read(key, request).aux, expected)
                with pytest.raises(Lost):  # past the object's end
                    stream.store.read(stream._note, {key: [(0, 0, 2)]})


def test_a_killed_trainer_takes_along_what_it_started(recipe_file, master, engine, whole_run):
    """The one test here that starts the engine as users do: under torchrun, in two stages."""
    recipe = recipe_with(recipe_file, *STEPS, "engine.backend=transformers", "engine.pipeline_parallel=2")
    with Child(train_with_a_pause, recipe) as trainer:
        started = children_of(paused(trainer).pid)
        assert len(started) >= 6  # two guards, the master, torchrun and its ranks
        launcher = next(each for each in started if each.cmdline()[2].endswith(".torchrun"))
        assert [each.laddr.ip for each in launcher.net_connections() if each.status == "LISTEN"] == [
            "127.0.0.1"
        ]
    wait_for(lambda: have_ended(started))
    train(recipe_with(recipe_file, *STEPS, *using(master, engine)))
    assert_same_weights(recipe, whole_run)


def test_a_serving_node_ends_when_another_nodes_master_dies(recipe_file, tmp_path, master):
    with Master(tmp_path) as own_master:
        port, given = free_port(), ["engine.backend=transformers", f"engine.master={own_master.address}"]
        with Child(serve, recipe_with(recipe_file, *given, f"engine.port={port - 1}")) as node:
            wait_for(lambda: is_ready(f"http://127.0.0.1:{port}") or node.pipe.poll())
            started = children_of(node.process.pid)
            own_master.kill()
            assert f"master answers at {own_master.address}" in str(node.outcome())
    assert started
    wait_for(lambda: have_ended(started))


def test_a_full_store_is_reported_and_capture_works_again_once_there_is_room(recipe_file, tmp_path, master):
    with Master(tmp_path) as own_master, Engine(recipe_with(recipe_file), own_master) as own_engine:
        recipe = recipe_with(recipe_file, *using(own_master, own_engine))
        opening, corpus = opened(recipe)
        request, filling = scattered(corpus.pack([0, 1])), []
        with opening as stream, closing(Store(link_to(own_master.address, recipe.engine))) as other_job:
            before, buffer = stream.request(request)(), other_job.new_buffer(1 << 20, CPU)
            for size in (1 << 20, 1 << 16, 1 << 12):
                with pytest.raises(Lost, match="full"):
                    while True:
                        filling.append(f"filling-{len(filling)}")
                        other_job.put({filling[-1]: buffer[:size]}, stream.store.segment)
            stream._patience = 0.5
            with pytest.raises(UserError, match="store is full"):
                stream.request(request)()
            assert len(other_job.missing(filling)) == 3  # those that found no room: nothing was evicted
            other_job.remove(filling)
            stream._patience = 60
            assert torch.equal(stream.request(request)().aux, before.aux)
            assert own_master.metric("master_key_count") == 0


def test_a_frozen_engine_is_given_up_and_what_it_sends_later_does_not_stay(recipe_file, master, monkeypatch):
    with Engine(recipe_with(recipe_file), master) as frozen:
        opening, corpus = opened(recipe_with(recipe_file, *using(master, frozen)))
        request, process = scattered(corpus.pack([0, 1])), psutil.Process(frozen.process.pid)
        with opening as stream:
            process.suspend()
            wait_for(lambda: process.status() == psutil.STATUS_STOPPED)
            with monkeypatch.context() as patch, pytest.raises(UserError, match="frozen"):
                patch.setattr(receiver, "QUIET_SECONDS", 0.1)
                stream.request(request)()
            process.resume()
            wait_for(lambda: not stream.replicas.all[0].pending)
            stream.request(request)()  # sent after the three that nobody waits for
            wait_for(lambda: master.metric("master_key_count") == 0)  # other tests share this master


def test_an_engine_that_fails_to_start_is_reported_from_its_log(recipe_file, master, tmp_path, monkeypatch):
    python = tmp_path / "python"
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")  # which vLLM would refuse
    python.write_text(
        '#!/bin/sh\n[ "$1" = -c ] && exec echo vllm\necho "ValueError: $PYTORCH_CUDA_ALLOC_CONF"; exit 3\n'
    )
    python.chmod(0o755)
    before = set(children_of(os.getpid()))
    with pytest.raises(UserError, match=r"ended with status 3.*engine-0.log:\n  ValueError: \w+:False"):
        train(recipe_with(recipe_file, "engine.backend=vllm", f"engine.python={python}"))
    assert set(children_of(os.getpid())) <= before


def test_a_frozen_master_ends_the_run_within_a_minute(recipe_file, tmp_path, master):
    with Master(tmp_path) as own_master, Engine(recipe_with(recipe_file), own_master) as own_engine:
        recipe = recipe_with(recipe_file, "train.max_steps=100", NO_REUSE, *using(own_master, own_engine))
        with Child(train_with_a_pause, recipe) as trainer:
            process, [frozen] = paused(trainer), children_of(own_master.service.process.pid)
            frozen.suspend()
            process.resume()
            began = time.monotonic()
            error = trainer.outcome(60)
    assert time.monotonic() - began < 60 and have_ended([frozen])
    assert isinstance(error, UserError) and "frozen" in str(error)


@pytest.mark.parametrize("number", [signal.SIGSTOP, signal.SIGTERM], ids=["frozen", "terminated"])
def test_a_run_whose_own_services_all_get_a_signal_saves_and_leaves_none(number, recipe_file, master):
    recipe = recipe_with(recipe_file, "train.max_steps=100", NO_REUSE, "engine.backend=transformers")
    with Child(train_with_a_pause, recipe) as trainer:
        process = paused(trainer)
        started = children_of(process.pid)
        for each in started:
            with suppress(psutil.NoSuchProcess):  # its guard was quicker
                each.send_signal(number)
        process.resume()
        began = time.monotonic()
        error = trainer.outcome(60)
    assert time.monotonic() - began < 60 and len(started) >= 4 and have_ended(started)
    # A master takes a moment to end, so the engine may be the first to be missed.
    causes = ["Mooncake master", "Capturing with the engine"][: 1 + (number == signal.SIGTERM)]
    assert isinstance(error, UserError) and any(cause in str(error) for cause in causes)
    assert any((recipe.output_dir / "checkpoints").iterdir())  # no regular save was due
