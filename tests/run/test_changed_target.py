"""A fine-tune is saved into the target's folder, and nothing made from the old weights passes for current."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from draftsmith.cli import main
from draftsmith.errors import UserError
from draftsmith.formats import read_draft, write_draft
from draftsmith.recipe.yaml_file import load_recipe
from draftsmith.regenerate.regeneration import regenerate
from draftsmith.report.page import save_result, write_report
from draftsmith.run.capture import capture
from draftsmith.run_directory import RunDirectory
from draftsmith.target.info import read_target
from tests.report.pages import Page, bench_result

RELEASED = Path(__file__).parents[1] / "released/files"
LOCAL = "engine.backend=local"


@pytest.fixture(autouse=True)
def released(tmp_path, monkeypatch):
    """A copy of what the first release stored. A test removes what it wants made anew."""
    folder = shutil.copytree(RELEASED, tmp_path / "files").resolve()
    chats = folder / "eagle3/regenerated.jsonl"
    chats.write_text(chats.read_text().replace("TARGET_FOLDER", str(folder / "target")))
    (folder / "dflash/features/cache.json").touch()  # a checkout may write it before the target's weights
    monkeypatch.chdir(folder)


def recipe(name, *overrides):
    return load_recipe(Path(f"{name}.yaml"), list(overrides))


def fine_tune(folder="target", name="model.layers.1.mlp.up_proj.weight"):
    path = Path(folder, "model.safetensors")
    weights = {key: tensor.clone() for key, tensor in load_file(path).items()}
    weights[name] += 0.01
    save_file(weights, path)


def change_end_tokens():
    Path("target/generation_config.json").write_text('{"eos_token_id": [257, 3]}')


@pytest.mark.parametrize("change", [fine_tune, change_end_tokens])
@pytest.mark.parametrize("is_released", [True, False])
def test_regenerated_chats_follow_the_weights_and_not_their_path(is_released, change):
    chats = Path("eagle3/regenerated.jsonl")
    if not is_released:
        shutil.rmtree("eagle3")
    regenerate(recipe("eagle3"))
    before = chats.read_bytes()
    shutil.copytree("target", "moved")
    change()
    with pytest.raises(UserError, match=r"other weights.*regenerate\.output"):
        regenerate(recipe("eagle3"))
    assert regenerate(recipe("eagle3", "target.model=moved"))["resumed"] == 12
    assert chats.read_bytes() == before
    assert is_released or str(Path.cwd()).encode() not in before


def test_chats_that_were_set_aside_return_only_for_their_own_weights():
    shutil.rmtree("eagle3/checkpoints")
    assert regenerate(recipe("eagle3", "data.max_rows=4"))["stale"] == 8
    assert regenerate(recipe("eagle3"))["generated"] == 0
    fine_tune()
    Path("eagle3/regenerated.jsonl").unlink()
    assert regenerate(recipe("eagle3", "data.max_rows=4"))["generated"] == 4
    assert regenerate(recipe("eagle3"))["generated"] == 8


@pytest.mark.parametrize("name", ["model.layers.1.mlp.up_proj.weight", "model.norm.weight", "lm_head.weight"])
@pytest.mark.parametrize("is_released", [True, False])
def test_a_feature_cache_is_refused_for_a_change_anywhere(is_released, name):
    if not is_released:
        shutil.rmtree("dflash")
    capture(recipe("dflash", LOCAL))
    shutil.copytree("target", "moved")
    fine_tune(name=name)
    with pytest.raises(UserError, match=r"other weights.*another cache\.dir"):
        capture(recipe("dflash", LOCAL))
    capture(recipe("dflash", LOCAL, "target.model=moved"))


def test_a_released_feature_cache_keeps_its_old_check_and_only_its_own_target_claims_it():
    header = Path("dflash/features/cache.json")
    before = header.read_bytes()
    shutil.copytree("target", "other")
    capture(recipe("dflash", LOCAL, "target.model=other"))
    fine_tune(name="model.layers.0.mlp.up_proj.weight")
    with pytest.raises(UserError, match="other weights"):
        capture(recipe("dflash", LOCAL))
    assert header.read_bytes() == before


def export_again():
    target = read_target(recipe("finished").target)
    checkpoint = read_draft("finished/draft", target)
    write_draft("finished/draft", checkpoint.config, checkpoint.tensors, target)
    return target


def test_a_draft_for_other_weights_is_read_with_one_line_that_says_so(caplog):
    target = export_again()
    read_draft("finished/draft", target)
    assert not caplog.messages
    fine_tune()
    read_draft("finished/draft", target)
    [line] = caplog.messages
    assert "finished/draft was made for a target with other weights" in line


def test_results_for_other_weights_are_kept_but_not_shown():
    run = Path("finished")
    with pytest.raises(SystemExit, match=r"^0$"):
        main(["eval", "finished.yaml", "--max-new-tokens=3", "--no-baseline"])
    page = Page(save_result(RunDirectory(run), "bench", bench_result(run / "draft", {1: [1.77]}, "target")))
    assert "1.77" in page["verdict"] and "tokens a round" in page["acceptance"]
    fine_tune()
    page = Page(write_report(RunDirectory(run)))
    assert "1.77" not in page["body"] and "tokens a round" not in page["acceptance"]
    assert "other weights" in page["verdict"] and "other weights" in page["acceptance"]
    assert json.loads((run / "bench.json").read_text())["runs"][1]["speedup"] == 1.77


def test_outside_a_run_the_page_is_of_the_target_measured_last():
    shutil.copytree("target", "tuned")
    fine_tune("tuned")
    save_result(RunDirectory(Path("out")), "bench", bench_result("finished/draft", {1: [1.77]}, "target"))
    options = ["--draft=finished/draft", "--prompts=validation.jsonl", "--max-new-tokens=3", "--out=out"]
    with pytest.raises(SystemExit, match=r"^0$"):
        main(["eval", "--target=tuned", *options])
    page = Page(Path("out/report.html"))
    assert "1.77" not in page["body"] and "tokens a round" in page["acceptance"]


def test_released_results_outlast_a_new_export_of_the_same_weights():
    export_again()
    page = Page(write_report(RunDirectory(Path("finished"))))
    assert "tokens a round" in page["acceptance"] and "not shown" not in page["body"]
