"""What users are told of llama.cpp. tests/engines/test_llama_cpp.py checks it against the real one."""

import json
import logging
import re
import subprocess
from dataclasses import replace

import pytest

from draftsmith.engines.advice import serve_commands
from draftsmith.formats import read_draft, write_draft
from draftsmith.report.identity import identify_draft
from draftsmith.train.job import describe
from tests import tiny
from tests.formats.drafts import make_config, make_tensors
from tests.runs import recipe_with


def words_run_by(command):
    """Each program's arguments, as a shell passes them. `hf download` answers with a folder."""
    show = 'show() { printf "%s\\t" "$@"; echo; }; python() { show "$@"; }; llama-server() { show "$@"; }'
    script = f'{show}; hf() {{ echo "/the cache/$2"; }}; {command}'
    lines = subprocess.run(["bash", "-c", script], capture_output=True, text=True, check=True).stdout
    return [line.split("\t")[:-1] for line in lines.splitlines()]


def test_the_converter_is_given_folders_and_the_server_their_files(target):
    draft, config = "my drafts/it's $HOME", make_config("dspark-fill-in", target, depth=7)
    first, second, server = words_run_by(serve_commands(draft, config, target, "owner/model")["llama.cpp"])
    folder = "/the cache/owner/model"
    assert first[1:] == [folder, "--outfile", "target.gguf"]
    assert second[1:] == [draft, "--target-model-dir", folder, "--outfile", "draft.gguf"]
    assert dict(zip(server[::2], server[1::2], strict=True)) == {
        "-m": "target.gguf",
        "-md": "draft.gguf",
        "--spec-type": "draft-dspark",
        "--spec-draft-n-max": "7",
        "--host": "127.0.0.1",
    }


def test_a_folder_that_looks_like_a_hub_id_is_not_downloaded(target, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "run" / "draft").mkdir(parents=True)
    command = serve_commands("run/draft", make_config("dflash", target), target)["llama.cpp"]
    assert words_run_by(command)[1][1:4] == ["run/draft", "--target-model-dir", target.name]


def said_of_llama_cpp(caplog, recipe):
    caplog.clear()
    with caplog.at_level(logging.INFO, "draftsmith"):
        job = describe(recipe)
    return job, [record for record in caplog.records if "llama.cpp" in record.getMessage()]


@pytest.mark.parametrize(
    "keys",
    [
        "algorithm=eagle3",
        "layers=2 sliding_window=16 aux_layers=[1,2]",
        "algorithm=dflash sample_from_anchor=true vocab_size=64 sliding_window=16",
        "algorithm=dspark markov_head_type=rnn train_head=true",
    ],
)
def test_the_keys_named_before_training_make_the_draft_fit(keys, recipe_file, caplog):
    overrides = [f"draft.{key}" for key in keys.split()]
    job, (record,) = said_of_llama_cpp(caplog, recipe_with(recipe_file, *overrides))
    assert record.levelno == logging.INFO
    assert "llama.cpp" not in serve_commands("draft", job.config, job.target)
    named = re.findall(r"draft\.\w+=\w+", record.getMessage())
    job, records = said_of_llama_cpp(caplog, recipe_with(recipe_file, *overrides, *named))
    assert "llama.cpp" in serve_commands("draft", job.config, job.target) and not records


def test_nothing_is_said_where_keys_would_not_help_or_another_engine_was_chosen(
    recipe_file, target, teacher, tmp_path, caplog
):
    config = replace(make_config("eagle3", target), fc_norm=True)
    write_draft(tmp_path / "start", config, make_tensors(config, teacher), target)
    other = f"target.model={tiny.save_target(tmp_path / 'qwen2', 'qwen2')}"
    for overrides in (
        ["engine.backend=vllm"],
        [f"draft.init_from={tmp_path / 'start'}"],
        [other],
        [other, "draft.norm_output=false"],
    ):
        assert not said_of_llama_cpp(caplog, recipe_with(recipe_file, *overrides))[1]


def test_dspark_whose_anchor_does_not_predict_gives_each_runtime_its_own_count(target, teacher, tmp_path):
    config = make_config("dspark-fill-in", target, depth=7)
    write_draft(tmp_path, config, make_tensors(config, teacher), target)
    keys = json.loads((tmp_path / "config.json").read_text())
    assert (keys["block_size"], keys["dspark_block_size"], keys["dflash_config"]["block_size"]) == (7, 7, 8)
    draft_id = identify_draft(tmp_path)
    # As the first release wrote it, it is the same draft.
    del keys["dspark_block_size"], keys["dflash_config"], keys["input_embedding_scale"]
    (tmp_path / "config.json").write_text(json.dumps(keys))
    assert (read_draft(tmp_path, target).config.depth, identify_draft(tmp_path)) == (7, draft_id)
