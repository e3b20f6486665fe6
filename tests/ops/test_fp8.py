import pytest
import torch

from draftsmith.ops import fp8
from draftsmith.ops.backend import Backend
from draftsmith.ops.losses import Objective
from draftsmith.ops.matmul import project
from tests.models import cases


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_products_and_gradients_are_close_to_exact_but_not_equal(device):
    torch.manual_seed(0)
    inputs, weight, grad = (
        torch.randn(shape, device=device).bfloat16() for shape in [(37, 32), (48, 64), (37, 48)]
    )
    backend = Backend(fp8_copies={weight.requires_grad_(): {}})
    (output,) = project(backend, inputs.requires_grad_(), [weight], slice(32, None))
    output.backward(grad * 1e-6)
    x, w, g = inputs.double(), weight.double()[:, 32:], grad.double() * 1e-6
    for result, exact in [(output, x @ w.T), (inputs.grad, g @ w), (weight.grad[:, 32:], g.T @ x)]:
        assert 0.01 < (result - exact).norm() / exact.norm() < 0.1
    assert not weight.grad[:, :32].any()
    with torch.no_grad():  # validation judges the weights that will be exported
        assert torch.equal(project(backend, inputs, [weight], slice(32, None))[0], inputs @ weight[:, 32:].T)


def test_small_probabilities_survive_in_the_heads_gradient():
    gradient = torch.full((1, 151936), 1e-7).bfloat16()
    gradient[0, 0] = -1
    codes = fp8.quantise(Backend(), gradient, torch.float8_e5m2)
    assert (codes.rows[0, 1:].float() * codes.scale).mean().item() == pytest.approx(1e-7, rel=0.13)


def test_the_meter_agrees_with_torchs_count_of_matrix_products():
    from torch.utils.flop_counter import FlopCounterMode

    draft = cases.make_draft("dflash")
    batch = cases.make_pack(draft.config, ["0111"])
    with FlopCounterMode(display=False, custom_mapping={torch.ops.aten.addmm_: _addmm_operations}) as counter:
        cases.fast(draft, Objective({"ce": 1.0}, 0.8), *batch)
    counts = counter.get_flop_counts()["Global"]
    attention = 12 * 2 * 5 * (1 + 2) * 4 * 16  # layers, slots, keys before the two anchors, heads, width
    assert draft.backend.flops == counts[torch.ops.aten.mm] + counts[torch.ops.aten.addmm_] + attention


def _addmm_operations(total, left, right, **_):
    return 2 * left[0] * left[1] * right[1]
