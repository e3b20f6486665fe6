"""Each family of target through regeneration, training, export and eval."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM

from draftsmith.evaluate import evaluation, loading
from draftsmith.evaluate.loading import evaluate_files
from draftsmith.evaluate.subject import Subject
from draftsmith.recipe.schema import Recipe, TargetSection
from draftsmith.run.pipeline import train
from draftsmith.target.embedding_and_head import load_embedding_and_head
from tests import tiny
from tests.data.chats import user, write_lines
from tests.families import save_family
from tests.runs import metrics_of
from tests.target.helpers import reference_answer

DEPTH, ANSWER_TOKENS = 3, 13  # the prefill's token, then three whole rounds
ALGORITHMS = {
    "llama": "dflash2",
    "qwen3": "dspark",
    "qwen3_moe": "eagle3",
    "qwen3_5": "dflash",
    "gemma3": "eagle3",
    "gpt_oss": "dspark",
    "deepseek_v3": "eagle3",
}


@pytest.mark.parametrize(("family", "algorithm"), ALGORITHMS.items())
def test_a_learnt_answer_is_accepted_whole_and_any_answer_is_that_of_transformers(
    family, algorithm, tmp_path, monkeypatch
):
    target = save_family(family, tmp_path / "target")
    learnt, unseen = ({"messages": [user(text)]} for text in ("Learn this", "Something new"))
    recipe = Recipe(
        target={"model": target},
        draft={"algorithm": algorithm, "depth": DEPTH, "layers": 1},
        data={"train": write_lines(tmp_path / "train.jsonl", [learnt]), "regenerate": True},
        regenerate={"max_new_tokens": ANSWER_TOKENS},
        loss={"terms": {"ce": 1}, "decay": 1},
        train={"max_steps": 40, "lr": 0.015, "lr_decay": "wsd", "precision": "fp32"},
        output_dir=tmp_path / "run",
    )
    draft = train(recipe)
    exported = json.loads((draft / "config.json").read_text())
    assert not [key for key in exported if any(word in key for word in ("expert", "lora", "linear"))]
    assert metrics_of(recipe.output_dir)[0]["validation"]["target_agreement"] == 1

    trials, run_trials = [], evaluation.run_trials
    monkeypatch.setattr(loading, "run_trials", lambda *parts: trials.extend(run_trials(*parts)) or trials)
    prompts = write_lines(tmp_path / "prompts.jsonl", [learnt, unseen])
    options = evaluation.EvalOptions(max_new_tokens=ANSWER_TOKENS, baseline=False)
    evaluate_files(Subject(recipe.target, str(draft), [prompts]), options)

    reference, tokenizer = AutoModelForCausalLM.from_pretrained(target), tiny.make_tokenizer()
    for row, trial in zip((learnt, unseen), trials, strict=True):
        prompt = tokenizer.apply_chat_template(row["messages"], add_generation_prompt=True)["input_ids"]
        assert trial.speculative.tokens == reference_answer(reference, prompt, ANSWER_TOKENS, [257])
    assert set(trials[0].speculative.accepted) == {DEPTH}
    assert min(trials[1].speculative.accepted) < DEPTH


@torch.no_grad()
def test_a_norm_with_gain_one_plus_w_in_a_mixture_of_experts_gives_the_targets_logits(tmp_path):
    target = save_family("qwen3_5_moe", tmp_path)
    model, before_norm = AutoModelForCausalLM.from_pretrained(target), []
    model.model.norm.register_forward_pre_hook(lambda _, inputs: before_norm.append(inputs[0]))
    logits = model(torch.arange(9)[None]).logits
    ends = load_embedding_and_head(TargetSection(model=target), "cpu")
    torch.testing.assert_close(ends.teacher.logits(ends.norm(before_norm[0])), logits)
