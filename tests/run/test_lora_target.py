"""The commands on a LoRA, against the same commands on the model that PEFT merged."""

import json
import shlex

import pytest
import torch
from huggingface_hub import constants

from draftsmith.cli import main
from draftsmith.data.template import load_template
from draftsmith.engines.client import Expected, Server
from draftsmith.recipe.schema import TargetSection
from draftsmith.target.merge import MERGES
from tests import tiny
from tests.adapters import edit_adapter, save_adapter
from tests.bench.server import FaultyServer
from tests.runs import masters_of, write_recipe


@pytest.fixture(autouse=True)
def merges(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "the assets"))
    return tmp_path / "the assets" / MERGES


@pytest.fixture
def adapter(tmp_path, tiny_target):
    """It comes from another machine, where its base had another path."""
    model = save_adapter(tmp_path / "adapter", tiny_target, modules_to_save=["lm_head", "embed_tokens"])
    model.merge_and_unload().save_pretrained(tmp_path / "whole")
    tiny.make_tokenizer().save_pretrained(tmp_path / "whole")
    edit_adapter(tmp_path / "adapter", base_model_name_or_path="/elsewhere/base")
    return tmp_path / "adapter"


@pytest.fixture
def run(capsys):
    def run(*words):
        with pytest.raises(SystemExit, match=r"^0$"):
            main([str(word) for word in words])
        return capsys.readouterr().out

    return run


def test_it_trains_and_evaluates_as_its_merged_model_does(adapter, tiny_target, tmp_path, run, merges):
    recipe = [write_recipe(tmp_path, str(adapter)), f"target.base_model={tiny_target}", "train.max_steps=2"]
    recipe += ["data.regenerate=true", "regenerate.max_new_tokens=6"]
    whole = [f"target.model={tmp_path / 'whole'}", f"output_dir={tmp_path / 'whole-run'}"]
    plans = [json.loads(run("plan", *recipe, *keys, "--json")) for keys in ([], whole)]
    assert plans[0]["memory"] == plans[1]["memory"] and not merges.exists()

    printed = run("train", *recipe)
    run("train", *recipe, *whole)
    torch.testing.assert_close(
        masters_of(tmp_path / "run"), masters_of(tmp_path / "whole-run"), atol=0, rtol=0
    )
    options = ["--json", "--no-baseline", "--max-new-tokens", 6]
    results = [json.loads(run("eval", *recipe, *keys, *options)) for keys in ([], whole)]
    assert results[0]["acceptance_length"] == results[1]["acceptance_length"]

    folder = run("merge", adapter, "--base-model", tiny_target).strip()
    vllm, sglang = (shlex.split(line) for line in printed.splitlines() if "--host" in line)
    assert vllm[:5] == ["vllm", "serve", folder, "--served-model-name", str(adapter)]
    assert f"--model-path {folder} --served-model-name {adapter}" in " ".join(sglang)
    card = (tmp_path / "run/draft/README.md").read_text()
    assert 'vllm serve "$(draftsmith merge TARGET)"' in card and str(tmp_path) not in card

    (adapter / "chat_template.jinja").write_text(tiny.CHATML)  # so that it is not merged yet
    target = ["--target", adapter, "--base-model", tiny_target]
    printed = run("convert", tmp_path / "run/draft", tmp_path / "converted", *target)
    assert f'serve "$(draftsmith merge {adapter} --base-model {tiny_target})" --served' in printed


def test_merge_writes_a_folder_and_replaces_none(adapter, tiny_target, tmp_path, run):
    command = ["merge", str(adapter), str(tmp_path / "new/merged"), "--base-model", tiny_target]
    assert run(*command) == f"{command[2]}\n"
    weights = [(tmp_path / name / "model.safetensors").read_bytes() for name in ("new/merged", "whole")]
    assert weights[0] == weights[1]
    with pytest.raises(SystemExit, match="merged already exists"):
        main(command)
    with pytest.raises(SystemExit, match="is a whole model"):
        main(["merge", tiny_target])


@pytest.mark.parametrize(
    ("card", "name"),
    [
        ({"id": "tuned", "root": "org/lora", "parent": "base", "owned_by": "vllm"}, "tuned"),
        ({"id": "tuned", "root": "org/lora", "parent": "base", "owned_by": "sglang"}, "base:tuned"),
        ({"id": "org/lora", "root": f"/cache/{MERGES}/0123", "owned_by": "vllm"}, "org/lora"),
    ],
)
def test_a_running_server_is_asked_for_the_adapter(card, name, tiny_target):
    expected = Expected("org/lora", load_template(TargetSection(model=tiny_target)))
    server = FaultyServer(tiny_target, **card)
    try:
        Server(server.url, expected, 10).complete({"prompt": [1, 2], "max_tokens": 1})
    finally:
        server.close()
    assert server.asked[0]["model"] == name
