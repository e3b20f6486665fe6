"""One contract for every attention kernel."""

import numpy as np
import pytest
import torch
from torch.nn.attention import flex_attention

from draftsmith.models import kernels
from draftsmith.models.compiler import set_compilation

ON_GPU = [pytest.param(name, "cuda", marks=pytest.mark.gpu) for name in ("Flex", "Dense")]


@pytest.fixture(autouse=True)
def short_padding(monkeypatch):
    monkeypatch.setattr(kernels.Flex, "LEAST_LENGTHS", (512, 256))


def random_ranges(queries, keys):
    random = np.random.default_rng(0)
    stops = np.sort(random.integers(1, keys + 1, queries))
    return np.where(stops > keys // 2, keys // 2, 0), stops


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize(("queries", "keys", "width"), [(1, 1, 32), (21, 127, 8), (400, 129, 32)])
@pytest.mark.parametrize(
    ("name", "device"), [("Blockwise", "cpu"), ("Flex", "cpu"), ("Dense", "cpu"), *ON_GPU]
)
def test_output_lse_and_their_gradients(name, device, queries, keys, width, monkeypatch):
    # On a CPU, FlexAttention's uncompiled reference stands in for its kernel.
    def check_as_the_kernel_does(*tensors):
        assert all(tensor.shape[-1] >= 16 for tensor in tensors)

    monkeypatch.setattr(flex_attention, "_validate_device", check_as_the_kernel_does)
    starts, stops = random_ranges(queries, keys)
    torch.manual_seed(0)
    shapes = [(queries, 6, width), (keys, 2, width), (keys, 2, width), (queries, 6, width), (queries, 6)]
    q, k, v, *grads = (torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes)
    scores = torch.einsum("qhd,khd->qhk", q, k.repeat_interleave(3, 1)) / width**0.5
    visible = torch.from_numpy((np.arange(keys) >= starts[:, None]) & (np.arange(keys) < stops[:, None]))
    scores = scores.masked_fill(~visible[:, None], -torch.inf)
    expected = [
        torch.einsum("qhk,khd->qhd", scores.softmax(-1), v.repeat_interleave(3, 1)),
        scores.logsumexp(-1),
    ]
    expected += torch.autograd.grad(expected, (q, k, v), grads)

    where = () if name == "Blockwise" else (keys, torch.device(device))
    inputs = [tensor.detach().float().to(device).requires_grad_() for tensor in (q, k, v)]
    set_compilation(device == "cuda")
    try:
        results = list(getattr(kernels, name)(starts, stops, *where)(*inputs))
        results += torch.autograd.grad(results, inputs, [grad.float().to(device) for grad in grads])
    finally:
        set_compilation(False)
    for result, reference in zip(results, expected, strict=True):
        torch.testing.assert_close(
            result.cpu().double(), reference, rtol=1e-3, atol=1e-4 if device == "cpu" else 1e-2
        )


def test_the_block_mask_covers_what_torch_finds_and_no_partial_block_is_called_full():
    ours = kernels.Flex(*random_ranges(700, 1500), 1500, torch.device("cpu")).mask
    theirs = flex_attention.create_block_mask(ours.mask_mod, None, None, 1024, 2048, "cpu")

    def full_blocks(mask):
        rows = zip(mask.full_kv_indices[0, 0], mask.full_kv_num_blocks[0, 0], strict=True)
        return [indices[:count].tolist() for indices, count in rows]

    assert ours.seq_lengths == theirs.seq_lengths and torch.equal(ours.to_dense(), theirs.to_dense())
    assert full_blocks(ours) == full_blocks(theirs) and any(full_blocks(ours))
