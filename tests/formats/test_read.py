import json
import os
from dataclasses import replace
from fractions import Fraction
from pathlib import Path

import httpx
import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoConfig

from draftsmith.errors import UserError
from draftsmith.formats import Checkpoint, draft_files, load_draft, read_draft, write_draft
from draftsmith.formats.translate import read_config
from draftsmith.models.registry import tensor_shapes
from draftsmith.target.info import TargetInfo
from tests.formats.drafts import YARN, drafted_logits, make_config, make_tensors
from tests.formats.published import BACKBONE, LAYOUTS, QWEN3, SLIDING, ZLAB, make_published, save, speculators


@pytest.fixture
def eagle3(target, teacher):
    return make_published("eagle3-specforge", target, teacher)[:2]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_import_then_export_is_an_identity(layout, target, teacher, tmp_path):
    config_json, stored, config, tensors = make_published(layout, target, teacher)
    imported = read_draft(save(tmp_path / "in", config_json, stored), target)
    assert imported.config == config
    draft = load_draft(imported, teacher)
    write_draft(tmp_path / "out", draft.config, draft.state_dict(), target, dtype=torch.float32)
    exported = read_draft(str(tmp_path / "out"), target)
    assert exported.config == config
    torch.testing.assert_close(exported.tensors, tensors, rtol=0, atol=0)

    aux, tokens = torch.randn(40, 32 * len(config.aux_layers)), torch.randint(272, (40,))
    before, after = (drafted_logits(each, aux, tokens, 20) for each in (draft, load_draft(exported, teacher)))
    assert torch.equal(before, after)


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
@pytest.mark.parametrize("shards", [1, 2])
def test_file_formats(name, shards, target, teacher, tmp_path):
    config_json, stored, _, tensors = make_published("eagle3-original", target, teacher)
    (tmp_path / "config.json").write_text(json.dumps(config_json))
    stored["midlayer.self_attn.rotary_emb.inv_freq"] = torch.ones(16)
    files = {key: name if shards == 1 else name.replace(".", f"-{i % 2}.") for i, key in enumerate(stored)}
    for file in set(files.values()):
        shard = {key: stored[key] for key in stored if files[key] == file}
        (torch.save if name.endswith(".bin") else save_file)(shard, tmp_path / file)
    if shards > 1:
        (tmp_path / f"{name}.index.json").write_text(json.dumps({"weight_map": files}))
    torch.testing.assert_close(read_draft(str(tmp_path), target).tensors, tensors, rtol=0, atol=0)


