"""An engine that never comes up is explained, and leaves no process."""

import sys

import psutil
import pytest

from draftsmith.engines import launch, probe
from draftsmith.engines.registry import ENGINES
from draftsmith.errors import UserError
from draftsmith.recipe.schema import EngineSection, TargetSection
from tests.features.helpers import have_ended, wait_for


def launcher(**keys):
    return launch.Launcher(ENGINES["vllm"], EngineSection(**keys), TargetSection(model="target"), None, 64)


def command_with(args):
    return ENGINES["vllm"].command(
        EngineSection(args=args), TargetSection(model="t"), 64, ("127.0.0.1", 1234)
    )


def script(folder, text):
    (folder / "python").write_text(f"#!/bin/sh\n{text}\n")
    (folder / "python").chmod(0o755)
    return folder / "python"


def test_a_failed_start_shows_the_log(tmp_path):
    failing = launcher(python=script(tmp_path, "echo ValueError: no room for the cache; exit 3"))
    with pytest.raises(UserError, match=r"status 3.*\n.*no room"), failing.start(tmp_path / "engine"):
        pass


def test_ctrl_c_ends_the_engine_and_its_workers(tmp_path, monkeypatch):
    pids, started = tmp_path / "pids", []
    python = script(tmp_path, f"sleep 600 & echo $$ $! > '{pids}'; wait")

    def interrupt(url):
        wait_for(lambda: pids.exists() and pids.read_text().endswith("\n"))
        started.extend(psutil.Process(int(pid)) for pid in pids.read_text().split())
        raise KeyboardInterrupt

    monkeypatch.setattr(launch, "is_ready", interrupt)
    with pytest.raises(KeyboardInterrupt), launcher(python=python).start(tmp_path / "engine"):
        pass
    assert len(started) == 2
    wait_for(lambda: have_ended(started))


def test_the_users_flags_cannot_open_the_engine_to_the_network():
    command = command_with("--host 0.0.0.0")
    assert command[-4:] == ["--host", "127.0.0.1", "--port", "1234"]  # the last of a flag wins


def test_a_missing_engine_or_bad_flags_are_refused(tmp_path):
    bare = script(tmp_path, f"exec '{sys.executable}' -S \"$@\"")  # sees no packages
    with pytest.raises(UserError, match=r"has no vLLM or SGLang\. Set engine\.python"):
        probe.find_engine(EngineSection(python=bare))
    with pytest.raises(UserError, match=r"Cannot run engine\.python"):
        probe.find_engine(EngineSection(python=tmp_path / "absent"))
    for args, message in (("'open", "not valid shell"), ("--api-key=k", "Remove --api-key")):
        with pytest.raises(UserError, match=message):
            command_with(args)
