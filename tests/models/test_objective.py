"""Alignment, isolation and metrics, each on a case small enough to work out by hand."""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from draftsmith.data.pack import Pack
from draftsmith.distributed.group import ALONE
from draftsmith.features.source import HiddenStates
from draftsmith.ops.backend import Backend, KernelChoice
from draftsmith.ops.device import argmax
from draftsmith.ops.losses import Objective, score_logits, teacher_distribution
from draftsmith.train.scoring import Scorer, Totals
from tests.models import cases

CE = Objective({"ce": 1.0}, decay=0.5)


def test_draft_j_predicts_token_a_plus_j_plus_1_and_stops_at_the_answers_end():
    draft = cases.make_draft("dflash")
    masks = [np.array([0, 0, 1, 1, 1, 0, 1, 1]), np.ones(3)]
    plan = cases.plan_of(draft, Pack.of([0, 1], [np.arange(8), 20 + np.arange(3)], masks))
    (tile,) = plan.tiles

    def alive(values):
        return [row[kept].tolist() for row, kept in zip(values, tile.alive, strict=True)]

    assert alive(tile.labels) == [[3, 4], [4], [7], [22]]
    assert alive(tile.tokens[tile.row_of]) == [[2, 3], [3], [6], [21]]
    assert alive(torch.from_numpy(plan.final_rows)[tile.final_indices[tile.row_of]]) == [
        [2, 3],
        [3],
        [6],
        [9],
    ]


@pytest.mark.parametrize("variant", ["eagle3", "dflash", "dflash2"])
@torch.no_grad()
def test_a_round_ignores_states_from_its_anchor_on_and_other_rounds(variant):
    draft = cases.make_draft(variant, depth=7)
    pack, features = cases.make_pack(draft.config, ["1" * 24])
    alone = cases.training_states(draft, pack, features, [10])[0]
    features.aux[10:] += 1
    first, second = cases.training_states(draft, pack, features, [10, 12])[0]
    torch.testing.assert_close(first, alone[0])
    features.aux[11] += 1
    assert not torch.allclose(second, cases.training_states(draft, pack, features, [10, 12])[0][1])


def scripted_totals(guesses, labels, teacher_choices=None):
    """One round of a draft that keeps the ids below 20 and guesses as told."""
    draft = cases.make_draft("eagle3-pruned", depth=3)
    draft.d2t.zero_()
    draft.logits = lambda hidden, previous: torch.eye(20)[guesses][None] + 0 * hidden[..., :1]
    draft.teacher.head.copy_(torch.eye(cases.VOCAB, cases.WIDTH))
    pack = Pack.of([0], [np.array([0, 0, *labels])], [np.ones(5)])
    features = HiddenStates(
        torch.randn(5, cases.WIDTH), torch.eye(cases.WIDTH)[[0, *(teacher_choices or labels), 0]]
    )
    totals, plan = Totals.zeros(3, torch.device("cpu")), cases.plan_of(draft, pack, anchors=[1])
    with torch.set_grad_enabled(teacher_choices is None):
        Scorer(draft, CE, ALONE).score(plan, cases.rows_for(plan, features), totals)
    return totals


def test_right_wrong_right_is_one_accepted_draft_and_the_first_weighs_most():
    totals = scripted_totals([4, 9, 6], [4, 5, 6])
    assert totals.accepted.tolist() == [1, 0, 0] and totals.rounds == 1 and totals.weight == 1 + 0.5 + 0.25


def test_a_token_outside_the_drafts_vocabulary_is_a_miss():
    assert scripted_totals([4, 0, 6], [4, 25, 6]).accepted.tolist() == [1, 0, 0]
    validated = scripted_totals([7, 5, 0], [4, 5, 0], teacher_choices=[7, 5, 25])
    assert validated.accepted.tolist() == [1, 1, 0] and validated.agreed == 0


def test_the_confidence_loss_reaches_neither_its_label_nor_the_markov_bias():
    draft = cases.make_draft("dspark")
    _, gradients = cases.fast(draft, Objective({"ce": 0.0}, decay=1), *cases.make_pack(draft.config))
    assert [name for name, gradient in gradients.items() if not gradient.any()] == [
        "markov_head.markov_w2.weight"
    ]


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_draft_near_its_teacher_gets_an_accurate_gradient_from_bf16_logits(is_compiled):
    torch.manual_seed(0)
    teacher = (torch.randn(4, 4096) * 3).bfloat16()
    logits = (teacher + 0.05 * torch.randn(4, 4096)).bfloat16()
    rows, objective = torch.arange(4)[None], Objective({"kl": 1.0}, decay=1)
    backend = Backend(KernelChoice(compile=is_compiled))
    with torch.compiler.set_stance(force_backend="aot_eager"):
        distribution = teacher_distribution(backend, teacher, None)
        scores, gradient = score_logits(
            backend, logits[None], rows, rows >= 0, rows, distribution, objective, False
        )
    assert distribution.table.dtype == (torch.bfloat16 if is_compiled else torch.float32)
    log_p, log_q = teacher.double().log_softmax(-1), logits.double().log_softmax(-1)
    assert (scores.loss[0] - (log_p.exp() * (log_p - log_q)).sum(-1)).abs().max() < 5e-5
    expected = logits.double().softmax(-1) - teacher.double().softmax(-1)
    assert (gradient[0] - expected).norm() < 0.005 * expected.norm()


def test_the_fast_argmax_takes_the_first_of_equals():
    logits = torch.randint(200, (3, 5, 1024), generator=torch.Generator().manual_seed(0)).bfloat16()
    assert torch.equal(argmax(logits), logits.argmax(-1))


class Watch(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.largest, self.operations = 0, set()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        self.operations.add(operation.overloadpacket.__name__)
        self.largest = max([self.largest, *(t.numel() for t in tree_leaves(result) if torch.is_tensor(t))])
        return result


@pytest.mark.parametrize("variant", ["eagle3-pruned", "dspark", "dflash2"])
def test_no_tensor_outgrows_the_features_and_no_value_is_read_back(variant):
    draft = cases.make_draft(variant, aux_layers=(1, 3, 5))
    pack, features = cases.make_pack(draft.config, ["0" * 10 + "1" * 190] * 4)
    plan, scorer = cases.plan_of(draft, pack, tile_rows=400), Scorer(draft, Objective({"kl": 1}, 0.8), ALONE)
    features, totals = cases.rows_for(plan, features), Totals.zeros(4, torch.device("cpu"))
    with Watch() as watch:
        scorer.score(plan, features, totals)
    assert watch.largest <= features.aux.numel() < 800 * 4 * cases.VOCAB
    assert "addmm_" in watch.operations  # it saw the backward pass
    assert not watch.operations & {"_local_scalar_dense", "nonzero", "masked_select", "_unique2", "equal"}
