import json
import shlex

import pytest
from transformers import AutoConfig

from draftsmith.engines import advice
from draftsmith.engines.advice import min_versions, serve_commands, serving_problems
from draftsmith.errors import UserError
from draftsmith.formats.card import model_card
from draftsmith.recipe.schema import TargetSection
from draftsmith.target.info import read_target
from tests.formats.drafts import PORTABLE, SGLANG_ONLY, VARIANTS, VLLM_ONLY, make_config

IN_LLAMA_CPP = {"eagle3", "dflash", "dflash-own-head", "dflash2", "dspark", "dspark-fill-in", "dspark-pruned"}


@pytest.mark.parametrize("name", VARIANTS)
def test_commands_and_card_say_who_serves_the_draft(name, target):
    config = make_config(name, target)
    engines = {
        engine for engine, only in (("vllm", VLLM_ONLY), ("sglang", SGLANG_ONLY)) if name in PORTABLE | only
    }
    engines |= {"llama.cpp"} if name in IN_LLAMA_CPP else set()
    assert serve_commands("draft", config, target).keys() == engines
    assert {engine for engine, found in serving_problems(config, target).items() if not found} == engines
    card = model_card(config, target, 0, {})
    assert ("SGLang cannot serve" in card, "vllm serve" in card) == (
        "sglang" not in engines,
        "vllm" in engines,
    )
    assert ("llama-server" in card) == ("llama.cpp cannot serve" not in card) == ("llama.cpp" in engines)


@pytest.mark.parametrize(
    ("name", "sglang_option"),
    [("dflash", "--speculative-num-draft-tokens 8"), ("dspark-fill-in", "dspark-block-size 7")],
)
def test_commands_quote_the_folder_and_count_tokens(name, sglang_option, target):
    folder = "my drafts/it's $HOME"
    commands = serve_commands(folder, make_config(name, target, depth=7), target)
    *_, speculation, _, host = shlex.split(commands["vllm"])
    assert json.loads(speculation) == {"method": name[:6], "model": folder, "num_speculative_tokens": 7}
    assert host == "127.0.0.1"
    assert sglang_option in commands["sglang"]
    assert {folder, host} < set(shlex.split(commands["sglang"]))


def test_a_head_count_that_does_not_divide_the_width_is_named(target):
    uneven = serving_problems(make_config("eagle3", target, heads=6), target)
    assert all("draft.heads" in problem for (problem,) in uneven.values())


@pytest.fixture
def target_of(tmp_path):
    def make(model_type, architecture):
        AutoConfig.for_model(model_type, architectures=architecture and [architecture]).save_pretrained(
            tmp_path
        )
        return read_target(TargetSection(model=str(tmp_path)))

    return make


def draft_for(target, name="eagle3", **changes):
    return make_config(name, target, **{"aux_layers": (2, 3, 4)} | changes)


@pytest.mark.parametrize(
    ("model_type", "architecture", "name", "engines"),
    [
        ("gemma2", "Gemma2ForCausalLM", "eagle3", set()),
        ("mixtral", "MixtralForCausalLM", "dflash", {"llama.cpp"}),
        ("gpt2", "GPT2LMHeadModel", "eagle3", set()),
        ("glm4_moe", "Glm4MoeForCausalLM", "eagle3", {"sglang"}),
        ("granite", "GraniteForCausalLM", "eagle3", {"vllm", "llama.cpp"}),
        ("qwen2", "Qwen2ForCausalLM", "dflash", {"vllm"}),
        ("nemotron_h", "NemotronHForCausalLM", "eagle3", {"vllm", "llama.cpp"}),
        ("nemotron_h", "NemotronHForCausalLM", "dspark", {"vllm", "sglang", "llama.cpp"}),
        ("smollm3", "SmolLM3ForCausalLM", "eagle3", {"vllm"}),  # both engines fall back on transformers
        ("gemma3", "Gemma3ForConditionalGeneration", "eagle3", set()),
        ("glm4_moe", "Glm4MoeForCausalLM", "eagle3", {"sglang"}),
        # SGLang has hooks for the Mistral inside, but not for its wrapper.
        ("mistral3", "Mistral3ForConditionalGeneration", "eagle3", {"vllm"}),
    ],
)
def test_an_engine_that_cannot_draft_for_the_target_gets_no_command(
    model_type, architecture, name, engines, target_of, caplog, capsys
):
    target = target_of(model_type, architecture)
    config = draft_for(target, name)
    advice.warn_of_serving_problems(config, target)
    advice.print_serving_advice("draft", config, target)
    printed, card = capsys.readouterr().out, model_card(config, target, 0, {})
    assert serve_commands("draft", config, target).keys() == engines
    for engine, title, command in (("vllm", "vLLM", "vllm serve"), ("sglang", "SGLang", "sglang.launch")):
        assert (command in printed) == (command in card) == (engine in engines)
        refusal = f"{title} cannot serve"
        assert (refusal in caplog.text) == (refusal in card) == (engine not in engines)
        if engine in engines:
            advice.check_capture(engine, config, target)
        else:
            with pytest.raises(UserError, match=rf"{title} .* {architecture} .*engine\.backend=transformers"):
                advice.check_capture(engine, config, target)
    advice.check_capture("transformers", config, target)


