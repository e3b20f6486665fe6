import copy

import pytest
import torch
from torch import nn

from draftsmith.distributed.world import World
from draftsmith.models.linear import ExpertLinear, Linear, Role
from draftsmith.recipe.schema import TrainSection
from draftsmith.train.optimizer import Optimizer, learning_rate, muon_momentum


@pytest.mark.parametrize("kind", ["adamw", "muon"])
def test_updates_equal_torchs_own_with_normalising_clipping_and_a_skipped_step(kind):
    torch.manual_seed(0)
    model = nn.ModuleDict(
        {"layers": nn.Sequential(Linear(24, 16, Role.MUON, bias=True)), "head": nn.Linear(16, 8)}
    )
    reference, start = copy.deepcopy(model), copy.deepcopy(model)
    section = TrainSection(optimizer=kind, weight_decay=0.1, clip=2)
    optimizer = Optimizer(model, torch.float32, section, World(device=torch.device("cpu")))
    adam = {"lr": 0.01, "betas": (0.9, 0.95)}
    gains = {"lr": 0.03} if kind == "muon" else {}
    muon = {"lr": 0.01, "adjust_lr_fn": "match_rms_adamw"}
    references = [
        torch.optim.AdamW([reference.layers[0].bias, reference.head.bias], weight_decay=0, **adam | gains),
        torch.optim.AdamW([reference.head.weight], weight_decay=0.1, **adam),
        torch.optim.Muon([reference.layers[0].weight], weight_decay=0.1, **muon)
        if kind == "muon"
        else torch.optim.AdamW([reference.layers[0].weight], weight_decay=0.1, **adam),
    ]
    for scale, momentum in [(0.01, 0.8008), (10, 0.8016), (torch.nan, None), (0.3, 0.8024)]:
        references[-1].param_groups[0]["momentum"] = momentum
        for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
            theirs.grad = torch.randn_like(theirs) * scale
            ours.grad += 7 * theirs.grad
        norm = optimizer.step(torch.tensor(7.0), 0.01)
        expected = nn.utils.clip_grad_norm_(reference.parameters(), 2)
        torch.testing.assert_close(norm, expected, equal_nan=True)
        for each in references if expected.isfinite() else ():
            each.step()
    for ours, theirs, first in zip(
        model.parameters(), reference.parameters(), start.parameters(), strict=True
    ):
        tolerance = (
            0.03 if kind == "muon" and ours is model.layers[0].weight else 1e-4
        )  # torch's runs in bf16
        assert (ours - theirs).norm() < tolerance * (theirs - first).norm()


@pytest.mark.parametrize("kind", ["adamw", "muon"])
def test_each_expert_is_updated_as_a_matrix_of_its_own_and_muon_leaves_an_idle_one(kind):
    torch.manual_seed(0)
    stacked = nn.ModuleList([ExpertLinear(3, 16, 24, 1.0), nn.RMSNorm(4)])
    apart = nn.ModuleList([*(Linear(16, 24, Role.MUON) for _ in range(3)), nn.RMSNorm(4)])
    experts = stacked[0].weight
    for matrix, each in zip(apart, experts.detach(), strict=False):
        matrix.weight.data.copy_(each)
    section, world = TrainSection(optimizer=kind, weight_decay=0.5), World(device=torch.device("cpu"))
    optimizers = [Optimizer(model, torch.float32, section, world) for model in (stacked, apart)]
    for scales in ([1, 0.01, 5], [1, torch.nan, 1], [2, 1, 0.1], [1, 0, 1]):
        before = experts.detach().clone()
        experts.grad += torch.randn_like(experts) * torch.tensor(scales)[:, None, None]
        for matrix, gradient in zip(apart, experts.grad, strict=False):
            matrix.weight.grad += gradient
        for optimizer in optimizers:
            optimizer.step(torch.tensor(7.0), 0.01)
        for index, scale in enumerate(scales):
            is_idle = kind == "muon" and not scale
            torch.testing.assert_close(experts[index], before[index] if is_idle else apart[index].weight)


def test_muons_momentum_rises_to_its_usual_value():
    assert muon_momentum(torch.tensor([0, 250, 750, 10**6])).tolist() == pytest.approx([0.8, 0.9, 0.95, 0.95])


def test_the_update_of_fc_changes_its_output_alike_however_uneven_its_inputs():
    torch.manual_seed(0)
    inputs, errors, sizes = torch.randn(256, 24), torch.randn(256, 16), torch.logspace(0, 2, 24)

    def change(inputs):
        model = nn.ModuleDict({"fc": Linear(24, 16, Role.FEATURE_PROJECTION, bias=True)})
        section = TrainSection(weight_decay=0, clip=1e9)
        optimizer = Optimizer(model, torch.float32, section, World(device=torch.device("cpu")))
        before = model.fc.weight.detach().clone()
        model.fc.weight.grad += errors.t() @ inputs
        optimizer.step(torch.tensor(1.0), 0.01)
        return (inputs @ (model.fc.weight - before).t()).flatten()

    assert torch.cosine_similarity(change(inputs), change(inputs * sizes), dim=0) > 0.999


def test_updates_too_small_for_bf16_add_up_in_the_masters():
    model = nn.Linear(4, 4, bias=False)
    nn.init.ones_(model.weight)
    optimizer = Optimizer(model, torch.bfloat16, TrainSection(), World(device=torch.device("cpu")))
    for _ in range(100):
        model.weight.grad += 0.01
        optimizer.step(torch.tensor(1.0), 1e-4)
    assert model.weight.dtype == torch.bfloat16
    assert model.weight[0, 0].item() == pytest.approx(0.99, abs=0.002)


@pytest.mark.parametrize(
    ("decay", "expected"),
    [
        ("cosine", [0.1, 1, 1, 0.5, 0.0302, 0.0003]),
        ("linear", [0.1, 1, 1, 0.5, 1 / 9, 1 / 90]),
        ("wsd", [0.1, 1, 1, 1, 0.5, 0.05]),
    ],
)
def test_learning_rates(decay, expected):
    section = TrainSection(lr=2, warmup=0.1, lr_decay=decay)
    rates = [learning_rate(step, 100, section) / 2 for step in (0, 9, 10, 55, 90, 99)]
    assert rates == pytest.approx(expected, abs=1e-4)
