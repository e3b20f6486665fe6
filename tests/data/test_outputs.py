"""What Draftsmith writes into a data folder is not data."""

import shutil
from pathlib import Path

import pytest

from draftsmith.cli import main
from draftsmith.data.corpus import prepare
from draftsmith.data.sources import read_rows
from draftsmith.errors import UserError
from tests.data.chats import numbered, write_lines
from tests.runs import metrics_of, recipe_with, write_chats

RELEASED = Path(__file__).parents[1] / "released/files"


def run(*arguments):
    with pytest.raises(SystemExit, match=r"^0$"):
        main(list(map(str, arguments)))


def files_read(source):
    return sorted({Path(row.source).name for row in read_rows([str(source)])})


@pytest.mark.parametrize(("source", "output"), [("data", "data/run"), ("data/**/*", "data")])
def test_a_run_inside_its_data_reads_the_same_rows_at_every_start(source, output, recipe_file, monkeypatch):
    monkeypatch.chdir(recipe_file.parent)
    Path(output, "logs").mkdir(parents=True)
    write_chats(Path("data/chats.jsonl"))
    write_chats(Path(output, "logs/more.jsonl"), 4, seed=1)  # the user's, though in the run
    given = [recipe_file, f"data.train={source}", f"output_dir={output}", "data.max_rows=26"]
    run("capture", *given)
    run("train", *given, "train.max_steps=1", "train.profile=true")
    run("eval", *given, "--max-new-tokens=2", "--no-baseline")
    run("train", *given, "train.max_steps=2")

    assert metrics_of(Path(output))[-1]["step"] == 2
    assert files_read(source) == ["chats.jsonl", "more.jsonl"]
    assert prepare(recipe_with(*given)).summary["dropped"] == 0
    assert len(list(Path(output).glob("tokens/*/"))) == 1


@pytest.mark.parametrize("pattern", ["", "*", "**/*.jsonl", "**/*.json*", "**"])
def test_other_runs_exports_caches_and_reports_are_passed_over(pattern, tmp_path):
    for name in ("eagle3", "finished", "first-draft", "dflash/features", "dspark/tokens"):
        shutil.copytree(RELEASED / name, tmp_path / name)
    for name in ("report/eval.json", "report/bench.json"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        shutil.copy(RELEASED / "finished" / Path(name).name, tmp_path / name)
    (tmp_path / "not-begun").mkdir()
    shutil.copy(RELEASED / "eagle3/regenerated.jsonl", tmp_path / "not-begun")
    write_lines(tmp_path / "chats.jsonl", numbered(1))
    assert files_read(tmp_path / pattern) == ["chats.jsonl"]


def test_a_users_files_of_the_same_names_are_read(tmp_path):
    names = ["bench.json", "cache.json", "config.json", "eval.json", "metrics.jsonl", "regenerated.jsonl"]
    (tmp_path / "checkpoints").mkdir()
    for name in names:
        write_lines(tmp_path / "checkpoints" / name, numbered(1))
    assert files_read(tmp_path) == names


def test_an_output_is_read_when_it_is_named(tmp_path):
    shutil.copytree(RELEASED / "eagle3", tmp_path / "run")
    for source in ("run/regenerated.jsonl", "*/regenerated.jsonl"):
        assert files_read(tmp_path / source) == ["regenerated.jsonl"]
    with pytest.raises(UserError, match=r"only files that Draftsmith wrote.*name the file itself"):
        files_read(tmp_path)