def test_an_unknown_target_keeps_its_commands_and_is_said_to_be_unknown(target_of, caplog, capsys):
    target = target_of("llama", "BrandNewForCausalLM")
    config = draft_for(target)
    advice.warn_of_serving_problems(config, target)
    advice.print_serving_advice("draft", config, target)
    assert serve_commands("draft", config, target).keys() == {"vllm", "sglang"}
    for text in (caplog.text, capsys.readouterr().out, model_card(config, target, 0, {})):
        assert all(f"whether {name} can draft for BrandNewForCausalLM" in text for name in ("vLLM", "SGLang"))
    advice.check_capture("vllm", config, target)


def test_a_config_without_architectures_is_judged_by_its_model_type(target_of, caplog):
    target = target_of("mistral3", None)
    config = draft_for(target)
    advice.warn_of_serving_problems(config, target)
    assert serve_commands("draft", config, target).keys() == {"vllm"}
    assert "must first name its class under `architectures`" in caplog.text
    with pytest.raises(UserError, match=r'Add "architectures": \["Mistral3ForConditionalGeneration"\]'):
        advice.check_capture("vllm", config, target)


@pytest.mark.parametrize("model", ["DeepseekV3", "DeepseekV32", "GlmMoeDsa", "Glm4MoeLite"])
def test_sglang_serves_eagle3_on_the_deepseek_family_only_from_layer_two(model, target_of):
    target = target_of("deepseek_v3", f"{model}ForCausalLM")
    assert "sglang" in serve_commands("draft", draft_for(target), target)
    assert "sglang" in serve_commands("draft", draft_for(target, "dflash", aux_layers=(3, 4)), target)
    for first in (1, 3):
        assert "sglang" not in serve_commands("draft", draft_for(target, aux_layers=(first, 4, 5)), target)


def test_sglang_reads_muse_glimmer_rightly_only_when_it_serves_dflash2(target_of):
    target = target_of("llama", "MuseGlimmerForConditionalGeneration")
    assert "sglang" not in serve_commands("draft", draft_for(target, "dflash"), target)
    assert "sglang" in serve_commands("draft", draft_for(target, "dflash2"), target)
    with pytest.raises(UserError, match="cannot capture"):
        advice.check_capture("sglang", draft_for(target, "dflash2"), target)


@pytest.mark.parametrize(
    ("name", "vllm", "sglang"),
    [
        ("eagle3", "0.20.0", "0.5.10"),
        ("eagle3-pruned", "0.22.0", "0.5.12"),  # has fc_norm and norm_output
        ("dflash", "0.22.0", "0.5.13"),
        ("dspark", "0.25.0", "0.5.16"),
        ("dflash2", "0.28.0", "0.5.19"),
        ("dflash-own-head", "0.31.0", "1.0.1"),
    ],
)
def test_least_versions_are_on_the_card_and_above_the_commands(name, vllm, sglang, target, capsys):
    config = make_config(name, target)
    advice.print_serving_advice("draft", config, target)
    assert min_versions(config) == {"vllm": vllm, "sglang": sglang, "llama.cpp": "11549"}
    for text in (capsys.readouterr().out, model_card(config, target, 0, {})):
        order = [f"vLLM {vllm} or later", "vllm serve", f"SGLang {sglang} or later", "sglang.launch_server"]
        assert sorted(order, key=text.index) == order
