"""`python -m benchmarks gpu`: a stage of each kind on the CPU, and the runner on stages that misbehave."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from benchmarks import gpu, workloads
from benchmarks.stages import Runner, Stage
from benchmarks.step import default_job, like_for_like, make_trainer

PRELUDE = """
import json, os, pathlib, sys, time
folder = pathlib.Path(sys.argv[1])
(folder / "pid").write_text(str(os.getpid()))
def finish(**figures):
    (folder / "result.json").write_text(json.dumps({"status": "passed", "detail": ""} | figures))
def wait_for_turn():
    (folder / "ready").touch()
    while not (folder / "turn").exists():
        time.sleep(0.01)
"""
WORK = "start = time.time(); time.sleep(0.5); finish(span=[start, time.time()])"


def stage(name, code, is_timed=False):
    return Stage(name, [sys.executable, "-c", PRELUDE + code], is_timed)


def run_waves(folder, seconds, *waves):
    outcomes = {}

    def report(stage, outcome, log):
        outcomes[stage.name] = outcome

    runner = Runner(folder, time.monotonic() + seconds, 4, {}, report)
    for wave in waves:
        runner.run_wave(wave)
    return outcomes


def test_a_rehearsal_passes_a_stage_of_each_kind(tmp_path):
    names = ["kernels-256-dflash-fp8", "target-128", "run-eagle3", "step-dflash-chat"]
    result = subprocess.run(
        [sys.executable, "-m", "benchmarks", "gpu", "--rehearse", "--jobs", "2", *names],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"OUT": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    lines = map(json.loads, (tmp_path / "gpu.jsonl").read_text().splitlines())
    records = {record["stage"]: record for record in lines}
    assert {name: record["status"] for name, record in records.items()} == dict.fromkeys(names, "passed")
    assert all(name in result.stdout for name in names)
    assert records["run-eagle3"]["backend"] == "gloo"
    assert records["step-dflash-chat"]["tokens_per_s"] > 0


def test_timed_stages_work_alone_and_a_crash_stops_no_other(tmp_path):
    wave = [
        stage("first", f"wait_for_turn(); {WORK}", is_timed=True),
        stage("second", f"wait_for_turn(); {WORK}", is_timed=True),
        stage("crash", "raise ValueError('no such kernel')"),
        stage("check", WORK),
    ]
    outcomes = run_waves(tmp_path, 120, wave)
    assert outcomes["crash"]["status"] == "failed"
    assert "no such kernel" in outcomes["crash"]["detail"]
    moments = [moment for name in ("check", "first", "second") for moment in outcomes[name]["span"]]
    assert moments == sorted(moments)


def test_a_hung_check_gives_way_and_nothing_outlives_the_deadline(tmp_path, monkeypatch):
    monkeypatch.setattr("benchmarks.stages.SHARED_PART", 0.3)
    first = [stage("hung", "time.sleep(600)"), stage("timed", "wait_for_turn(); finish()", is_timed=True)]
    outcomes = run_waves(tmp_path, 10, first, [stage("slow", "time.sleep(600)")], [stage("last", "finish()")])
    statuses = {name: outcome["status"] for name, outcome in outcomes.items()}
    assert statuses["hung"] == "out of time"
    assert statuses["timed"] == "passed"
    assert statuses["slow"] != "passed"
    assert statuses["last"] == "not run"
    assert not psutil.pid_exists(int((tmp_path / "hung/pid").read_text()))


def test_the_exit_status_names_the_stages_that_failed(tmp_path, monkeypatch):
    wave = [stage("right", "finish()"), stage("wrong", "finish(status='failed')"), stage("silent", "")]
    monkeypatch.setattr(gpu, "plan_waves", lambda *_: [wave])
    with pytest.raises(SystemExit, match=r"Did not pass: wrong silent\."):
        gpu.main(["--rehearse", "--jobs", "1", "--out", str(tmp_path)])


def test_steps_use_muon_and_a_frozen_head_unless_beside_a_peer():
    job = default_job("eagle3", workloads.target_info("tiny"))
    ours, alike = make_trainer(job), make_trainer(like_for_like(job, workloads.WORKLOADS["tiny"]))
    assert ours.optimizer.momenta and "lm_head.weight" not in ours.optimizer.weights
    assert not alike.optimizer.momenta and "lm_head.weight" in alike.optimizer.weights
