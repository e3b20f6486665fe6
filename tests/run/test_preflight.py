"""A run proves its kernels first, and steps down if they are wrong."""

import json
import logging
import os
import subprocess
import sys
from functools import partial

import pytest
import torch

from benchmarks.workloads import SEPARATE_ALGORITHMS
from draftsmith.cli import main
from draftsmith.distributed.world import World
from draftsmith.errors import UserError
from draftsmith.ops import attention, device, flash, fp8, kernels
from draftsmith.ops.backend import Backend, KernelChoice
from draftsmith.run.pipeline import train
from draftsmith.run_directory import RunDirectory
from draftsmith.train import kernel_check
from draftsmith.train.job import describe
from draftsmith.train.kernel_check import check_kernels
from tests.ops.flash_on_cpu import flash_on_cpu
from tests.runs import metrics_of, recipe_with

SHORT = ("train.precision=fp32", "train.max_steps=3")
REAL_BLOCKWISE = kernels.Blockwise


def sees_one_key_too_few(backend, starts, stops):
    return REAL_BLOCKWISE(backend, starts, (stops - 1).clip(min=starts + 1))


def sees_only_one_block(backend, starts, stops):
    return REAL_BLOCKWISE(backend, starts.clip(min=stops - 128), stops)


def drops_the_lse_gradient(backend, starts, stops):
    def kernel(*inputs):
        output, lse = REAL_BLOCKWISE(backend, starts, stops)(*inputs)
        return output, lse.detach()

    return kernel


def fails_to_build(*_):
    raise RuntimeError("out of resource: shared memory")


def losses_of(run):
    return [line["loss"] for line in metrics_of(run)]


@pytest.fixture
def right_losses(recipe_file, tmp_path):
    return losses_of(train(recipe_with(recipe_file, *SHORT, f"output_dir={tmp_path / 'right'}")).parent)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("algorithm", SEPARATE_ALGORITHMS)
def test_each_kind_of_wrong_kernel_is_caught_and_a_right_one_is_kept(
    algorithm, precision, recipe_file, monkeypatch
):
    job = describe(recipe_with(recipe_file, f"draft.algorithm={algorithm}", f"train.precision={precision}"))
    assert check_kernels(job, World()) == kernel_check.Verdict(KernelChoice(attention=("blockwise",)), None)
    for wrong in (sees_one_key_too_few, sees_only_one_block, drops_the_lse_gradient, fails_to_build):
        monkeypatch.setattr(kernels, "Blockwise", wrong)
        assert check_kernels(job, World()).kernels == KernelChoice(), wrong.__name__


def test_a_wrong_kernel_ends_in_the_right_losses_and_one_warning(
    right_losses, recipe_file, monkeypatch, caplog
):
    monkeypatch.setattr(kernels, "Blockwise", sees_one_key_too_few)
    caplog.clear()
    assert losses_of(train(recipe_with(recipe_file, *SHORT)).parent) == pytest.approx(right_losses, rel=1e-4)
    [warning] = [record for record in caplog.records if "start-up check" in record.message]
    assert warning.levelno == logging.WARNING
    assert "With blockwise attention" in warning.message and "plain attention" in warning.message


def test_a_missing_compiler_ends_in_the_right_losses_and_one_warning(right_losses, recipe_file, tmp_path):
    broken = {"CXX": str(tmp_path / "absent"), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "inductor")}
    command = [sys.executable, "-m", "draftsmith", "train", recipe_file, *SHORT, "train.compile=true"]
    done = subprocess.run(command, env=os.environ | broken, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    [warning] = [line for line in done.stderr.splitlines() if "start-up check" in line]
    assert warning.startswith("Warning") and "C++ compiler" in warning and "needs more memory" in warning
    assert "uses blockwise attention and uncompiled layers" in warning
    assert losses_of(tmp_path / "run") == pytest.approx(right_losses, rel=1e-6)


def test_a_wrong_first_choice_gives_way_to_the_next_kernel(recipe_file, monkeypatch):
    wanted = KernelChoice(attention=("blockwise", "flash"))
    monkeypatch.setattr(kernel_check.Probe, "usable_kernels", lambda _: wanted)
    monkeypatch.setattr(attention, "find_flash", lambda backend, *_: partial(flash.torch_flash, backend))
    monkeypatch.setattr(kernels, "Blockwise", fails_to_build)
    with flash_on_cpu() as calls:
        verdict = check_kernels(describe(recipe_with(recipe_file, *SHORT)), World())
    assert calls and verdict.kernels == KernelChoice(attention=("flash",))
    assert "shared memory" in verdict.warning


def test_wrong_fp8_matmuls_give_way_to_bf16(recipe_file, monkeypatch):
    job = describe(recipe_with(recipe_file, "train.precision=fp8"))
    assert check_kernels(job, World()).kernels.fp8
    monkeypatch.setattr(fp8, "matmul", lambda left, _, right, *rest, **options: left @ right.t())
    assert check_kernels(job, World()).kernels == KernelChoice(attention=("blockwise",))


def test_a_run_with_no_right_path_stops_before_regenerating(recipe_file, monkeypatch):
    real = Backend.add_matmul
    monkeypatch.setattr(
        Backend, "add_matmul", lambda own, total, a, b: real(own, total, a * a.element_size(), b)
    )
    recipe = recipe_with(recipe_file, "train.precision=bf16", "data.regenerate=true")
    with pytest.raises(UserError, match=r"Even on the plain path.*train\.precision=fp32"):
        train(recipe)
    assert not RunDirectory.of(recipe).regenerated.exists()


@pytest.mark.parametrize("is_sound", [True, False])
def test_the_doctor_reports_and_writes_nothing(is_sound, recipe_file, tmp_path, monkeypatch, capsys):
    if not is_sound:
        monkeypatch.setattr(kernels, "Blockwise", fails_to_build)
    with pytest.raises(SystemExit) as stop:
        main(["doctor", str(recipe_file), "--json"])
    diagnosis = json.loads(capsys.readouterr().out)
    assert diagnosis["ok"] is is_sound and (stop.value.code == 0) is is_sound
    assert [(check["name"], check["ok"]) for check in diagnosis["checks"]] == [
        ("device", True),
        ("memory", True),
        ("kernels", is_sound),
    ]
    assert torch.__version__.partition("+")[0] in diagnosis["facts"]["libraries"]
    assert not (tmp_path / "run").exists()


@pytest.mark.skipif(torch.cuda.is_available(), reason="the GPU works")
@pytest.mark.parametrize("seen_by", ["NVML", "its device file"])
def test_a_gpu_that_torch_cannot_use_is_refused_unless_hidden(seen_by, recipe_file, tmp_path, monkeypatch):
    if seen_by == "NVML":
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    else:
        monkeypatch.setattr(device, "DEVICE_FILES", tmp_path)
        (tmp_path / "nvidia0").touch()
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with pytest.raises(UserError, match=r"cannot use it\. Update the driver"):
        train(recipe_with(recipe_file))
    for hidden in ("", "-1"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", hidden)
        assert device.default_device().type == "cpu"
