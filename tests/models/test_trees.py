"""Samples that share rows have the loss and gradients of the float64 twin, which takes each by itself."""

import numpy as np
import pytest
import torch
from torch.nn.attention import flex_attention

from draftsmith.data.pack import Pack
from draftsmith.features.source import HiddenStates
from draftsmith.ops import kernels
from draftsmith.ops.backend import Backend, KernelChoice
from draftsmith.ops.losses import Objective
from tests.models import cases

OBJECTIVE = Objective({"kl": 1.0, "ce": 0.3}, 0.8)


def unshared(draft, tokens, masks):
    """Laid end to end, with states worked out for each document."""
    states = torch.cat([cases.prefix_states(each, draft.config.input_states) for each in tokens])
    lengths, flat = np.array(list(map(len, tokens))), np.concatenate(tokens)
    pack = Pack(lengths, flat, None, np.arange(len(flat)), None, None, np.concatenate(masks))
    return cases.slow(draft, OBJECTIVE, pack, HiddenStates(states[:, :-1].flatten(1), states[:, -1]))


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize(("seed", "variant"), list(enumerate(cases.VARIANTS)))
def test_a_random_tree_matches_the_twin_on_every_kernel(seed, variant, monkeypatch):
    monkeypatch.setattr(flex_attention, "_validate_device", lambda *tensors: None)
    monkeypatch.setattr(kernels.Flex, "MIN_LENGTHS", (128, 128))
    draft, (tokens, masks) = cases.make_draft(variant), cases.random_tree(np.random.default_rng(seed), 6)
    pack, expected = Pack.of(range(6), tokens, masks), unshared(draft, tokens, masks)
    assert len(pack.tokens) < 0.75 * pack.lengths.sum()
    features = cases.features_of(pack, draft.config.input_states)
    for attention in (("blockwise",), ("flex",), ()):
        draft.set_backend(Backend(KernelChoice(attention=attention)))
        cases.assert_matches(
            cases.fast(draft, OBJECTIVE, pack, features, tile_rows=90, chunk_rows=40), expected
        )


@pytest.mark.parametrize(("spoiled", "kept"), [(100, [1, 2]), (80, [2])])
def test_a_row_that_is_not_finite_costs_only_the_samples_that_have_it(spoiled, kept):
    draft, trunk = cases.make_draft("eagle3"), np.random.default_rng(0).integers(40, size=110)
    tokens = [trunk, np.append(trunk[:90], [41] * 5), np.append(trunk[:70], [42] * 5)]
    masks = [np.arange(len(each))[::-1] < 8 for each in tokens]
    pack = Pack.of(range(3), tokens, masks)
    features = cases.features_of(pack, 3)
    features.aux[spoiled, 1] = torch.inf
    result = cases.fast(draft, OBJECTIVE, pack, features)
    assert result[0].skipped == 3 - len(kept)
    cases.assert_matches(result, unshared(draft, [tokens[i] for i in kept], [masks[i] for i in kept]))
