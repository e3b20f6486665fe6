"""MTP heads as targets ship them, against transformers' own layer."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from draftsmith.errors import UserError
from draftsmith.formats import convert, load_draft, read_draft
from draftsmith.models.resolve import resolve_config
from draftsmith.ops.losses import Objective
from draftsmith.recipe.schema import DraftSection, TargetSection
from draftsmith.target.info import read_target
from draftsmith.target.teacher import Teacher
from tests import mtp_targets
from tests.families import save_family
from tests.models import cases

BIAS = "model.layers.2.mlp.gate.e_score_correction_bias"


def info_of(folder):
    return read_target(TargetSection(model=str(folder)))


def last_state(model, head, tokens, states):
    """transformers' layer on the rows so far, with a causal mask."""
    embedded, positions = model.get_input_embeddings()(tokens)[None], torch.arange(len(tokens))[None]
    if model.config.model_type == "glm4_moe":
        embedded[:, 0] = 0  # as vLLM does
    axes = positions.expand(3, 1, -1) if "qwen3_5" in model.config.model_type else positions
    mask = torch.full((1, 1, len(tokens), len(tokens)), -torch.inf).triu(1)
    rotation = model.get_decoder().rotary_emb(embedded, axes)
    return head(embedded, states[None], rotation, mask, positions, None)[0, -1]


@pytest.mark.parametrize("family", mtp_targets.FAMILIES)
@torch.no_grad()
def test_each_step_is_that_of_transformers_layer(family, tmp_path):
    model = mtp_targets.make_target(family)
    head = mtp_targets.make_head(model)
    checkpoint = read_draft(mtp_targets.save(tmp_path, model, head), info_of(tmp_path))
    draft = load_draft(checkpoint, Teacher(model.get_input_embeddings().weight, model.lm_head.weight))
    tokens = torch.randint(256, (16,))
    final = model.get_decoder()(tokens[None]).last_hidden_state[0]
    context, start = None, 0
    for anchor in (1, 7, 12):
        context, seen = draft.extend(context, final[start:anchor], tokens[start + 1 : anchor + 1]), []

        def draw(logits, anchor=anchor, seen=seen):
            seen.append(logits)
            return tokens[anchor + len(seen)]

        draft.propose(context, tokens[anchor], draw)
        states, start = final[:anchor], anchor
        assert len(seen) == 3
        for logits in seen:
            state = last_state(model, head, tokens[1 : len(states) + 1], states)
            torch.testing.assert_close(logits, model.lm_head(state), atol=1e-4, rtol=1e-4)
            states = torch.cat([states, state[None]])


@pytest.mark.parametrize("family", mtp_targets.FAMILIES)
def test_an_export_is_the_targets_config_and_the_head_as_it_was_stored(family, tmp_path):
    target = Path(mtp_targets.save_with_head(family, tmp_path / "target"))
    convert(str(target), tmp_path / "draft", TargetSection(model=str(target)))
    exported, stored = (load_file(folder / "model.safetensors") for folder in (tmp_path / "draft", target))
    head = {name for name in stored if name.startswith(("mtp.", "model.layers.2."))}
    assert exported.keys() == head - {
        f"model.layers.2.{n}.weight" for n in ("embed_tokens", "shared_head.head")
    }
    assert all(torch.equal(tensor, stored[name]) for name, tensor in exported.items())
    ours, theirs = (json.loads((each / "config.json").read_text()) for each in (tmp_path / "draft", target))
    ours, theirs = ours.get("text_config", ours), theirs.get("text_config", theirs)
    assert ours.items() >= theirs.items()
    assert ours.get("mtp_num_hidden_layers", ours.get("num_nextn_predict_layers")) == 1
    with pytest.raises(UserError, match="not from an export"):
        convert(str(tmp_path / "draft"), target, TargetSection(model=str(target)))


def test_the_routers_bias_is_never_rounded(tmp_path):
    model = mtp_targets.make_target("glm4_moe")
    target = mtp_targets.save(tmp_path / "target", model, mtp_targets.make_head(model).bfloat16())
    mtp_targets.change_tensors(target, {BIAS: (bias := 30 + torch.rand(8) / 10)})
    convert(target, tmp_path / "draft", TargetSection(model=target))
    checkpoint = read_draft(tmp_path / "draft", info_of(target))
    draft = load_draft(checkpoint, Teacher(model.lm_head.weight, model.lm_head.weight), torch.bfloat16)
    assert checkpoint.dtype == draft.fc.weight.dtype == torch.bfloat16
    assert torch.equal(draft.bfloat16().layers[0].mlp.gate.e_score_correction_bias, bias)


def test_the_gradients_of_experts_that_no_row_reaches_are_zero():
    draft = cases.make_draft("mtp-glm")
    draft.layers[0].mlp.gate.e_score_correction_bias[[0, 4, 8]] = -1
    batch, objective = cases.make_pack(draft.config), Objective({"kl": 1.0}, 0.8)
    result = cases.fast(draft, objective, *batch, tile_rows=8)
    cases.assert_matches(result, cases.slow(draft, objective, *batch))
    assert not result[1]["layers.0.mlp.experts.up_proj.weight"][[0, 4, 8]].any()


@pytest.mark.parametrize(
    ("keys", "tensors", "message"),
    [
        ({"num_nextn_predict_layers": 3}, {}, "has 3 MTP layers"),
        ({"quantization_config": {"quant_method": "fp8"}}, {}, "is quantised"),
        ({"mlp_only_layers": [0]}, {}, r"has mlp_only_layers=\[0\]"),
        ({}, {"mtp.layers.1.mlp.gate.weight": torch.ones(1)}, "several MTP layers"),
        ({}, {"mtp.fc.weight": torch.ones(64, 128).to(torch.float8_e4m3fn)}, "head is quantised: mtp.fc"),
        ({}, {"mtp.layers.0.mlp.experts.2.up_proj.weight": None}, "experts lack up_proj"),
        ({}, {"mtp.norm.weight": None}, "Missing: norm.weight"),
    ],
)
def test_other_heads_are_refused_by_name(keys, tensors, message, tmp_path):
    target = mtp_targets.save_with_head("qwen3_next", tmp_path)
    mtp_targets.change_config(target, **keys)
    mtp_targets.change_tensors(target, tensors)
    with pytest.raises(UserError, match=message):
        read_draft(target, info_of(target))


@pytest.mark.parametrize(
    ("family", "message"), [("deepseek_v3", "latent attention"), ("qwen3", "type qwen3")]
)
def test_other_targets_are_refused_by_name(family, message, tmp_path):
    with pytest.raises(UserError, match=message):
        resolve_config(DraftSection(algorithm="mtp"), info_of(save_family(family, tmp_path)), None)


def test_only_the_depth_can_be_chosen(tmp_path):
    target = info_of(mtp_targets.save_with_head("glm4_moe", tmp_path))
    usual = resolve_config(DraftSection(algorithm="mtp"), target, None)
    assert resolve_config(DraftSection(algorithm="mtp", depth=5), target, None) == replace(usual, depth=5)
    keys = {"layers": 2, "vocab_size": 99, "train_head": True, "aux_layers": [1], "sliding_window": 9}
    for key, value in keys.items():
        with pytest.raises(UserError, match=f"draft.{key} does not apply to mtp"):
            resolve_config(DraftSection(algorithm="mtp", **{key: value}), target, None)
