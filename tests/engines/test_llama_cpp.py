"""Real llama.cpp accepts what we measure with every draft that gets its command, and with no other.

It needs `pip install xllamacpp sentencepiece`, and llama.cpp's source in the folder DRAFTSMITH_LLAMA_CPP.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from draftsmith.data.template import load_template
from draftsmith.engines.advice import serve_commands
from draftsmith.evaluate.evaluation import EvalOptions, run_trials
from draftsmith.evaluate.prompts import read_prompts
from draftsmith.formats import load_draft, read_draft, write_draft
from draftsmith.recipe.schema import Recipe, TargetSection
from draftsmith.run.pipeline import train
from draftsmith.target.model import load_target
from tests.engines.test_vllm import BLOCK, write_prompts
from tests.formats.drafts import YARN, make_config, make_tensors

SOURCE = os.environ.get("DRAFTSMITH_LLAMA_CPP")
pytestmark = [pytest.mark.engines, pytest.mark.skipif(not SOURCE, reason="DRAFTSMITH_LLAMA_CPP is not set")]

OPTIONS = EvalOptions(max_new_tokens=32, baseline=False)
PLAIN = {"fc_norm": False, "norm_output": False}
DSPARK = BLOCK | {"markov_rank": 32}
PARTIAL = YARN | {"partial_rotary_factor": 0.5}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 100.0, "factor": 8.0, "original_max_position_embeddings": 32}
LLAMA3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
# Recipe keys. Those under `imported` are of a random checkpoint to start from.
SERVED = {
    "eagle3": PLAIN,
    "eagle3-pruned": PLAIN | {"vocab_size": 40, "aux_layers": [1, 4, 5]},
    "eagle3-norms": {"imported": {"norm_before_fc": True, "norm_before_residual": True, "rope": LLAMA3}},
    "eagle3-embedding": {"imported": {"own_embedding": True, "rope": YARN}},
    "dflash": BLOCK,
    "dflash-own-head": {
        "imported": {"own_head": True, "own_mask_embedding": True, "interleaved_rope": True, "causal": True}
    },
    "dflash-two-way-window": {"imported": {"windows": (8, None), "causal": False, "rope": PARTIAL}},
    "dflash2": {"imported": {}},
    "dflash2-own-head": {"imported": {"own_head": True}},
    "dspark": DSPARK,
    "dspark-fill-in": DSPARK | {"sample_from_anchor": False, "vocab_size": 40},
    "dspark-mask": {"imported": {"own_mask_embedding": True}},
}
NOT_SERVED = {
    "eagle3-default": {},
    "eagle3-norm-output": {"fc_norm": False},
    "eagle3-deep": PLAIN | {"layers": 2},
    "eagle3-sliding": PLAIN | {"sliding_window": 8},
    "eagle3-four-states": PLAIN | {"aux_layers": [1, 2, 4, 5]},
    "eagle3-partial": {"imported": {"rope": PARTIAL}},
    "dflash-anchor-first": BLOCK | {"sample_from_anchor": True},
    "dflash-pruned": BLOCK | {"vocab_size": 40},
    "dflash-sliding": BLOCK | {"sliding_window": [8, None]},
    "dflash-llama3": {"imported": {"rope": LLAMA3}},
    "dflash-bias": {"imported": {"attention_bias": True}},
    "dflash2-narrow": BLOCK,
    "dspark-gated": DSPARK | {"markov_head_type": "gated"},
    "dspark-own-head": DSPARK | {"train_head": True},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("llama-cpp")


@pytest.fixture(scope="module")
def model(target):
    return load_target(TargetSection(model=target.name, dtype="float32"), torch.device("cpu"))


@pytest.fixture(scope="module")
def trained(target, model, folder):
    common = {
        "target": {"model": target.name, "dtype": "float32"},
        "data": {"train": write_prompts(folder / "train.jsonl", 600, seed=0), "regenerate": True},
        "regenerate": {"output": folder / "answers.jsonl", "max_new_tokens": 40},
        "train": {"max_steps": 80, "tokens_per_step": 512, "lr": 5e-3, "precision": "fp32"},
    }
    drafts = {}
    for name, keys in (SERVED | NOT_SERVED).items():
        algorithm, start = name.split("-")[0], folder / f"{name}-start"
        if "imported" in keys:
            config = make_config(algorithm, target, **keys["imported"])
            tensors = make_tensors(config, model.teacher)
            tensors = {key: tensor if "norm" in key else tensor / 5 for key, tensor in tensors.items()}
            if config.own_embedding:
                tensors["embed_tokens.weight"] += model.teacher.embedding
            write_draft(start, config, tensors, target)
            keys = {"init_from": str(start), "train_head": config.own_head}
        section = {"algorithm": algorithm, "depth": 3, **keys}
        drafts[name] = read_draft(train(Recipe(**common, draft=section, output_dir=folder / name)), target)
    return drafts


@pytest.fixture(scope="module")
def trials(trained, target, model, folder):
    template = load_template(TargetSection(model=target.name), None, {})
    prompts = read_prompts([write_prompts(folder / "held-out.jsonl", 12, seed=1)])
    return {
        name: list(run_trials(model, load_draft(draft, model.teacher), template, prompts, OPTIONS))
        for name, draft in trained.items()
    }


@pytest.fixture(scope="module")
def replies(trained, trials, target, folder):
    """None for a draft that llama.cpp refuses."""
    drafts = {
        name: {
            "folder": str(folder / name / "draft"),
            "type": draft.config.serving()["llama.cpp"].method,
            "depth": draft.config.depth,
        }
        for name, draft in trained.items()
    }
    prompts = [trial.prompt for trial in next(iter(trials.values()))]
    jobs = {"prompts": prompts, "length": OPTIONS.max_new_tokens, "drafts": drafts}
    (folder / "jobs.json").write_text(json.dumps(jobs))
    script = Path(__file__).with_name("llama_cpp_decode.py")
    copy = shutil.copytree(target.name, folder / "target")
    (copy / "merges.txt").write_text("a b\n")  # llama.cpp needs one, though it is given tokens
    subprocess.run([sys.executable, script, SOURCE, copy, folder], check=True, timeout=900)
    paths = {name: folder / f"{name}.json" for name in trained}
    return {name: json.loads(path.read_text()) if path.exists() else None for name, path in paths.items()}


def accepted_here(trials):
    """llama.cpp ends a round at the answer's length, where ours counts in full."""
    decoded = [trial.speculative for trial in trials]
    return [min(sum(each.accepted), len(each.tokens) - 1 - len(each.accepted)) for each in decoded]


def accepted_there(replies):
    return replies and [reply["timings"].get("draft_n_accepted") for reply in replies]


@pytest.mark.parametrize("name", SERVED)
def test_llama_cpp_writes_the_targets_text_and_accepts_what_we_measure(
    name, trained, trials, replies, target
):
    assert "llama.cpp" in serve_commands("draft", trained[name].config, target)
    plain, tokenizer = (kind.from_pretrained(target.name) for kind in (AutoModelForCausalLM, AutoTokenizer))
    for trial, reply in zip(trials[name], replies[name], strict=True):
        tokens = plain.generate(torch.tensor([trial.prompt]), max_new_tokens=OPTIONS.max_new_tokens)
        assert reply["choices"][0]["text"] == tokenizer.decode(tokens[0, len(trial.prompt) :])
    assert sum(accepted_here(trials[name])) > 50
    assert accepted_there(replies[name]) == accepted_here(trials[name])


@pytest.mark.parametrize("name", NOT_SERVED)
def test_a_draft_without_a_command_is_refused_or_computed_otherwise(name, trained, trials, replies, target):
    assert "llama.cpp" not in serve_commands("draft", trained[name].config, target)
    assert accepted_there(replies[name]) != accepted_here(trials[name])