def test_bad_files_are_named(eagle3, target, tmp_path):
    def refused(source, message):
        with pytest.raises(UserError, match=message):
            read_draft(str(source), target)

    refused(tmp_path / "absent", "no such folder")
    refused(tmp_path, r"config\.json")
    save(tmp_path, *eagle3)
    weights = tmp_path / "model.safetensors"
    refused(weights, "Give the folder")
    weights.write_bytes(weights.read_bytes()[:-9])
    refused(tmp_path, r"model\.safetensors is missing or damaged")
    weights.unlink()
    refused(tmp_path, r"no model\.safetensors or pytorch_model\.bin")
    torch.save({"fc.weight": Fraction(1, 2)}, tmp_path / "pytorch_model.bin")
    refused(tmp_path, "not safe to open")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"norm.weight": None}, r"Missing: norm\.weight"),
        ({"d2t": None}, "Missing: d2t"),
        ({"mask_hidden": torch.ones(3)}, "Unknown: 'mask_hidden'"),
        ({"midlayer.mlp.up_proj.weight": torch.ones(4, 32)}, r"up_proj\.weight is \[4, 32\], not \[48, 32\]"),
        ({"norm.weight": torch.tensor([1.0] * 31 + [torch.nan])}, r"norm\.weight holds NaN"),
        ({"norm.weight": torch.ones(32).to(torch.float8_e4m3fn)}, "Quantised"),
        ({"d2t": torch.zeros(50).long()}, r"d2t is \[50\], not \[100\]"),
        ({"d2t": torch.zeros(100).long(), "t2d": torch.ones(272).bool()}, "map is unset"),
        ({"d2t": torch.zeros(100).bfloat16()}, "not integers"),
        ({"d2t": torch.arange(100) * 2, "t2d": None}, "ids below 272"),
        ({"layers.0.hidden_norm.weight": torch.ones(32)}, "two different tensors"),
    ],
)
def test_bad_tensors_are_named(changes, message, eagle3, target, tmp_path):
    config_json, stored = eagle3
    stored = {name: tensor for name, tensor in (stored | changes).items() if tensor is not None}
    with pytest.raises(UserError, match=message):
        read_draft(save(tmp_path, config_json, stored), target)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architectures": ["Eagle3DeepseekV2ForCausalLM"]}, "MLA"),
        ({"kv_lora_rank": 512}, "MLA"),
        ({"speculators_model_type": "peagle"}, "P-EAGLE"),
        ({"architectures": ["Qwen3XPressModel"]}, "XPress"),
        ({"dflash_config": BACKBONE | {"projector_type": "domino"}}, "Domino"),
        ({"dflash_config": BACKBONE | {"attention_sink_bias": True}}, "attention sinks"),
        ({"dflash_config": BACKBONE | {"final_logit_softcapping": 30}}, "soft-capping"),
        ({"dflash_config": BACKBONE | {"input_embedding_scale": 8}}, "scaled embeddings"),
        ({"hidden_act": "gelu"}, "activation"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "dynamic"),
        ({"rope_scaling": {"type": "yarn"}}, "needs the key factor"),
        ({"architectures": ["Qwen3ForCausalLM"]}, "Qwen3ForCausalLM"),
        ({"architectures": ["LlamaForCausalLM"]}, "whole language model"),
        ({"hidden_size": 64}, "another target, of hidden size 64"),
        ({"vocab_size": 300}, "another target, of vocabulary size 300"),
        ({"num_target_layers": 36}, "another target, of layer count 36"),
        ({"dflash_config": BACKBONE | {"target_layer_ids": [1, 5]}}, "from 1 to 5"),
        ({"dflash_config": {"target_layer_ids": [1, 3]}}, "mask_token_id"),
        ({"dflash_config": BACKBONE | {"sample_from_anchor": True}, "sample_from_anchor": False}, "differs"),
        ({"layer_types": ["full_attention"]}, "1 entries for 2 layers"),
        ({"num_attention_heads": "many"}, "num_attention_heads"),
        ({"num_hidden_layers": 10**12}, "num_hidden_layers"),
        ({"head_dim": 33}, "channels must be even"),
        ({"num_key_value_heads": 3}, "over 3 key heads"),
        ({"rope_scaling": {"type": "linear", "factor": "two"}}, "factor in config.json must be a positive"),
        ({"draftsmith": {"format_version": 3}}, "Upgrade"),
    ],
)
def test_other_drafts_are_refused_by_name(changes, message, target):
    with pytest.raises(UserError, match=message):
        read_config(ZLAB | changes, target)


OLD_YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
PLAIN = {"rope_type": "default", "rope_theta": 1e6}


