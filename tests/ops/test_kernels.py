"""One contract for every attention kernel."""

from functools import partial

import numpy as np
import pytest
import torch
from torch.nn.attention import flex_attention

from draftsmith.ops import attention, flash, kernels
from draftsmith.ops.backend import Backend, KernelChoice
from draftsmith.ops.key_rows import KeyRows
from draftsmith.ops.losses import Objective
from draftsmith.ops.plain import Chunked
from draftsmith.plan.tracing import Ledger, Rehearsal
from draftsmith.token_tree import lay_out
from tests.models import cases
from tests.ops.flash_on_cpu import flash_on_cpu

TORCH_FLASH = partial(flash.torch_flash, Backend())
KERNELS = {
    "blockwise": lambda backend, starts, stops, keys, device: kernels.Blockwise(backend, starts, stops, keys),
    "flex": kernels.Flex,
    "chunked": lambda backend, starts, stops, keys, device: Chunked(starts, stops, keys),
    "torch_flash": lambda backend, starts, stops, keys, device: kernels.Runs(
        starts, stops, keys, device, partial(flash.torch_flash, backend)
    ),
    "flash_attn": lambda backend, starts, stops, keys, device: kernels.Runs(
        starts, stops, keys, device, flash.flash_attn
    ),
}
PRESENT = [(name, "cpu") for name in KERNELS if name != "flash_attn"]
PRESENT += [pytest.param(name, "cuda", marks=pytest.mark.gpu) for name in KERNELS if name != "blockwise"]


@pytest.fixture(autouse=True)
def short_padding(monkeypatch):
    monkeypatch.setattr(kernels.Flex, "MIN_LENGTHS", (512, 256))
    monkeypatch.setattr(Chunked, "MAX_SCORES", 20_000)


@pytest.fixture
def flash_calls():
    with flash_on_cpu() as calls:
        yield calls


