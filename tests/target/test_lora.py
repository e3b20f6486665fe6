"""A LoRA as the target, against the unmerged model that PEFT trained."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import pytest
import torch
import torch.distributed as dist
from huggingface_hub import constants
from safetensors.torch import load_file, save_file
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, GenerationConfig

from draftsmith.data.template import load_template
from draftsmith.errors import UserError
from draftsmith.recipe.schema import TargetSection
from draftsmith.target.embedding_and_head import load_embedding_and_head
from draftsmith.target.fingerprint import find_fingerprint, fingerprint_target
from draftsmith.target.info import load_tokenizer, read_target, target_architecture
from draftsmith.target.merge import MERGES, merged
from draftsmith.target.model import load_target
from tests import tiny
from tests.adapters import edit_adapter, save_adapter
from tests.families import save_family
from tests.target.test_fingerprint import hub as hub

WEIGHTS = "adapter_model.safetensors"
TABLES = ["embed_tokens", "lm_head"]
Q = {"target_modules": ["q_proj"]}
# name: (the family, in which llama's head is tied and qwen3's is not, and the adapter's settings)
CASES = {
    "rslora-patterns": (
        "qwen3",
        {"use_rslora": True, "rank_pattern": {"v_proj": 2}, "alpha_pattern": {"layers.1.mlp.up_proj": 20}},
    ),
    "dora": ("llama", {"use_dora": True}),
    "pissa": ("llama", Q | {"init_lora_weights": "pissa"}),
    "tables": ("qwen3", {"target_modules": TABLES}),
    "tied-embedding": ("llama", {"target_modules": ["embed_tokens"]}),
    "tied-head": ("llama", {"target_modules": ["lm_head"]}),
    "tied-and-kept-so": ("llama", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "saved-modules": ("llama", Q | {"modules_to_save": ["lm_head", "norm"]}),
    "added-tokens": ("qwen3", Q | {"modules_to_save": TABLES, "vocab_size": 280}),
    "fewer-tokens": ("llama", Q | {"vocab_size": 260}),
    "trainable-tokens": ("llama", Q | {"trainable_token_indices": [5, 275], "vocab_size": 276}),
    "fan-in-fan-out": ("gpt2", {"target_modules": ["c_attn", "c_fc"], "fan_in_fan_out": True, "bias": "all"}),
    "experts": ("qwen3_moe", Q | {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}),
    "transposed-experts": ("gpt_oss", Q | {"target_parameters": ["experts.down_proj"]}),
    "multimodal": ("gemma3", {"target_modules": ["q_proj", "embed_tokens"]}),
    "text-half": ("qwen3_5", {"target_modules": ["q_proj", "up_proj", "lm_head"]}),
    "both-halves": ("qwen3_5", {"loader": AutoModelForImageTextToText}),
}


@pytest.fixture(autouse=True)
def merges(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
    return tmp_path / "assets" / MERGES


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    @cache
    def folder_of(name):
        save_family(name, folder := tmp_path_factory.mktemp(name))
        return folder

    return folder_of


@pytest.fixture
def adapter(tmp_path, tiny_target):
    save_adapter(tmp_path / "adapter", tiny_target, **Q)
    return tmp_path / "adapter"


def section_of(folder, **keys):
    return TargetSection(model=str(folder), dtype="float32", **keys)


@torch.no_grad()
def check_same(section, reference):
    info, target = read_target(section), load_target(section, "cpu")
    tokens = torch.tensor([[5, 9, info.vocab_size - 1, 70, 5, 200]])
    expected = reference(input_ids=tokens, output_hidden_states=True)
    aux, final = target.run(tokens, [3])
    alone = load_embedding_and_head(section, "cpu").teacher
    torch.testing.assert_close(aux, expected.hidden_states[3], atol=2e-3, rtol=1e-3)
    for logits in (target.logits(final), alone.logits(final)):
        torch.testing.assert_close(logits, expected.logits, atol=2e-3, rtol=1e-3)
    assert info.vocab_size == expected.logits.shape[-1]


@pytest.mark.parametrize("case", CASES)
def test_it_computes_what_was_trained(case, family, tmp_path):
    name, settings = CASES[case]
    trained = save_adapter(tmp_path / "adapter", family(name), **settings)
    check_same(section := section_of(tmp_path / "adapter"), trained)
    architectures = [target_architecture(read_target(each)) for each in (section, merged(section))]
    assert architectures == 2 * json.loads((family(name) / "config.json").read_text())["architectures"]


def test_the_merge_is_the_sum_in_the_bases_dtype_and_stays_tied(family, tmp_path):
    base = tmp_path / "base"
    AutoModelForCausalLM.from_pretrained(family("llama"), dtype=torch.bfloat16).save_pretrained(base)
    tiny.make_tokenizer().save_pretrained(base)
    save_adapter(tmp_path / "adapter", base, **Q)
    expected, lora = load_file(base / "model.safetensors"), load_file(tmp_path / "adapter" / WEIGHTS)
    for name in [name for name in expected if "q_proj" in name]:
        a, b = (lora[f"base_model.model.{name[:-6]}lora_{half}.weight"] for half in "AB")
        expected[name] = (expected[name].float() + 6 / 4 * b @ a).bfloat16()
    state = torch.get_rng_state()
    found = load_file(f"{merged(section_of(tmp_path / 'adapter')).model}/model.safetensors")
    torch.testing.assert_close(found, expected, atol=2**-8, rtol=2**-7)
    assert "lm_head.weight" not in found and torch.equal(state, torch.get_rng_state())


def test_an_adapter_with_a_pair_for_each_expert_as_transformers_4_had_them(family, tmp_path):
    base, adapter = shutil.copytree(family("qwen3_moe"), tmp_path / "base"), tmp_path / "adapter"
    save_adapter(adapter, family("qwen3_moe"), **Q)
    edit_adapter(adapter, target_modules=["gate_proj", "up_proj", "down_proj"], peft_version="0.15.0")
    weights, lora = load_file(base / "model.safetensors"), {}
    for name in [name for name in weights if ".experts." in name]:
        a, b = 0.2 * torch.randn(4, weights[name].shape[1]), 0.2 * torch.randn(len(weights[name]), 4)
        lora |= {f"base_model.model.{name[:-6]}lora_{half}.weight": x for half, x in (("A", a), ("B", b))}
        weights[name] += 6 / 4 * b @ a
    save_file(lora, adapter / WEIGHTS)
    save_file(weights, base / "model.safetensors", {"format": "pt"})
    check_same(section_of(adapter), AutoModelForCausalLM.from_pretrained(base))


def test_its_own_tokenizer_template_and_end_tokens_come_first(adapter):
    def describe():
        templates = [load_template(each) for each in (section_of(adapter), merged(section_of(adapter)))]
        facts = {(len(t.tokenizer), t.tokenizer.chat_template, tuple(sorted(t.stop_ids))) for t in templates}
        assert len(facts) == 1
        return facts.pop()

    assert describe() == (258, tiny.CHATML, (257,))
    (adapter / "chat_template.jinja").write_text(own := f"Tuned.{tiny.CHATML}")
    assert describe() == (258, own, (257,))
    tiny.make_tokenizer(own, ("<|im_start|>", "<|im_end|>", "<|done|>")).save_pretrained(adapter)
    GenerationConfig(eos_token_id=[3]).save_pretrained(adapter)
    assert describe() == (259, own, (3, 257, 258))
    (adapter / "chat_template.jinja").unlink()
    assert describe() == (259, tiny.CHATML, (3, 257, 258))
    (adapter / "tokenizer.json").unlink()
    (adapter / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
    with pytest.raises(UserError, match="no vocabulary"):
        describe()


def test_the_fingerprint_follows_every_byte_of_the_adapter_and_its_base(
    adapter, tiny_target, tmp_path, merges
):
    first = fingerprint_target(section_of(adapter))
    moved = shutil.copytree(adapter, tmp_path / "moved")
    edit_adapter(moved, base_model_name_or_path="/gone/base", peft_version="0.30.0")
    torch.save(tensors := load_file(moved / WEIGHTS), moved / "adapter_model.bin")
    (moved / WEIGHTS).unlink()
    assert find_fingerprint(section_of(moved, base_model=tiny_target)) == first and not merges.exists()

    whole = merged(section_of(adapter))
    assert (
        fingerprint_target(whole)
        == first
        == fingerprint_target(merged(section_of(moved, base_model=tiny_target)))
    )
    others = [fingerprint_target(section_of(tiny_target))]
    other_base = str(tiny.save_target(tmp_path / "other", seed=1))
    others.append(fingerprint_target(section_of(adapter, base_model=other_base)))
    edit_adapter(adapter, lora_alpha=7)
    others.append(fingerprint_target(section_of(adapter)))
    tensors[min(tensors)][1, 1] += 1e-3
    save_file(tensors, adapter / WEIGHTS)
    others.append(fingerprint_target(section_of(adapter)))
    assert merged(section_of(adapter)) != whole
    shutil.copy(f"{other_base}/model.safetensors", whole.model)
    assert len({first, *others, fingerprint_target(whole)}) == 6


def test_a_hub_id_is_described_without_its_weights_and_merged_with_them(hub, tiny_target, tmp_path):
    trained = save_adapter(tmp_path / "adapter", tiny_target, **Q, modules_to_save=TABLES, vocab_size=280)
    hub.commits.append(tmp_path / "adapter")
    info = read_target(section := section_of("org/lora"))
    assert info.vocab_size == 280 and sum(hub.weight_bytes) < (hub.commits[0] / WEIGHTS).stat().st_size / 4
    assert find_fingerprint("org/lora") == fingerprint_target(section_of(hub.commits[0]))
    check_same(section, trained)


def test_of_ranks_that_start_at_once_any_one_merges(adapter, caplog):
    caplog.set_level("INFO", "draftsmith")
    dist.init_process_group("fake", store=FakeStore(), rank=1, world_size=2)
    try:
        with ThreadPoolExecutor(3) as pool:
            [folder] = {each.model for each in pool.map(merged, [section_of(adapter)] * 3)}
    finally:
        dist.destroy_process_group()
    (adapter / "README.md").write_text("Notes change nothing.")
    assert merged(section_of(adapter)).model == folder and caplog.text.count("model is in") == 1
    load_target(section_of(folder), "cpu")


def test_an_fp8_base_is_dequantised(adapter, tiny_target, tmp_path):
    base = shutil.copytree(tiny_target, tmp_path / "fp8")
    tensors = load_file(base / "model.safetensors")
    matrices = [name for name in tensors if name.endswith("_proj.weight")]
    codes = {name: (2 * tensors[name]).to(torch.float8_e4m3fn) for name in matrices}
    save_file(tensors | {name: codes[name].float() / 2 for name in codes}, base / "model.safetensors")
    trained = save_adapter(adapter, base, **Q)
    scales = {f"{n}_scale_inv": torch.full([size // 16 for size in codes[n].shape], 0.5) for n in codes}
    save_file(tensors | codes | scales, tmp_path / "new")
    (tmp_path / "new").replace(base / "model.safetensors")
    quantise(base, quant_method="fp8", weight_block_size=[16, 16])
    check_same(section_of(adapter), trained)


def test_an_mxfp4_base_is_dequantised(tmp_path):
    shape = {"num_local_experts": 4, "num_experts_per_tok": 2, "layer_types": ["full_attention"] * 6}
    base = tiny.save_target(tmp_path / "base", "gpt_oss", **shape)
    tensors = load_file(base / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(name).shape
        tensors[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16)).byte()
        tensors[f"{name}_scales"] = torch.full((experts, outputs, inputs // 32), 123).byte()
    save_file(tensors, base / "model.safetensors")
    quantise(base, quant_method="mxfp4", dequantize=True)
    trained = save_adapter(tmp_path / "adapter", base, **Q)
    quantise(base, quant_method="mxfp4")
    check_same(section_of(tmp_path / "adapter"), trained)


def quantise(base, **keys):
    file = base / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"quantization_config": keys}))


def test_a_4_bit_base_is_refused_and_another_can_be_named(adapter, tiny_target, tmp_path):
    quantise(base := shutil.copytree(tiny_target, tmp_path / "4bit"), quant_method="bitsandbytes")
    edit_adapter(adapter, base_model_name_or_path=str(base))
    with pytest.raises(UserError, match=r"4bit', which is quantised with bitsandbytes.*target\.base_model"):
        read_target(section_of(adapter))
    assert read_target(section_of(adapter, base_model=tiny_target)).layers == 6


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"peft_type": "IA3"}, "an adapter of type IA3"),
        ({"peft_type": "PREFIX_TUNING"}, "an adapter of type PREFIX_TUNING"),
        ({"peft_type": None}, "has no peft_type"),
        ({"task_type": "SEQ_CLS"}, "for the task SEQ_CLS"),
        ({"alora_invocation_tokens": [3]}, "activated LoRA"),
        ({"layer_replication": [[0, 4], [2, 6]]}, "replicated layers"),
        (
            {"base_model_name_or_path": "/gone/base"},
            "'/gone/base', which cannot be read here.*target.base_model",
        ),
        ({"base_model_name_or_path": None}, "names no base model.*target.base_model"),
    ],
)
def test_what_its_config_rules_out_is_refused_at_once(keys, message, adapter):
    edit_adapter(adapter, **keys)
    for read in (read_target, load_tokenizer):
        with pytest.raises(UserError, match=message):
            read(section_of(adapter))


def test_an_adapter_that_does_not_fit_leaves_nothing(adapter, tiny_target, tmp_path, merges):
    def refused(message, **keys):
        with pytest.raises(UserError, match=f"(?s){message}"):
            merged(section_of(adapter, **keys))

    refused("no place for.*layers.5", base_model=str(tiny.save_target(tmp_path / "5", num_hidden_layers=5)))
    refused("lacks.*layers.6", base_model=str(tiny.save_target(tmp_path / "7", num_hidden_layers=7)))
    refused("another model.*size mismatch", base_model=str(tiny.save_target(tmp_path / "w", hidden_size=16)))
    refused("an adapter too", base_model=str(adapter))
    tensors = load_file(adapter / WEIGHTS)
    save_file({name: tensor / 0 for name, tensor in tensors.items()}, adapter / WEIGHTS)
    refused("lora_A.weight of .* is not finite")
    (adapter / WEIGHTS).write_bytes(b"version https://git-lfs")
    refused(f"Cannot read {WEIGHTS}")
    (adapter / WEIGHTS).unlink()
    refused(f"has no {WEIGHTS}")
    torch.save({"code": shutil.which}, adapter / "adapter_model.bin")
    refused("Cannot read adapter_model.bin.*Weights only")
    save_adapter(adapter, tiny_target, target_modules=["embed_tokens"], vocab_size=280)
    save_file(
        {k: v for k, v in load_file(adapter / WEIGHTS).items() if "lm_head" not in k}, adapter / WEIGHTS
    )
    refused("adds tokens, but lacks their rows")
    shutil.copytree(tiny_target, adapter, dirs_exist_ok=True)
    refused("both a whole model and an adapter")
    assert not [path for path in merges.iterdir() if path.suffix != ".lock"]