@pytest.mark.parametrize(
    ("keys", "rope"),
    [
        ({"rope_theta": 1000000}, PLAIN),
        ({"rope_theta": None}, PLAIN | {"rope_theta": 1e4}),
        ({"rope_parameters": PLAIN}, PLAIN),
        ({"rope_parameters": YARN}, YARN),
        ({"rope_theta": 1e6, "rope_scaling": OLD_YARN}, YARN),
        (
            {"rope_parameters": PLAIN | {"rope_type": "yarn", "factor": 4}, "max_position_embeddings": 512},
            YARN,
        ),
        ({"rope_theta": 1e6, "partial_rotary_factor": 0.25}, PLAIN | {"partial_rotary_factor": 0.25}),
        ({"rope_parameters": PLAIN | {"rope_dim": 8}}, PLAIN | {"partial_rotary_factor": 0.25}),
        ({"rope_parameters": PLAIN | {"mrope_section": [4, 6, 6], "mrope_interleaved": True}}, PLAIN),
        ({"rope_parameters": {"full_attention": YARN, "sliding_attention": PLAIN}}, YARN),
    ],
)
def test_rope_keys(keys, rope, target):
    config = read_config(ZLAB | keys, target)
    assert (config.rope, config.interleaved_rope, config.max_positions) == (rope, False, 2048)


def test_a_download_that_breaks_off_is_named(target, monkeypatch):
    def break_off(*_, **__):
        raise httpx.ReadError("connection reset")  # no OSError, unlike the Hub's refusals

    monkeypatch.setattr(draft_files, "snapshot_download", break_off)
    with pytest.raises(UserError, match=r"Hub did not supply it\.\nconnection reset"):
        read_draft("someone/draft", target)


def test_rope_pairing_and_nesting(target):
    for key in ("is_neox_style", "rope_is_neox_style"):
        assert read_config(ZLAB | {key: False}, target).interleaved_rope
    nested = {"rope_parameters": {"full_attention": YARN, "sliding_attention": PLAIN}}
    assert read_config(speculators("dflash", QWEN3 | nested), target).rope == PLAIN
    with pytest.raises(UserError, match="same rotation"):
        read_config(ZLAB | SLIDING | nested, target)


def test_head_size_is_the_stated_one(target):
    wide = TargetInfo("wide", AutoConfig.for_model("qwen3", hidden_size=5120, vocab_size=272), torch.float32)
    keys = {"hidden_size": 5120, "num_attention_heads": 64, "head_dim": 128, "num_target_layers": None}
    assert tensor_shapes(read_config(ZLAB | keys, wide))["layers.0.self_attn.q_proj.weight"] == (8192, 5120)


def test_aux_layers_come_from_recipe_then_list_then_count(target, teacher, tmp_path):
    config_json, stored, _, _ = make_published("dflash-zlab", target, teacher)
    source = save(tmp_path, config_json, stored)
    assert read_draft(source, target, [1, 5]).config.aux_layers == (1, 5)
    with pytest.raises(UserError, match=r"reads 2 target layers, but draft\.aux_layers has 3"):
        read_draft(source, target, [1, 2, 5])
    save(tmp_path, config_json | {"dflash_config": BACKBONE | {"target_layer_ids": [1]}}, stored)
    with pytest.raises(UserError, match="reads 2 target layers, but its list"):
        read_draft(source, target)
    save(tmp_path, config_json | {"dflash_config": {"mask_token_id": 258}}, stored)
    assert read_draft(source, target).config.aux_layers == (2, 4)


def unlisted(layout, target, teacher, layers, **changes):
    """A published draft without its list of target layers, and a target of this depth."""
    config_json, _, _, tensors = make_published(layout, target, teacher)
    config_json = config_json | {"eagle_aux_hidden_state_layer_ids": None, "num_target_layers": None}
    config_json |= {"dflash_config": {"mask_token_id": 258}} | changes
    config = AutoConfig.for_model("llama", hidden_size=32, vocab_size=272, num_hidden_layers=layers)
    return config_json, TargetInfo("deep", config, torch.float32), tensors


@pytest.mark.parametrize(("layout", "default"), [("eagle3-original", [2, 6, 9]), ("dflash-zlab", [2, 10])])
def test_unlisted_layers_are_the_engines_default_and_that_is_said(layout, default, target, teacher, caplog):
    config_json, deep, tensors = unlisted(layout, target, teacher, 12)
    assert list(read_config(config_json, deep, default, tensors).aux_layers) == default and not caplog.text
    assert list(read_config(config_json, deep, None, tensors).aux_layers) == default
    assert f"lists no target layers, so it reads the hidden states entering layers {default}" in caplog.text


