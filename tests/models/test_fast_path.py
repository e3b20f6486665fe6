"""The fast path against its twin."""

from dataclasses import replace

import pytest
import torch

from draftsmith.models.resolve import resolve_objective
from draftsmith.ops.backend import Backend, KernelChoice
from draftsmith.ops.losses import Objective
from draftsmith.recipe.schema import LossSection, TrainSection
from tests.models import cases

EVERY_TERM = {"ce": 0.3, "kl": 0.5, "tv": 0.7, "l1": 0.2, "lk_log": 0.4, "lk_hybrid": 0.6}


@pytest.mark.parametrize("variant", cases.VARIANTS)
def test_loss_and_every_gradient_match_for_any_tile_size(variant):
    draft = cases.make_draft(variant)
    objective = resolve_objective(LossSection(), draft.config.algorithm)
    batch = cases.make_pack(draft.config)
    reference = cases.slow(draft, objective, *batch)
    for tile_rows, chunk_rows in [(1000, 1000), (1, 1), (28, 12), (1000, 20)]:
        result = cases.fast(draft, objective, *batch, tile_rows=tile_rows, chunk_rows=chunk_rows)
        cases.assert_matches(result, reference)


@pytest.mark.parametrize("variant", ["eagle3-pruned", "dflash"])
@pytest.mark.parametrize("terms", [*({name: 1.0} for name in EVERY_TERM), EVERY_TERM], ids="+".join)
def test_each_loss_matches(variant, terms):
    draft = cases.make_draft(variant)
    batch, objective = cases.make_pack(draft.config, cases.MASKS[:2]), Objective(terms, decay=0.7)
    cases.assert_matches(cases.fast(draft, objective, *batch), cases.slow(draft, objective, *batch))


@pytest.mark.parametrize("variant", ["eagle3-pruned", "dflash", "dspark", "dflash2"])
def test_dpace_weights_match(variant):
    draft = cases.make_draft(variant)
    objective = Objective(EVERY_TERM, decay=1, dpace_floor=0.3, extra_weight=0.5)
    batch = cases.make_pack(draft.config, cases.MASKS[:2])
    cases.assert_matches(
        cases.fast(draft, objective, *batch, chunk_rows=8), cases.slow(draft, objective, *batch)
    )


def test_a_document_longer_than_an_attention_block_matches():
    draft = cases.make_draft("eagle3-deep", windows=(150, None), depth=2)
    batch, objective = (
        cases.make_pack(draft.config, ["0" * 30 + "1" * 220, "0111"]),
        Objective({"ce": 1}, 0.8),
    )
    cases.assert_matches(cases.fast(draft, objective, *batch), cases.slow(draft, objective, *batch))


@pytest.mark.parametrize("variant", ["eagle3", "dspark"])
def test_bf16_adds_up_gradients_in_float32_and_stays_close(variant):
    draft = cases.make_draft(variant).bfloat16()
    for weight in draft.parameters():
        weight.grad_dtype = torch.float32
    batch, objective = cases.make_pack(draft.config), Objective({"kl": 1.0}, 0.8)
    result = cases.fast(draft, objective, *batch, tile_rows=4)
    assert {gradient.dtype for gradient in result[1].values()} == {torch.float32}
    cases.assert_matches(result, cases.slow(draft, objective, *batch), tolerance=0.05)


@pytest.mark.parametrize("variant", cases.VARIANTS)
@torch.no_grad()
def test_training_logits_equal_those_of_decoding_step_by_step(variant):
    draft = cases.make_draft(variant)
    depth = draft.config.depth
    pack, features = cases.make_pack(draft.config, ["0011", "00" + "1" * 18])
    tokens, start = torch.from_numpy(pack.tokens), 4
    anchors = [7, 8, 13, 19]
    hidden, previous = cases.training_states(draft, pack, features, anchors)
    trained = draft.logits(hidden, previous)
    if variant == "dflash2":
        unary, candidates = trained.topk(draft.config.selector_top_k)
        selected = unary + draft.candidate_selector(hidden, previous, candidates)
        trained = torch.full_like(trained, -torch.inf).scatter(-1, candidates, selected)

    context = None
    for anchor, expected in zip(anchors, trained, strict=True):
        context = draft.extend(context, features.aux[start:anchor], tokens[start + 1 : anchor + 1])
        start, seen = anchor, []

        def draw(logits, anchor=anchor, seen=seen):
            seen.append(logits)
            return tokens[anchor + len(seen)]

        assert torch.equal(
            draft.propose(context, tokens[anchor], draw), tokens[anchor + 1 : anchor + 1 + depth]
        )
        decoded = torch.stack(seen)
        if draft.config.is_pruned:
            assert decoded.isfinite().sum() == expected.numel()
            decoded = decoded[:, draft.kept_ids]
        torch.testing.assert_close(decoded, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("variant", ["eagle3-pruned", "dflash-sliding", "dspark", "dflash2", "mtp-experts"])
def test_compiled_regions_match_and_stop_compiling(variant, device, monkeypatch):
    if device == "cpu":  # trace as on a GPU, without generating code
        compile_ = torch.compile
        monkeypatch.setattr(
            torch, "compile", lambda f, **options: compile_(f, backend="aot_eager", **options)
        )
    draft = cases.make_draft(variant, device, depth=3)
    objective = replace(resolve_objective(LossSection(), draft.config.algorithm), decay=0.8)
    graphs = torch._dynamo.utils.counters["stats"]
    draft.set_backend(Backend(KernelChoice.asked_for(TrainSection(compile=True), device == "cuda")))
    for masks in (cases.MASKS, cases.MASKS[:2]):
        compiled_before = graphs["unique_graphs"]
        batch = cases.make_pack(draft.config, masks, device)
        result = cases.fast(draft, objective, *batch, tile_rows=45)
        cases.assert_matches(result, cases.slow(draft, objective, *batch), 1e-5 if device == "cpu" else 5e-3)
    assert graphs["unique_graphs"] == compiled_before > 0