def random_ranges(queries, keys):
    random = np.random.default_rng(0)
    stops = np.sort(random.integers(1, keys + 1, queries))
    return np.where(stops > keys // 2, keys // 2, 0), stops


def answer_ranges(window=1000):
    """Eagle3's: two documents, which begin at rows 0 and 70, with answers of one token and of many."""
    stops = np.r_[3:30, 33:34, 40:71, 71:80, 100:141]
    return np.maximum(np.where(stops > 70, 70, 0), stops - window), stops


def tree_ranges(window=10_000, scale=1):
    """Every place of random documents that branch off each other."""
    tree = lay_out(cases.random_tree(np.random.default_rng(0), 7, 40 * scale)[0])[0]
    stops = np.arange(len(tree.paths)) + 1
    return np.maximum(tree.starts.repeat(tree.lengths), stops - window), stops, KeyRows(tree.paths, tree.ends)


RANGES = {  # with the keys, and the width of a head
    "one": (*random_ranges(1, 1), KeyRows.unshared(1), 64),
    "narrow": (*random_ranges(21, 127), KeyRows.unshared(127), 8),
    "random": (*random_ranges(200, 129), KeyRows.unshared(129), 64),
    "answers": (*answer_ranges(), KeyRows.unshared(150), 64),
    "window": (*answer_ranges(window=17), KeyRows.unshared(150), 64),
    "tree": (*tree_ranges(), 16),
    "tree with a window": (*tree_ranges(window=17), 16),
    "self": (*answer_ranges(window=1), KeyRows.unshared(150), 64),
}


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("ranges", RANGES)
@pytest.mark.parametrize(("name", "device"), PRESENT)
def test_output_lse_and_their_gradients(name, device, ranges, flash_calls, monkeypatch):
    # On a CPU, FlexAttention's uncompiled reference stands in for its kernel.
    def check_as_the_kernel_does(*tensors):
        assert all(tensor.shape[-1] >= 16 for tensor in tensors)

    monkeypatch.setattr(flex_attention, "_validate_device", check_as_the_kernel_does)
    starts, stops, keys, width = RANGES[ranges]
    queries, dtype = len(stops), torch.float32 if device == "cpu" else torch.bfloat16
    torch.manual_seed(0)
    shapes = [(queries, 6, width), *[(keys.rows, 2, width)] * 2, (queries, 6, width), (queries, 6)]
    q, k, v, *grads = (torch.randn(shape).to(dtype).double().requires_grad_() for shape in shapes)
    scores = torch.einsum("qhd,khd->qhk", q, k.repeat_interleave(3, 1)) / width**0.5
    visible = torch.zeros(queries, keys.rows, dtype=torch.bool)
    for query, (start, stop) in enumerate(zip(starts, stops, strict=True)):
        visible[query, keys.paths[start:stop]] = True
    scores = scores.masked_fill(~visible[:, None], -torch.inf)
    expected = [
        torch.einsum("qhk,khd->qhd", scores.softmax(-1), v.repeat_interleave(3, 1)),
        scores.logsumexp(-1),
    ]
    expected += torch.autograd.grad(expected, (q, k, v), grads)

    inputs = [tensor.detach().to(device, dtype).requires_grad_() for tensor in (q, k, v)]
    backend = Backend(KernelChoice(compile=device == "cuda"))
    found = flash.find_flash(backend, inputs[0], inputs[2])
    if name == "flash_attn" and not (found and found.func is flash.flash_attn):
        pytest.skip("flash-attn is not installed, or does not take this GPU or width")
    results = list(KERNELS[name](backend, starts, stops, keys, torch.device(device))(*inputs))
    grads = [grad.to(result) for grad, result in zip(grads, results, strict=True)]
    results += torch.autograd.grad(results, inputs, grads)
    for result, reference in zip(results, expected, strict=True):
        assert result.shape == reference.shape
        error = (result.cpu() - reference).abs().max() / reference.abs().max()
        assert error < (1e-5 if device == "cpu" else 0.05)


def test_plain_attention_keeps_no_scores_for_the_backward_pass():
    starts, stops = np.zeros(600, int), np.arange(1, 601)
    inputs, kept = [torch.randn(600, 2, 8, requires_grad=True) for _ in range(3)], {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        Chunked(starts, stops, KeyRows.unshared(600))(*inputs)
    assert sum(kept.values()) == sum(tensor.nbytes for tensor in inputs)


@pytest.mark.parametrize(("window", "copied"), [(1000, 29 + 33 + 70 + 9 + 70), (17, 29 + 17 + 47 + 9 + 57)])
def test_each_answer_is_one_run(window, copied):
    runs = kernels.Runs(*answer_ranges(window), KeyRows.unshared(150), torch.device("cpu"), TORCH_FLASH)
    assert runs.segments.query_edges.diff().tolist() == [27, 1, 31, 9, 41] and len(runs.key_rows) == copied


@pytest.mark.parametrize(("variant", "suits"), [("eagle3", True), ("eagle3-deep", True), ("dflash", False)])
def test_a_draft_that_prefers_flash_matches_its_twin(variant, suits, flash_calls, monkeypatch):
    monkeypatch.setattr(attention, "find_flash", lambda *_: TORCH_FLASH)
    draft, objective = cases.make_draft(variant), Objective({"kl": 1.0}, 0.8)
    batch = cases.make_pack(draft.config)
    draft.set_backend(Backend(KernelChoice(attention=("flash", "blockwise"))))
    result = cases.fast(draft, objective, *batch)
    cases.assert_matches(result, cases.slow(draft, objective, *batch))
    assert bool(flash_calls) == suits


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("variant", ["dflash", "dflash-sliding", "dflash-two-way-window", "eagle3-deep"])
def test_a_draft_on_flex_attention_matches_its_twin(variant, monkeypatch):
    """A block's private keys go through FlexAttention too. Its uncompiled reference stands in."""
    monkeypatch.setattr(flex_attention, "_validate_device", lambda *tensors: None)
    monkeypatch.setattr(kernels.Flex, "MIN_LENGTHS", (128, 128))
    if variant.startswith("dflash"):
        monkeypatch.delattr(attention, "_merge_private")
    draft, objective = cases.make_draft(variant), Objective({"kl": 1.0}, 0.8)
    batch = cases.make_pack(draft.config)
    draft.set_backend(Backend(KernelChoice(attention=("flex",))))
    result = cases.fast(draft, objective, *batch, tile_rows=60)
    cases.assert_matches(result, cases.slow(draft, objective, *batch))


def test_torchs_flash_kernel_is_offered_only_heads_that_it_takes():
    def find(dtype=torch.bfloat16, width=128, value_width=128, softcap=None, as_gpu=True):
        heads = (torch.empty(4, 2, size, dtype=dtype, device="meta") for size in (width, value_width))
        return flash.find_flash(Rehearsal(as_gpu=as_gpu, ledger=Ledger()), *heads, softcap)

    assert find().func is find(torch.float16, 256, 256).func is flash.torch_flash
    refused = [find(torch.float32), find(width=192), find(softcap=50.0), find(as_gpu=False)]
    assert not any([*refused, *(find(width=size, value_width=size) for size in (20, 512))])


@pytest.mark.parametrize("slots", [None, 7])
def test_the_block_mask_covers_what_torch_finds_and_no_partial_block_is_called_full(slots):
    firsts = None if slots is None else np.arange(700) // slots * slots
    private = None if slots is None else np.stack([firsts, firsts + slots])
    ours = kernels.Flex(
        Backend(), *random_ranges(700, 1500), KeyRows.unshared(1500), torch.device("cpu"), private
    ).mask
    theirs = flex_attention.create_block_mask(ours.mask_mod, None, None, 1024, 3072 if slots else 2048, "cpu")

    def blocks(mask, table):
        counts, indices = (getattr(mask, f"{table}_{part}")[0, 0] for part in ("num_blocks", "indices"))
        return [row[:count].tolist() for row, count in zip(indices, counts, strict=True)]

    assert ours.seq_lengths == theirs.seq_lengths and ours.BLOCK_SIZE == theirs.BLOCK_SIZE
    for table in ("kv", "full_kv", "q", "full_q"):  # the backward pass reads the last two
        assert blocks(ours, table) == blocks(theirs, table) and any(blocks(ours, table))


def test_the_block_mask_of_a_tree_is_safe_and_skips_other_branches():
    starts, stops, keys = tree_ranges(scale=12)
    mask = kernels.Flex(Backend(), starts, stops, keys, torch.device("cpu")).mask
    visible = flex_attention.create_mask(mask.mask_mod, None, None, *mask.seq_lengths, "cpu")[0, 0]
    blocks = visible.unflatten(0, (-1, 128)).unflatten(2, (-1, 128))
    is_touched, is_full = blocks.any(3).any(1), blocks.all(3).all(1)
    for row, (count, full) in enumerate(
        zip(mask.full_kv_num_blocks[0, 0], mask.full_kv_indices[0, 0], strict=True)
    ):
        assert is_full[row, full[:count]].all()
    visited = mask.to_dense()[0, 0].bool()
    assert (visited >= is_touched).all()

    # Ten branches of two blocks each, off an opening of two blocks. Each sees the opening and itself.
    tree = lay_out([np.append(np.zeros(257), np.full(255, index + 1)) for index in range(10)])[0]
    stops = np.flatnonzero(tree.positions[tree.paths] >= 256) + 1
    keys = KeyRows(tree.paths, tree.ends)
    mask = kernels.Flex(Backend(), tree.starts.repeat(256), stops, keys, torch.device("cpu")).mask
    assert mask.to_dense()[0, 0, :20].sum(1).tolist() == [3, 4] * 10
