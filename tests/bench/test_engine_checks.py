"""What `bench` refuses before it starts an engine, and what it keeps out of its results and messages."""

import json
import shutil
import sys
from contextlib import contextmanager

import pytest

from draftsmith.cli import main
from draftsmith.engines.client import Expected, Server
from draftsmith.engines.launch import Launcher
from draftsmith.errors import UserError
from draftsmith.formats import write_draft
from draftsmith.recipe.schema import TargetSection
from draftsmith.target.info import read_target
from tests.bench.test_bench import run_json
from tests.bench.test_launch import script
from tests.formats.drafts import make_config, make_teacher, make_tensors
from tests.report.pages import Page


@pytest.fixture
def bench(tiny_target, tmp_path):
    """The arguments for a DSpark draft."""
    shutil.copytree(tiny_target, tmp_path / "target")
    target = read_target(TargetSection(model=tiny_target))
    config = make_config("dspark", target)
    write_draft(tmp_path / "draft", config, make_tensors(config, make_teacher(target)), target)
    (tmp_path / "prompts.jsonl").write_text('{"prompt": "One"}\n')
    paths = {"target": "target", "draft": "draft", "prompts": "prompts.jsonl", "out": "out"}
    return ["bench", *(f"--{option}={tmp_path / path}" for option, path in paths.items())]


def python_with_vllm(folder, version):
    """Its vLLM prints its arguments, as the real one does, and fails."""
    packages = folder / "packages"
    for path, text in {
        "vllm/entrypoints/cli/main.py": "import sys; sys.exit(f'ValueError: bad arguments {sys.argv[-6:]}')",
        "vllm-1.dist-info/METADATA": f"Name: vllm\nVersion: {version}\n",
    }.items():
        (packages / path).parent.mkdir(parents=True)
        (packages / path).write_text(text)
    python = script(folder, f"PYTHONPATH='{packages}' exec '{sys.executable}' \"$@\"")
    return f"--python={python}"


def edit_config(folder, change):
    (folder / "config.json").write_text(json.dumps(change(json.loads((folder / "config.json").read_text()))))


def test_an_engine_older_than_the_draft_is_not_started(bench, tmp_path):
    with pytest.raises(SystemExit, match=r"This draft needs vLLM 0\.25\.0 or later, but .* has 0\.24\.0"):
        main([*bench, python_with_vllm(tmp_path, "0.24.0")])
    assert not (tmp_path / "out/logs").exists()


def test_an_engine_that_cannot_draft_for_the_target_is_not_started(bench, tmp_path):
    edit_config(tmp_path / "target", lambda config: config | {"architectures": ["MixtralForCausalLM"]})
    with pytest.raises(SystemExit, match="vLLM cannot serve DSpark on MixtralForCausalLM"):
        main([*bench, python_with_vllm(tmp_path, "0.36.0")])
    assert not (tmp_path / "out/logs").exists()


def test_several_drafts_share_a_baseline_and_one_that_fails_costs_only_itself(
    bench, serve, tmp_path, monkeypatch, capsys
):
    target = read_target(TargetSection(model=str(tmp_path / "target")))
    for name, algorithm in (("failing", "dflash"), ("third", "eagle3")):
        config = make_config(algorithm, target)
        write_draft(tmp_path / name, config, make_tensors(config, make_teacher(target)), target)
    started = []

    @contextmanager
    def start(launcher, log, flags=()):
        if f"{tmp_path}/failing" in " ".join(flags):
            raise UserError("It ended with status 1.")
        started.append((" ".join(flags), server := serve(folder=target.name)))
        yield [Server(server.url, Expected(target.name, launcher.template), 10)]

    monkeypatch.setattr(Launcher, "start", start)
    others = [f"--draft={tmp_path / name}" for name in ("failing", "third")]
    small = [python_with_vllm(tmp_path, "0.36.0"), "--concurrency=1", "--requests=1", "--max-new-tokens=2"]
    result = run_json(capsys, *bench, *others, *small, "--draft-tokens=2")[0]
    failed, third = result["alternatives"]
    (no_flags, _), (first_flags, server), (third_flags, _) = started
    assert not no_flags and f"{tmp_path}/draft" in first_flags and f"{tmp_path}/third" in third_flags
    assert len(server.asked) == 1 + 5 + 1  # the warm-up, the passes, and the answer that is compared
    assert [result["runs"][0]] == failed["runs"] == third["runs"][:1] and "status 1" in failed["warnings"][0]

    with pytest.raises(SystemExit, match=r"^0$"):
        main([*bench, *small, "--draft-tokens=2", "--temperature=0.7"])
    assert "Sampling: temperature 0.7" in capsys.readouterr().out
    shown = Page(tmp_path / "out/report.html")["serving-comparison"]
    assert f"{tmp_path}/third greedy {third['runs'][1]['speedup']:.2f}× ± " in shown
    assert f"{tmp_path}/draft temperature 0.7" in shown and f"{tmp_path}/failing" not in shown
    with pytest.raises(SystemExit, match="Give one --draft"):
        main([*bench, *others, "--url", server.url, "--baseline-url", server.url])


def test_a_token_in_the_engines_arguments_is_not_repeated(bench, tmp_path, capsys):
    with pytest.raises(SystemExit, match="bad arguments") as ending:
        main([*bench, python_with_vllm(tmp_path, "0.36.0"), "--engine-args=--hf-token=hunter2"])
    assert "--hf-token=***" in str(ending.value)
    assert "hunter2" not in str(ending.value) + "".join(capsys.readouterr())


def test_a_password_in_a_url_is_neither_repeated_nor_stored(bench, serve, tmp_path):
    url = serve(folder=str(tmp_path / "target")).url
    with pytest.raises(SystemExit, match="may hold no password") as ending:
        main([*bench, "--baseline-url", url, "--url", url.replace("://", "://me:hunter2@")])
    assert "hunter2" not in str(ending.value) and not (tmp_path / "out").exists()


def test_another_trainers_layout_gets_a_command_only_for_the_engine_that_was_timed(
    bench, serve, tmp_path, capsys
):
    plain, drafting = (serve(folder=str(tmp_path / "target"), owned_by="vllm") for _ in range(2))
    arguments = [*bench, "--baseline-url", plain.url, "--url", drafting.url, "--no-compare"]
    arguments += ["--concurrency=1", "--requests=1", "--max-new-tokens=2"]
    result, _ = run_json(capsys, *arguments)
    assert result["serve_commands"].keys() == {"vllm", "sglang", "llama.cpp"}
    assert result["serve_notes"]["sglang"] == "This needs SGLang 0.5.16 or later."
    edit_config(
        tmp_path / "draft", lambda config: {key: config[key] for key in config.keys() - {"draftsmith"}}
    )
    assert run_json(capsys, *arguments)[0]["serve_commands"].keys() == {"vllm"}
