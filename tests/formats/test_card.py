"""An export is published, so no file of it names a local folder."""

import shutil

import huggingface_hub.constants
import pytest
import yaml

from draftsmith.formats import convert, write_draft
from draftsmith.formats.card import is_hub_id, model_card
from draftsmith.recipe.schema import TargetSection
from draftsmith.target.info import TargetInfo, read_target
from tests.formats.drafts import make_config, make_tensors


@pytest.mark.parametrize("parent", ["{tmp}/", "", "./"])  # the second looks like a Hub id
def test_no_file_of_an_export_holds_a_local_path(parent, tiny_target, teacher, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, source, out = (f"{parent.format(tmp=tmp_path)}private/private-{name}" for name in "abc")
    shutil.copytree(tiny_target, model)
    section = TargetSection(model=model)
    target = read_target(section)
    config = make_config("dflash-own-head", target)
    tensors = make_tensors(config, teacher)
    write_draft(source, config, tensors, target)
    convert(source, out, section)
    shutil.rmtree(model)
    write_draft("private/after-the-target-has-gone", config, tensors, target)
    files = list(tmp_path.glob("private/*/*"))
    assert len(files) == 12
    for path in files:
        assert b"private" not in path.read_bytes() and bytes(tmp_path) not in path.read_bytes(), path
    for card in tmp_path.glob("private/*/README.md"):
        assert "vllm serve TARGET" in card.read_text() and "a LlamaForCausalLM model" in card.read_text()


def test_a_target_from_the_hub_is_named(target, tmp_path, monkeypatch):
    repository = tmp_path / "models--maker--model"
    shutil.copytree(target.name, repository / "snapshots" / ("1" * 40))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("1" * 40)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    assert is_hub_id("maker/model") and not is_hub_id("maker/other")
    from_hub = TargetInfo("maker/model", target.config, target.dtype)
    card = model_card(make_config("eagle3", target), from_hub, 0, {})
    assert yaml.safe_load(card.split("---")[1])["base_model"] == "maker/model"
    assert "# Eagle3 draft for maker/model" in card and "vllm serve maker/model" in card
