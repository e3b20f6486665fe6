import random

import pytest
import torch
from transformers import AutoModelForCausalLM, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from draftsmith.recipe.schema import TargetSection
from draftsmith.target.generate import GenerationRequest, generate
from draftsmith.target.model import load_target
from draftsmith.target.sampling import Sampling, sample
from tests import tiny
from tests.families import FAMILIES
from tests.target.helpers import load_family, random_prompt, reference_answer


@pytest.mark.parametrize("family", FAMILIES)
def test_batched_answers_equal_transformers_one_by_one(family):
    target, reference = load_family(family)
    sizes = [(3, 2), (5, 14), (12, 1), (20, 3), (26, 9), (27, 2), (28, 4), (29, 2), (31, 5)]
    requests = [GenerationRequest(random_prompt(length), limit) for length, limit in sizes]
    stop_ids = reference_answer(reference, requests[4].prompt, 6)[-1:]
    answered = list(generate(target, list(requests), Sampling(), stop_ids, batch_size=8))
    assert sorted(map(id, answered)) == sorted(map(id, requests))
    for request in requests:
        assert request.answer == reference_answer(reference, request.prompt, request.max_new_tokens, stop_ids)


@pytest.mark.parametrize("family", ["gemma2", "qwen3_5"])
def test_prefill_in_chunks_changes_nothing(family, monkeypatch):
    monkeypatch.setattr("draftsmith.target.generate.PREFILL_TOKENS", {"cpu": 1})
    target, reference = load_family(family)
    requests = [GenerationRequest(random_prompt(length), 4) for length in (3, 30, 49)]
    for request in generate(target, requests, Sampling(), (), batch_size=8):
        assert request.answer == reference_answer(reference, request.prompt, 4)


def test_a_purely_recurrent_target_is_batched_too(tmp_path):
    folder = str(tiny.save_target(tmp_path, "mamba"))
    target = load_target(TargetSection(model=folder), "cpu")
    requests = [GenerationRequest(random_prompt(length), 6) for length in (12, 26)]
    for request in generate(target, requests, Sampling(), (), batch_size=8):
        reference = AutoModelForCausalLM.from_pretrained(folder)
        assert request.answer == reference_answer(reference, request.prompt, 6)


def test_sampled_answers_follow_their_seed_and_the_cache_keeps_to_its_budget():
    target, _ = load_family("llama")
    held = []

    def answers(**limits):
        requests = [GenerationRequest(random_prompt(9), 60, random.Random(seed)) for seed in range(3)]
        list(generate(target, list(requests), Sampling(temperature=1.0), (), batch_size=8, **limits))
        return [request.answer for request in requests]

    together = answers()
    with target.decoder.register_forward_pre_hook(
        lambda module, args, kwargs: held.append(kwargs["attention_mask"].shape), with_kwargs=True
    ):
        assert answers(cache_tokens=100) == together
    assert max(rows * columns for rows, columns in held) == 100
    assert len(set(map(tuple, together))) == 3


@pytest.mark.parametrize(("top_k", "top_p"), [(None, 1.0), (5, 1.0), (None, 0.7), (9, 0.8), (999, 0.01)])
def test_probabilities_equal_those_of_transformers(top_k, top_p):
    logits = 2 * torch.randn(6, 50, generator=torch.Generator().manual_seed(0))
    expected = logits
    for warper in (TemperatureLogitsWarper(0.7), TopKLogitsWarper(top_k or 50), TopPLogitsWarper(top_p)):
        expected = warper(None, expected)
    torch.testing.assert_close(Sampling(0.7, top_k, top_p).probabilities(logits), expected.softmax(-1))


def test_a_token_without_weight_is_never_drawn():
    weights = torch.tensor([0.0, 1.0, 0.0, 3.0, 0.0]).expand(4, -1)
    uniform = torch.tensor([0, 0.7, 0.75, 1 - 2**-53], dtype=torch.float64)
    assert sample(weights, uniform).tolist() == [3, 3, 1, 1]
