import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from draftsmith.errors import UserError
from draftsmith.report.identity import identify_draft
from draftsmith.report.page import save_result, write_report
from draftsmith.run_directory import RunDirectory
from tests.report.pages import Page, bench_result, eval_result, write_run


def test_results_of_an_earlier_export_are_kept_but_not_shown(tmp_path):
    draft = write_run(tmp_path) / "draft"

    def export(value, note):
        save_file({"fc.weight": torch.full((2,), value)}, draft / "model.safetensors", {"note": note})

    export(1.0, "first")
    earlier = identify_draft(draft)
    save_result(RunDirectory(tmp_path), "bench", bench_result(draft, {1: [1.77]}))
    export(1.0, "the same weights again")
    assert "1.77" in Page(write_report(RunDirectory(tmp_path)))["verdict"]
    export(2.0, "trained further")
    page = Page(save_result(RunDirectory(tmp_path), "eval", eval_result(draft, draft_id=earlier)))
    assert "1.77" not in page["body"] and "1.75" not in page["body"] and "vLLM" not in page["serve"]
    assert "earlier export" in page["verdict"] and "earlier export" in page["acceptance"]
    assert json.loads((tmp_path / "bench.json").read_text())["runs"][1]["speedup"] == 1.77


def test_outside_a_run_the_page_is_of_the_draft_measured_last(tmp_path):
    save_result(RunDirectory(tmp_path), "bench", bench_result("org/one", {1: [1.77]}))
    assert "1.77" in Page(save_result(RunDirectory(tmp_path), "eval", eval_result("org/one")))["verdict"]
    page = Page(save_result(RunDirectory(tmp_path), "eval", eval_result("org/two")))
    assert "1.77" not in page["body"] and "1.75" in page["acceptance"] and "org/two" in page["header"]
    assert f"--draft org/two --prompts held-out.jsonl --out {tmp_path}" in page["verdict"]


def test_only_a_runs_export_reports_beside_itself(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_run(Path("run"))
    Path("link").symlink_to("run/draft")
    Path("theirs/draft").mkdir(parents=True)
    Path("theirs/recipe.yaml").write_text("theirs: true")
    assert (
        RunDirectory.of_draft("run/draft/").path == Path("run")
        and RunDirectory.of_draft("link").path == tmp_path / "run"
    )
    others = {
        RunDirectory.of_draft(draft).path for draft in ("theirs/draft", "org/draft", "other/draft", "..")
    }
    assert len(others) == 4 and {folder.parent for folder in others} == {Path("runs/reports")}
    assert RunDirectory.of_draft(str(tmp_path / "theirs/draft")).path in others


@pytest.mark.parametrize(
    ("name", "content"), [("report.html", "<p>Mine"), ("eval.json", '{"mine": 1}'), ("eval.json", "[1, ")]
)
def test_someone_elses_file_is_never_replaced(name, content, tmp_path):
    (tmp_path / name).write_text(content)
    with pytest.raises(UserError, match=f"{name} is not from"):
        save_result(RunDirectory(tmp_path), "eval", eval_result("org/draft"))
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {name: content}
    if name == "eval.json":
        assert "eval.json is damaged or not from" in Page(write_report(RunDirectory(tmp_path)))["acceptance"]


def test_a_folder_that_cannot_be_made_is_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match="file is not a writable folder"):
        RunDirectory(tmp_path / "file/reports").check_writable()
