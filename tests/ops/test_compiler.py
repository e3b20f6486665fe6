"""What compiled regions meet only in a GPU's training run, traced here without generating code."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

from draftsmith.ops.backend import Backend, KernelChoice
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


def test_the_thread_of_a_backward_pass_may_compile_many_variants():
    double = compiled(lambda states: states * 2)
    with ThreadPoolExecutor(1) as thread:
        sums = thread.map(lambda width: double(torch.ones(2, width)).sum().item(), range(2, 12))
    assert list(sums) == [4 * width for width in range(2, 12)]
