"""What `train` makes of the plan."""

import logging
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
from transformers import AutoModelForCausalLM

from draftsmith.distributed.world import World
from draftsmith.errors import UserError
from draftsmith.models.registry import build_empty
from draftsmith.plan.machine import Machine
from draftsmith.plan.memory import Setting
from draftsmith.plan.workload import Workload
from draftsmith.run import memory_check
from draftsmith.run.pipeline import train
from draftsmith.run_directory import RunDirectory
from draftsmith.train.job import describe
from draftsmith.train.loop import Loop
from tests.runs import recipe_with

CHECKED = ("draft.intermediate_size=12000", "train.max_steps=1")  # its checkpoint takes over 1 MiB


@pytest.mark.parametrize("regenerate", [False, True])
def test_a_draft_of_terabytes_is_refused_before_any_work(recipe_file, regenerate):
    recipe = recipe_with(recipe_file, "draft.intermediate_size=4000000000", f"data.regenerate={regenerate}")
    with pytest.raises(UserError, match=r"This run needs about [\d.]+ TiB.*smaller draft"):
        train(recipe)
    assert (
        not RunDirectory.of(recipe).regenerated.exists() and not (recipe.output_dir / "recipe.yaml").exists()
    )


def test_a_run_logs_its_estimate_beside_its_peak(recipe_file, caplog):
    with caplog.at_level(logging.INFO, "draftsmith"):
        train(recipe_with(recipe_file, "train.max_steps=1"))
    assert "iB estimated" in caplog.text and "may run out" not in caplog.text


def test_the_early_check_traces_nothing_but_counts_the_target(recipe_file):
    job = describe(recipe_with(recipe_file, "train.precision=fp32", "train.optimizer=adamw"))
    draft = sum(weight.numel() for weight in build_empty(job.config).parameters())
    target = AutoModelForCausalLM.from_pretrained(job.recipe.target.model, dtype=job.target.dtype)
    needed = 20 * draft + sum(weight.nbytes for weight in target.parameters())  # five float32 copies
    for memory, is_traced in [(needed, False), (needed - 1, True)]:
        with (
            patch.object(Machine, "here", return_value=Machine(0, memory, "CPU")),
            patch("draftsmith.plan.memory.trace_step", side_effect=KeyError) as trace,
        ):
            memory_check.check_weights(job)
        assert trace.called == is_traced


def test_a_full_disk_is_refused(recipe_file):
    with (
        patch.object(memory_check, "free_disk", return_value=1 << 20),
        pytest.raises(UserError, match=r"1.0 MiB free"),
    ):
        train(recipe_with(recipe_file, *CHECKED))


def test_a_refusal_names_its_override_and_the_override_trains(recipe_file):
    with patch.object(Machine, "here", return_value=Machine(0, 1 << 20, "CPU")):
        with pytest.raises(UserError, match=r"set train\.use_planner=false"):
            train(recipe_with(recipe_file, *CHECKED))
        assert train(recipe_with(recipe_file, *CHECKED, "train.use_planner=false")).is_dir()


def test_a_fault_in_the_planner_costs_only_the_estimate(recipe_file, caplog):
    with patch("draftsmith.plan.memory.trace_step", side_effect=KeyError("no meta kernel")):
        assert train(recipe_with(recipe_file, *CHECKED)).is_dir()
    assert caplog.text.count("The planner failed") == 1


def test_running_out_of_memory_names_the_largest_lever(recipe_file):
    recipe = recipe_with(recipe_file, *CHECKED, "train.tile_rows=600", "train.anchors=100")
    failure = patch.object(Loop, "run", side_effect=torch.OutOfMemoryError("tried to allocate"))
    with failure, pytest.raises(UserError, match=r"Lower train.tile_rows from 600, for instance to 300"):
        train(recipe)


def test_all_ranks_take_the_sizes_that_the_smallest_gpu_holds(recipe_file, caplog):
    recipe = recipe_with(recipe_file, *CHECKED, "train.pack_tokens=2048", "train.anchors=1000")
    workload, large = Workload.assumed(1024, samples=4), Machine(1, 1 << 40)
    job = describe(recipe)
    roomy = Setting.of(job, large, 1, workload).fitted()
    small = replace(large, memory=roomy.peak * 2 // 3)
    expected = Setting.of(job, small, 1, workload).fitted()
    another_rank = patch.object(World, "all_reduce_max", lambda _, value: max(value, -small.memory))
    with patch.object(Machine, "here", return_value=large), another_rank:
        job, estimate = memory_check.fit_to_device(job, workload, World())
    assert estimate == expected
    assert job.recipe.train.tile_rows == expected.sizes["tile_rows"] < roomy.sizes["tile_rows"]
    assert "may run out" not in caplog.text