@pytest.mark.parametrize(
    ("layout", "layers", "changes", "listed", "read"),
    [
        ("eagle3-original", 6, {}, [1, 2, 4], (1, 2, 4)),
        ("dflash-zlab", 4, {}, [0, 2], (1, 3)),
        ("dflash-zlab", 12, {"num_hidden_layers": 3, "layer_types": None}, [0, 2], (1, 3)),
    ],
)
def test_layers_that_no_engine_would_choose_are_not_guessed(
    layout, layers, changes, listed, read, target, teacher
):
    config_json, deep, tensors = unlisted(layout, target, teacher, layers, **changes)
    with pytest.raises(UserError, match="no engine has a default") as refused:
        read_config(config_json, deep, None, tensors)
    key = str(refused.value).split('"')[1]
    assert read_config(config_json | {key: listed}, deep, None, tensors).aux_layers == read


def test_copies_of_the_targets_tables_are_dropped(target, teacher):
    config = make_config("dspark", target, own_head=True, own_embedding=True)
    copies = {"embed_tokens.weight": teacher.embedding.half(), "lm_head.weight": teacher.head.bfloat16()}
    tensors = make_tensors(config, teacher) | copies
    draft = load_draft(Checkpoint(config, tensors), teacher, torch.bfloat16)
    assert draft.config == replace(config, own_head=False, own_embedding=False)
    assert {parameter.dtype for parameter in draft.parameters()} == {torch.bfloat16}

    tensors["embed_tokens.weight"][-1] += 1
    assert load_draft(Checkpoint(config, tensors), teacher).config == replace(config, own_head=False)
    tensors["embed_tokens.weight"] = torch.randn_like(teacher.embedding)
    with pytest.raises(UserError, match="another target"):
        load_draft(Checkpoint(config, tensors), teacher)


@pytest.mark.parametrize(
    ("draft", "target_name", "aux_layers", "depth"),
    [
        ("eagle3-llama-3.1-8b.original", "llama-3.1-8b", (2, 16, 29), 7),
        ("eagle3-qwen3-8b.specforge", "qwen3-8b", (2, 18, 33), 7),
        ("eagle3-qwen3-moe.speculators", "qwen3-235b", (2, 46, 91, 93), 3),
        ("dflash-qwen3-8b.specforge", "qwen3-8b", (2, 10, 18, 26, 34), 15),
        ("dflash-qwen3.6-35b-a3b.speculators", "qwen3.5-35b-a3b", (2, 11, 20, 29, 38), 15),
        ("dspark-qwen3-8b.specforge", "qwen3-8b", (2, 10, 18, 26, 34), 7),
        ("dspark-qwen3-8b.deepspec", "qwen3-8b", (2, 10, 18, 26, 34), 7),
    ],
)
def test_real_configs(draft, target_name, aux_layers, depth):
    if "DRAFTSMITH_TEST_DATA" not in os.environ:
        pytest.skip("DRAFTSMITH_TEST_DATA is not set")
    folder = Path(os.environ["DRAFTSMITH_TEST_DATA"]) / "model-configs"
    if target_name == "qwen3-235b":
        model = AutoConfig.for_model("qwen3_moe", hidden_size=4096, num_hidden_layers=94, vocab_size=151936)
    else:
        model = AutoConfig.from_pretrained(folder / "targets" / f"{target_name}.json").get_text_config()
    config_json = json.loads((folder / "drafts" / f"{draft}.json").read_text())
    config = read_config(config_json, TargetInfo(target_name, model, torch.bfloat16))
    assert (config.algorithm, config.aux_layers, config.depth) == (draft.split("-")[0], aux_layers, depth)
    assert tensor_shapes(config)["fc.weight"] == (model.hidden_size, len(aux_layers) * model.hidden_size)
