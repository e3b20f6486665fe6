import itertools
from types import SimpleNamespace

import pytest
import torch

from benchmarks.workloads import SEPARATE_ALGORITHMS
from draftsmith.errors import UserError
from draftsmith.evaluate.decode import Verifier, decode
from draftsmith.models.registry import build
from draftsmith.models.resolve import resolve_config
from draftsmith.recipe.schema import DraftSection, TargetSection
from draftsmith.target.model import load_target
from draftsmith.target.sampling import Sampling
from tests import tiny
from tests.families import FAMILIES, save_family
from tests.target.helpers import load_family, random_prompt, reference_answer


def verifier(sampling=None, sample_drafts=False):
    return Verifier(sampling or Sampling(), sample_drafts, torch.Generator().manual_seed(0))


class ScriptedDraft:
    """Knows the text to come, and gets as many tokens of each round right as it is told to."""

    config = SimpleNamespace(aux_layers=(2, 4), depth=3)

    def __init__(self, text, right, drafted=(3,)):
        self.text, self.right, self.drafted = text, itertools.cycle(right), itertools.cycle(drafted)
        self.aux, self.next_tokens = [], []

    def extend(self, context, aux, next_tokens):
        self.aux.append(aux)
        self.next_tokens += next_tokens.tolist()
        return (context or 0) + len(aux)

    def propose(self, context, anchor, draw, min_confidence=0.0):
        assert anchor == self.text[context]
        tokens = torch.tensor([*self.text, 0, 0, 0][context + 1 :][:3])
        if (right := next(self.right)) < 3:
            tokens[right] = (tokens[right] + 1) % 256
        return torch.stack([draw(row) for row in torch.eye(272)[tokens]])[: next(self.drafted)]


@pytest.mark.parametrize("family", FAMILIES)
def test_rejections_leave_the_text_and_the_drafts_context_as_in_plain_decoding(family):
    target, reference = load_family(family)
    prompt = random_prompt(6)
    text = prompt + reference_answer(reference, prompt, 26)
    draft = ScriptedDraft(text, right=[1, 3, 0, 2, 3], drafted=[3, 3, 3, 3, 0])
    result = decode(target, draft, prompt, verifier(), 23, ())
    assert result.tokens == text[6:29]
    assert result.accepted == [1, 3, 0, 2, 0] * 2
    assert result.target_passes == (17 if family == "qwen3_5" else 11)
    states = reference(torch.tensor([text]), output_hidden_states=True).hidden_states
    rows = len(draft.next_tokens)
    assert draft.next_tokens == text[1 : rows + 1]
    expected = torch.cat([states[2], states[4]], -1)[0, :rows]
    torch.testing.assert_close(torch.cat(draft.aux), expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("family", ["llama", "gemma2", "qwen3_5"])
@pytest.mark.parametrize("algorithm", SEPARATE_ALGORITHMS)
def test_every_algorithm_gives_the_targets_greedy_text(algorithm, family):
    target, reference = load_family(family)
    section = DraftSection(algorithm=algorithm, layers=1, depth=3)
    draft = build(resolve_config(section, target.info, tiny.make_tokenizer()), target.teacher)
    prompt = random_prompt(7)
    result = decode(target, draft, prompt, verifier(), 10, ())
    assert result.tokens == reference_answer(reference, prompt, 10)
    assert set(result.drafted) == {3}


def test_the_last_round_counts_in_full_though_the_answer_ends_within_it():
    target, reference = load_family("qwen3")
    prompt = random_prompt(6)
    answer = reference_answer(reference, prompt, 12)
    assert answer[6] not in answer[:6]
    for limit, stop_ids in ((7, ()), (12, answer[6:7])):
        result = decode(
            target, ScriptedDraft(prompt + answer, right=[3]), prompt, verifier(), limit, stop_ids
        )
        assert (result.tokens, result.accepted) == (answer[:7], [3, 3])


def test_a_target_that_forgets_its_state_when_given_several_tokens_is_refused(tmp_path):
    target = load_target(TargetSection(model=save_family("qwen3_5", tmp_path)), "cpu")

    def forget(module, args, kwargs):
        cache = kwargs.get("cache") or kwargs.get("past_key_values")
        if cache is not None and kwargs["input_ids"].shape[1] > 1:
            cache.layers[0] = target.new_cache().layers[0]

    target.decoder.register_forward_pre_hook(forget, with_kwargs=True)
    with pytest.raises(UserError, match="several tokens"):
        decode(target, ScriptedDraft([0] * 9, [3]), [0, 0], verifier(), 4, ())


def test_drafts_stop_at_the_targets_last_position():
    target, reference = load_family("gpt2")
    prompt = random_prompt(2045)
    answer = reference_answer(reference, prompt, 3)
    assert decode(target, ScriptedDraft(prompt + answer, [3]), prompt, verifier(), 50, ()).tokens == answer


@pytest.mark.parametrize("sample_drafts", [False, True])
@pytest.mark.parametrize("top_k", [None, 3])
def test_sampled_text_has_the_targets_distribution(sample_drafts, top_k):
    """Target and draft are Markov chains that disagree, so the true odds of three tokens are known."""
    p = torch.tensor([[1, 2, 3, 4], [5, 1, 2, 3], [3, 4, 1, 2], [2, 6, 3, 1]]).float()
    q = torch.tensor([[5, 1, 3, 0], [1, 2, 6, 0], [2, 5, 3, 0], [6, 2, 1, 0]]).float()
    judge = verifier(Sampling(0.8, top_k), sample_drafts)
    counts = torch.zeros(4, 4, 4)
    for _ in range(2000):
        text = [0]
        while len(text) < 4:
            first = judge.draw(q[text[-1]].log())
            drafts = torch.stack([first, judge.draw(q[first].log())])
            text += judge.verify(p[[text[-1], *drafts.tolist()]].log(), drafts).tolist()
        counts[tuple(text[1:4])] += 1
    odds = (p * (p > 1) if top_k else p) ** (1 / 0.8)
    odds /= odds.sum(1, keepdim=True)
    expected = 2000 * odds[0, :, None, None] * odds[:, :, None] * odds[None]
    possible = expected > 0
    assert counts[~possible].sum() == 0
    freedom = possible.sum() - 1
    chi_square = ((counts - expected) ** 2 / expected)[possible].sum()
    assert chi_square < freedom + 4 * (2 * freedom) ** 0.5
