"""Drafts that other trainers build and save give those trainers' logits here."""

import functools

import pytest
import torch

from draftsmith.formats import load_draft, read_draft
from tests.formats.drafts import drafted_logits, make_teacher

pytestmark = pytest.mark.engines

ANCHOR = 20
SHARED = ["eagle3", "dflash", "dspark", "dspark-gated", "dspark-rnn"]
CASES = {
    "speculators": [*SHARED, "eagle3-qwen3", "dflash-sliding", "dflash2"],
    "specforge": [*SHARED, "eagle3-norms"],
}


@pytest.fixture(scope="module")
def inputs(target):
    torch.manual_seed(0)
    teacher = make_teacher(target)
    return {
        "aux": torch.randn(32, 3 * target.hidden_size),
        "tokens": torch.randint(256, (32,)),
        "anchor": ANCHOR,
        "embedding": teacher.embedding,
        "head": teacher.head,
    }


@pytest.fixture(scope="module")
def saved_by(inputs, run_in, tmp_path_factory):
    @functools.cache
    def save(peer):
        folder = tmp_path_factory.mktemp(peer)
        torch.save(inputs, folder / "inputs.pt")
        run_in("peers", "peer_drafts.py", peer, folder)
        return folder

    return save


@pytest.mark.parametrize(("peer", "case"), [(peer, case) for peer in CASES for case in CASES[peer]])
def test_logits_equal_the_peers(peer, case, saved_by, inputs, target):
    draft = load_draft(read_draft(str(saved_by(peer) / case), target), make_teacher(target))
    assert (draft.config.algorithm, draft.config.aux_layers) == (case.split("-")[0], (1, 3, 4))
    assert not draft.config.own_embedding
    expected = torch.load(saved_by(peer) / f"{case}.pt", weights_only=True)
    found = drafted_logits(draft, inputs["aux"], inputs["tokens"], ANCHOR)
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-4)
