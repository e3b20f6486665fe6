"""Drafts trained here, served by real vLLM: the same text as the target, and the acceptance we measure."""

import json
import random
import string
from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM

from draftsmith.data.template import load_template
from draftsmith.evaluate.evaluation import EvalOptions, run_trials, summarise
from draftsmith.evaluate.prompts import read_prompts
from draftsmith.formats import load_draft, read_draft, write_draft
from draftsmith.recipe.schema import Recipe, TargetSection
from draftsmith.run.pipeline import train
from draftsmith.target.model import load_target
from tests.formats.drafts import YARN, make_config, make_tensors

pytestmark = pytest.mark.engines

OPTIONS = EvalOptions(max_new_tokens=32, baseline=False)
BLOCK = {"layers": 2, "aux_layers": [1, 4]}
DRAFTS = {
    "eagle3": {"aux_layers": [1, 2, 4, 5], "vocab_size": 40},
    "eagle3-deep": {
        "layers": 2,
        "sliding_window": 8,
        "fc_norm": False,
        "norm_output": False,
        "train_head": False,
    },
    "dflash": BLOCK,
    "dflash-sliding": BLOCK | {"sliding_window": [8, None], "sample_from_anchor": True, "vocab_size": 40},
    "dflash2": BLOCK,
    "dspark": BLOCK | {"markov_rank": 32},
    "dspark-fill-in": BLOCK | {"markov_rank": 32, "sample_from_anchor": False, "vocab_size": 40},
}
# What only an imported draft can have. These start from a random checkpoint.
IMPORTED = {
    "eagle3-qwen3": {"norm_before_fc": True, "rope": YARN | {"partial_rotary_factor": 0.5}},
    "dflash-own-head": {"attention_bias": True, "rope": YARN},
}


def write_checkpoint(folder, name, target):
    config = make_config(name, target, **IMPORTED[name])
    teacher = load_target(TargetSection(model=target.name), torch.device("cpu")).teacher
    tensors = make_tensors(config, teacher)
    tensors = {key: tensor if "norm" in key else tensor / 5 for key, tensor in tensors.items()}
    if config.own_embedding:
        tensors["embed_tokens.weight"] += teacher.embedding
    write_draft(folder, config, tensors, target)
    return str(folder)


def write_prompts(path, count, seed):
    draw = random.Random(seed)
    texts = ["".join(draw.choices(string.ascii_lowercase, k=draw.randint(2, 12))) for _ in range(count)]
    path.write_text("".join(json.dumps({"turns": [text]}) + "\n" for text in texts))
    return str(path)


def counts(result):
    return result["rounds"], [round(share * result["rounds"]) for share in result["acceptance_per_position"]]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("vllm")


@pytest.fixture(scope="module")
def trained(target, folder):
    common = {
        "target": {"model": target.name, "dtype": "float32"},
        "data": {"train": write_prompts(folder / "train.jsonl", 600, seed=0), "regenerate": True},
        "regenerate": {"output": folder / "answers.jsonl", "max_new_tokens": 40},
        "train": {"max_steps": 150, "tokens_per_step": 512, "lr": 5e-3, "precision": "fp32"},
    }
    drafts = {name: {"algorithm": name.split("-")[0], "depth": 3, **keys} for name, keys in DRAFTS.items()}
    for name in IMPORTED:
        drafts[name] = {
            "init_from": write_checkpoint(folder / f"{name}-start", name, target),
            "depth": 3,
            "train_head": True,
        }
    return {
        name: str(train(Recipe(**common, draft=drafts[name], output_dir=folder / name))) for name in drafts
    }


@pytest.fixture(scope="module")
def decode_here(target, folder):
    section = TargetSection(model=target.name, dtype="float32")
    model, template = load_target(section, torch.device("cpu")), load_template(section, None, {})
    prompts = read_prompts([write_prompts(folder / "held-out.jsonl", 12, seed=1)])

    def decode(source, **changes):
        draft = load_draft(read_draft(source, target), model.teacher)
        draft.config = replace(draft.config, **changes)
        trials = list(run_trials(model, draft, template, prompts, OPTIONS))
        return [trial.prompt for trial in trials], summarise(trials, draft.config.depth, OPTIONS)

    return decode


@pytest.fixture(scope="module")
def prompts(trained, decode_here):
    return decode_here(trained["eagle3"])[0]


@pytest.fixture(scope="module")
def served(trained, prompts, target, folder, run_in):
    (folder / "ids.json").write_text(json.dumps(prompts))
    options = {"target": target.name, "prompts": folder / "ids.json", "out": folder / "served.json"}
    options |= {"max-tokens": OPTIONS.max_new_tokens, "cache-mib": 64}
    run_in(
        "vllm", "vllm_decode.py", *(f"--{key}={value}" for key, value in options.items()), *trained.values()
    )
    return json.loads((folder / "served.json").read_text())


@pytest.fixture(scope="module")
def greedy_text(prompts, target):
    model = AutoModelForCausalLM.from_pretrained(target.name)
    options = {"max_new_tokens": OPTIONS.max_new_tokens, "do_sample": False}
    return [model.generate(torch.tensor([ids]), **options)[0, len(ids) :].tolist() for ids in prompts]


@pytest.mark.parametrize("name", [*DRAFTS, *IMPORTED])
def test_vllm_accepts_as_much_as_we_measure(name, trained, served, decode_here, greedy_text):
    ours, theirs = decode_here(trained[name])[1], served[trained[name]]
    print(f"{name}: {ours['acceptance_length']:.3f} here, {theirs['acceptance_length']:.3f} in vLLM")
    assert theirs["tokens"] == greedy_text
    assert 1.3 < ours["acceptance_length"] < 3.6  # of 4: a perfect draft would hide small faults
    assert theirs["acceptance_length"] == pytest.approx(ours["acceptance_length"], rel=0.02)
    assert counts(ours) == (theirs["drafts"], theirs["accepted_tokens_per_pos"])


@pytest.mark.parametrize(("name", "wrong_layers"), [("eagle3", (2, 3, 4, 5)), ("dflash", (2, 5))])
def test_the_comparison_would_notice_layers_off_by_one(name, wrong_layers, trained, served, decode_here):
    wrong, theirs = decode_here(trained[name], aux_layers=wrong_layers)[1], served[trained[name]]
    assert counts(wrong) != (theirs["drafts"], theirs["accepted_tokens_per_pos"])
