"""Whole runs under torchrun: stopped, killed, and resumed on other layouts."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest
import torch

from draftsmith.train import __main__ as entry
from tests.distributed import dying, faulty, killed_saving, launch
from tests.runs import masters_of, metrics_of, write_recipe

# A flat learning rate, so that a run of 5 steps is the first half of a run of 10.
OPTIONS = ["train.precision=fp32", "train.lr_decay=wsd", "train.warmup=0", "draft.algorithm=dspark"]
OPTIONS += ["draft.layers=1", "draft.markov_rank=8", "train.optimizer=muon", "train.lr=1e-3"]


@pytest.fixture(scope="module")
def recipe(tmp_path_factory, tiny_target):
    return write_recipe(tmp_path_factory.mktemp("resume"), tiny_target)


def job(recipe, name, *options):
    """Arguments for `launch`, and the run directory."""
    run = recipe.parent / name
    return (
        (entry.__file__, recipe, *OPTIONS, f"output_dir={run}", *options),
        run,
        recipe.parent / f"{name}.log",
    )


def train(ranks, recipe, name, *options):
    arguments, run, log = job(recipe, name, *options)
    launch.run(ranks, *arguments, log=log)
    return run


def wait_for_step(run, step, agents):
    deadline = time.monotonic() + 300
    while True:
        was_alive = agents[0].is_alive()
        with suppress(OSError, ValueError, IndexError):
            if metrics_of(run)[-1]["step"] >= step:
                return
        assert time.monotonic() < deadline and was_alive, launch.failure(run.with_suffix(".log"))
        time.sleep(0.005)


@pytest.fixture(scope="module")
def straight(recipe):
    return masters_of(train(2, recipe, "straight", "parallel.ring=2"))


@pytest.mark.parametrize("stop", [5, 3], ids=["epoch's edge", "mid-epoch"])
@pytest.mark.parametrize(
    ("ranks", "layout"), [(2, "parallel.ring=2"), (1, "parallel.ring=1"), (4, "parallel.ring=1")]
)
def test_ten_steps_equal_some_then_the_rest_on_any_layout(stop, ranks, layout, recipe, straight):
    name = f"resumed-{stop}-{ranks}"
    train(2, recipe, name, "parallel.ring=2", f"train.max_steps={stop}")
    run = train(ranks, recipe, name, layout)  # on four ranks, one has none of the three validation chats
    torch.testing.assert_close(masters_of(run), straight, rtol=0, atol=0 if ranks == 2 else 2e-5)
    assert [line["step"] for line in metrics_of(run)] == list(range(11))


def test_killed_at_each_stage_of_a_save_a_run_still_ends_with_the_same_weights(recipe, straight):
    options = ("parallel.ring=2", "train.save_every=1", "train.keep_checkpoints=1")
    (_, *arguments), run, log = job(recipe, "killed", *options)
    first, second = (f"shard-0000{rank}-of-00002.safetensors" for rank in range(2))

    def kill(stage, step):
        """The files of each checkpoint, by step, once a rank has been killed there."""
        with launch.torchrun(2, killed_saving.__file__, stage, step, *arguments, log=log) as agents:
            assert launch.finish(agents) == 1, launch.failure(log)
        folders = (run / "checkpoints").iterdir()
        return {int(each.name[-8:]): sorted(path.name for path in each.iterdir()) for each in folders}

    left = kill("writing", 2)
    assert left[1] == [first, second] and left[2] == [first, f"{second}.partial"]
    left = kill("removing", 4)
    assert left[4] == [second] and left[5] == [first, second]
    resumed = train(2, recipe, "killed", *options)
    torch.testing.assert_close(masters_of(resumed), straight, rtol=0, atol=0)
    assert [line["step"] for line in metrics_of(run)] == list(range(11))
    assert [each.name for each in (run / "checkpoints").iterdir()] == ["step-00000010"]


@pytest.mark.parametrize("restarts", [0, 1])
def test_when_a_rank_dies_all_exit_and_a_restart_carries_on(restarts, recipe, straight):
    (_, *arguments), run, log = job(recipe, f"dead-rank-{restarts}", "parallel.ring=2", "train.save_every=1")
    with launch.torchrun(
        2, dying.__file__, run.with_suffix(".pids"), *arguments, log=log, restarts=restarts
    ) as agents:
        assert launch.finish(agents) == 1 - restarts, launch.failure(log)
    pids = run.with_suffix(".pids").read_text().split()
    assert len(pids) == 2 + 2 * restarts and not any(psutil.pid_exists(int(pid)) for pid in pids)
    if restarts:
        torch.testing.assert_close(masters_of(run), straight, rtol=0, atol=0)
    else:
        assert "SIGKILL" in log.read_text().rpartition("Root Cause")[2]


def test_torchrun_as_users_type_it_saves_on_sigterm(recipe):
    (_, *arguments), run, log = job(recipe, "terminated", "train.max_steps=100000")
    options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={launch.free_port()}"]
    command = [sys.executable, "-m", "torch.distributed.run", *options, "-m", "draftsmith.train", *arguments]
    with (
        log.open("w") as output,
        subprocess.Popen(command, stdout=output, stderr=output, env=os.environ) as agent,
    ):
        agent.is_alive = lambda: agent.poll() is None
        try:
            wait_for_step(run, 2, [agent])
        finally:
            agent.send_signal(signal.SIGTERM)
    step = metrics_of(run)[-1]["step"]
    assert f"Saved step {step}." in log.read_text()
    assert len(list(run.glob(f"checkpoints/step-{step:08}/shard-*-of-00002.safetensors"))) == 2


def test_when_torchrun_itself_is_killed_the_ranks_save_and_exit(recipe):
    (_, *arguments), run, log = job(recipe, "orphaned", "train.max_steps=100000")
    with launch.torchrun(2, faulty.__file__, "none", "train", *arguments, log=log) as agents:
        wait_for_step(run, 2, agents)
        agent, *ranks = launch.family_of(agents)
        agent.kill()
        deadline = time.monotonic() + 300
        while not all(map(launch.is_gone, ranks)) and time.monotonic() < deadline:
            time.sleep(0.05)
        survivors = [rank.kill() for rank in ranks if not launch.is_gone(rank)]
    assert not survivors and f"Saved step {metrics_of(run)[-1]['step']}." in log.read_text()


def test_when_torchrun_is_killed_during_regeneration_the_ranks_exit(recipe):
    (_, *arguments), _, log = job(
        recipe, "regenerating", "data.regenerate=true", "regenerate.max_new_tokens=4"
    )
    log.touch()
    with launch.torchrun(2, faulty.__file__, "endless_regeneration", "train", *arguments, log=log) as agents:
        while "Regenerating\n" not in log.read_text():
            assert agents[0].is_alive(), launch.failure(log)
            time.sleep(0.05)
        agent, *ranks = launch.family_of(agents)
        agent.kill()
        deadline = time.monotonic() + 30
        while not all(map(launch.is_gone, ranks)) and time.monotonic() < deadline:
            time.sleep(0.05)
        assert not [rank.kill() for rank in ranks if not launch.is_gone(rank)]


@pytest.mark.parametrize("tier", ["cache.memory_gib=0", "cache.memory_gib=1"])
def test_when_one_ranks_source_fails_all_save_the_last_finished_step(tier, recipe, straight):
    name = f"failed-{tier[-1]}"
    (_, *arguments), run, log = job(recipe, name, "parallel.ring=2", tier)
    with launch.torchrun(2, faulty.__file__, "failing_source", "train", *arguments, log=log) as agents:
        assert launch.finish(agents) == 1
    assert "The engine has gone." in log.read_text() and "Saved step 1." in log.read_text()
    assert len(list(run.glob("checkpoints/step-00000001/shard-*-of-00002.safetensors"))) == 2
    resumed = masters_of(train(2, recipe, name, "parallel.ring=2"))
    torch.testing.assert_close(resumed, straight, rtol=0, atol=0)


def test_a_step_too_small_for_the_ranks_trains_and_is_reported(recipe):
    run = train(2, recipe, "idle", "train.tokens_per_step=1", "train.max_steps=2")
    assert "some will idle" in run.with_suffix(".log").read_text() and metrics_of(run)[-1]["step"] == 2
