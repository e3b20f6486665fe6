"""The start-up check under torchrun, with a fault in one rank."""

import json

import pytest

from draftsmith.run.pipeline import train
from tests.distributed import faulty, launch
from tests.runs import metrics_of, recipe_with

SHORT = ("train.precision=fp32", "train.max_steps=2")


def test_the_doctor_tries_every_collective_and_a_split_pack(recipe_file, tmp_path):
    layout = ("parallel.ring=2", "parallel.ulysses=2", "parallel.shards=2")
    launch.run(4, faulty.__file__, "none", "doctor", recipe_file, *layout, "--json", log=tmp_path / "log")
    text = (tmp_path / "log").read_text()
    diagnosis, _ = json.JSONDecoder().raw_decode(text, text.index('{\n  "ok"'))
    assert diagnosis["ok"] and text.count('"facts"') == 1
    assert [check["name"] for check in diagnosis["checks"]] == ["device", "collectives", "memory", "kernels"]


def test_all_ranks_step_down_together(recipe_file, tmp_path):
    right = train(recipe_with(recipe_file, *SHORT, f"output_dir={tmp_path / 'right'}")).parent
    arguments = ("wrong_kernel", "train", recipe_file, *SHORT, "parallel.ring=2")
    launch.run(2, faulty.__file__, *arguments, log=tmp_path / "log")
    assert (tmp_path / "log").read_text().count("Training uses plain attention") == 1
    ours, theirs = ([line["loss"] for line in metrics_of(run)] for run in (tmp_path / "run", right))
    assert ours == pytest.approx(theirs, rel=1e-4)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("wrong_sum", "all-reduce among all ranks gave rank 1 wrong"),
        ("stuck_collective", "did not end within"),
    ],
)
def test_a_faulty_collective_ends_the_run_at_once(fault, message, recipe_file, tmp_path):
    arguments = (fault, "train", recipe_file, "data.regenerate=true")
    with launch.torchrun(2, faulty.__file__, *arguments, log=tmp_path / "log") as agents:
        assert launch.finish(agents, timeout=120) == 1
    assert message in (tmp_path / "log").read_text() and not (tmp_path / "run/regenerated.jsonl").exists()


def test_a_callers_group_that_takes_no_cpu_tensors_serves(tmp_path):
    launch.run(2, faulty.__file__, "use_a_group_for_gpus_alone", log=tmp_path / "log")
