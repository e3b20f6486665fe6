"""What child servers are told, what their logs hold, and how they end."""

import logging
import sys

import psutil
import pytest
import torch.distributed as dist

from draftsmith.distributed.rank_store import RankStore
from draftsmith.engines.probe import check_engine
from draftsmith.engines.processes import Service, free_port, stop
from draftsmith.engines.registry import ENGINES
from draftsmith.errors import UserError
from draftsmith.recipe.schema import EngineSection
from tests.features.helpers import Child, as_rank, have_ended, opened, spec_of, wait_for
from tests.runs import recipe_with

SECRET = "made-up-5ecret"


def test_a_log_holds_no_secret_of_the_command_however_it_is_echoed(tmp_path):
    script = "import sys; print(sys.argv); print('refused', sys.argv[2], file=sys.stderr); sys.exit(3)"
    flags = ["--hf-token", SECRET, f"--admin-api-key={SECRET}2", "--max-num-seqs", "12345678"]
    variables = {"PROXY": f"http://me:{SECRET}3@127.0.0.1:1"}
    service = Service("engine", [sys.executable, "-c", script, *flags], tmp_path / "log", variables)
    assert service.process.wait(300) == 3
    log = service.log.read_text()
    assert "5ecret" not in log and "refused ***" in log and log.count("12345678") == 2


def test_the_transformers_engine_is_told_only_what_it_needs(recipe_file):
    recipe = recipe_with(recipe_file, "engine.backend=transformers", f"engine.urls=http://{SECRET}")
    engine, address = ENGINES["transformers"], ("127.0.0.1", 1)
    command = " ".join(engine.capture_command(recipe.engine, recipe.target, spec_of(recipe), 128, address))
    assert SECRET not in command and str(recipe.output_dir) not in command and recipe.target.model in command


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_the_users_flags_cannot_open_a_capture_engine_to_the_network(engine, recipe_file):
    recipe, address = recipe_with(recipe_file, "engine.args=--host 0.0.0.0"), ("127.0.0.1", 1234)
    command = ENGINES[engine].capture_command(recipe.engine, recipe.target, spec_of(recipe), 128, address)
    assert command[-6:] == ["--host", "0.0.0.0", "--host", "127.0.0.1", "--port", "1234"]  # the last wins


def test_messages_leave_out_a_urls_password(recipe_file, master, engine, caplog):
    def open_at(url, *overrides):
        given = [f"engine.master={master.address}", f"engine.urls={url.replace('//', f'//me:{SECRET}@')}"]
        with opened(recipe_with(recipe_file, "engine.backend=transformers", *given, *overrides))[0]:
            pass

    with caplog.at_level(logging.INFO, "draftsmith"):
        open_at(engine.url)
    with pytest.raises(UserError, match="No engine answers") as silent:
        open_at(f"http://127.0.0.1:{free_port()}")
    with pytest.raises(UserError, match="aux layers") as other:
        open_at(engine.url, "draft.aux_layers=[1,2,4]")
    for text in (caplog.text, str(silent.value), str(other.value)):
        assert SECRET not in text and "***@127.0.0.1" in text


def test_a_frozen_grandchild_in_a_session_of_its_own_is_ended_too(tmp_path):
    script = (
        "import subprocess; child = subprocess.Popen(['sleep', '600'], start_new_session=True); "
        "print(child.pid); child.wait()"
    )
    service = Service("engine", [sys.executable, "-c", script], tmp_path / "log", {})
    wait_for(lambda: service.log.read_text().split()[-1].isdigit())
    grandchild = psutil.Process(int(service.log.read_text().split()[-1]))
    grandchild.suspend()
    stop([service])
    assert have_ended([grandchild])


def test_an_old_engine_and_one_that_wants_a_key_are_refused(tmp_path, monkeypatch, master):
    (tmp_path / "vllm.py").touch()
    (tmp_path / "vllm-0.11.0.dist-info").mkdir()
    (tmp_path / "vllm-0.11.0.dist-info/METADATA").write_text("Name: vllm\nVersion: 0.11.0\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    with pytest.raises(UserError, match=r"Capture needs vLLM .* has 0\.11\.0"):
        check_engine(EngineSection(backend="vllm"))
    with pytest.raises(UserError, match="Remove --api-key"):
        check_engine(EngineSection(backend="vllm", args=f"--api-key={SECRET}"))


def leave(rank, folder):
    with as_rank(rank, 2, folder / "rendezvous"):
        dist.all_reduce = dist.barrier = None  # a caller's group may be NCCL's, which takes no CPU tensor
        rank_store = RankStore()
        rank_store.close()
        if rank:
            wait_for((folder / "go").exists)
        (folder / f"leaving-{rank}").touch()
        rank_store.leave()
        return (folder / "leaving-1").exists()


def test_the_first_rank_leaves_last_without_a_collective(tmp_path):
    with Child(leave, 0, tmp_path) as first, Child(leave, 1, tmp_path) as second:
        wait_for((tmp_path / "leaving-0").exists)
        assert not first.pipe.poll(0.3)
        (tmp_path / "go").touch()
        assert first.result() and second.result()
