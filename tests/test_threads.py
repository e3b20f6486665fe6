import os
import subprocess
import sys

import psutil
import pytest

from draftsmith.cli.threads import spin_less_if_busy


@pytest.mark.parametrize(
    ("loads", "given", "spins"),
    [
        ([2, 3, 100], {}, None),
        ([100, 3, 0], {}, "1000"),
        ([0, 0, 0], {"OMP_NUM_THREADS": "4"}, "1000"),
        ([100, 100, 0], {"OMP_NUM_THREADS": "1"}, None),
        ([100, 100, 0], {"OMP_WAIT_POLICY": "active"}, None),
        ([100, 100, 0], {"GOMP_SPINCOUNT": "7"}, "7"),
    ],
)
def test_threads_spin_less_only_if_they_lack_cores_and_the_user_has_not_chosen(
    loads, given, spins, monkeypatch
):
    monkeypatch.setattr(os, "environ", dict(given))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 3)
    monkeypatch.setattr(psutil, "cpu_percent", lambda *_, percpu: loads)
    spin_less_if_busy()
    assert os.environ.get("GOMP_SPINCOUNT") == spins


def test_the_setting_reaches_the_openmp_that_torch_loads(tmp_path):
    script = "import atexit; atexit.register(__import__, 'torch'); from draftsmith.cli import main; main()"
    variables = {"OMP_NUM_THREADS": str(os.cpu_count() + 1), "OMP_DISPLAY_ENV": "verbose"}
    command = [sys.executable, "-c", script, "example", tmp_path / "demo"]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert "GOMP_SPINCOUNT = '1000'" in done.stderr
