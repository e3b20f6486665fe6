"""What compiled regions meet only in a GPU's training run, traced here without generating code."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

from draftsmith.ops.backend import Backend, KernelChoice
from draftsmith.ops.compiler import alias
from draftsmith.ops.matmul import gradient_buffer


@pytest.fixture(autouse=True)
def tracing(monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))


def compiled(region):
    return partial(Backend(KernelChoice(compile=True)).fused, region)


def test_a_bf16_weight_adds_up_its_gradient_in_float32():
    scale = compiled(lambda states, weight: states * weight)
    weight = torch.nn.Parameter(torch.ones(4, dtype=torch.bfloat16))
    gradient = gradient_buffer(weight)
    for value in (128, 0.5):
        scale(torch.full((2, 4), value, dtype=torch.bfloat16), weight).sum().backward()
    assert gradient.tolist() == [257] * 4  # which bf16 cannot hold


def test_an_alias_hides_a_float32_gradient_and_a_varying_row_count():
    keys = torch.ones(4, 2, dtype=torch.bfloat16, requires_grad=True)
    gradient, backend = gradient_buffer(keys), Backend(KernelChoice(compile=True))
    torch._dynamo.maybe_mark_dynamic(keys, 0)

    def double(heads):
        torch._dynamo.comptime.comptime.assert_static(heads.shape[0])
        return heads * 2

    backend.fused(double, alias(keys), rows_vary=False).sum().backward()
    assert alias(keys).data_ptr() == keys.data_ptr() and (gradient == 2).all()


def test_the_thread_of_a_backward_pass_may_compile_many_variants():
    double = compiled(lambda states: states * 2)
    with ThreadPoolExecutor(1) as thread:
        sums = thread.map(lambda width: double(torch.ones(2, width)).sum().item(), range(2, 12))
    assert list(sums) == [4 * width for width in range(2, 12)]
