"""The tables of targets say what the engines' registries and classes say, and leave out none that matter."""

import json
from pathlib import Path

import pytest

from draftsmith.engines.registry import ENGINES
from draftsmith.engines.sglang import targets as sglang
from draftsmith.engines.vllm import targets as vllm
from draftsmith.errors import UserError
from tests.engines.test_versions import check_engine_version
from tests.models.cases import make_config

pytestmark = pytest.mark.engines

ALGORITHMS = ("eagle3", "dflash", "dflash2", "dspark")
SGLANG_TABLES = (
    sglang.EVERY_HOOK,
    sglang.EAGLE3_HOOK,
    sglang.DFLASH_HOOK,
    sglang.DSPARK_HOOK,
    sglang.NO_HOOK,
)
# These wrappers inherit an interface or a hook that only passes the call on to this language model.
VLLM_WRAPPERS = {
    "Exaone4_5_ForConditionalGeneration": "Exaone4ForCausalLM",
    "Qwen4ExpForConditionalGeneration": "Qwen4ExpForCausalLM",
    "Qwen4MoeForConditionalGeneration": "Qwen4ExpForCausalLM",
}
SGLANG_WRAPPERS = {"KimiK25ForConditionalGeneration": "DeepseekV3ForCausalLM"}
# It gives these another name as it reads their configs.
SGLANG_WRAPPERS |= dict.fromkeys(
    ["Qwen4ForConditionalGeneration", "Qwen4MoeForConditionalGeneration"], "Qwen4ExpForConditionalGeneration"
)
# Its hook takes only a list that ends with the state after the last layer, which no draft of ours reads.
INKLING2 = ("Inkling2ForConditionalGeneration", "Inkling2LoopForConditionalGeneration")


@pytest.fixture(scope="module")
def read(run_in, tmp_path_factory):
    def run(engine, wrappers):
        path = tmp_path_factory.mktemp(engine) / "classes.json"
        run_in(engine, "target_classes.py", engine, path)
        found = json.loads(path.read_text())
        found["classes"] |= {wrapper: found["classes"][inner] for wrapper, inner in wrappers.items()}
        return found

    return run


@pytest.fixture(scope="module")
def in_vllm(read):
    return read("vllm", VLLM_WRAPPERS)


@pytest.fixture(scope="module")
def in_sglang(read):
    return read("sglang", SGLANG_WRAPPERS)


def must_be_known(found):
    """Each causal model that both transformers and the engine have, and each wrapper that gives states."""
    classes = found["classes"]
    causal = {name for name in found["causal"] if classes.get(name) is not None}
    wrappers = {name for name in found["multimodal"] if classes.get(name)}
    # Assistants are drafts themselves, and MiniCPM-V picks its class only as it loads.
    return {name for name in causal | wrappers if "Assistant" not in name and "MiniCPMV" not in name}


def test_vllms_table_is_what_its_classes_say(in_vllm):
    assert in_vllm["version"] == ENGINES["vllm"].checked_version
    names = vllm.WITH_INTERFACE | vllm.WITHOUT_INTERFACE | must_be_known(in_vllm)
    expected = {name: in_vllm["classes"][name] for name in names}
    assert {name: ENGINES["vllm"].hands_over_states(name, "eagle3") for name in names} == expected
    assert not vllm.WITH_INTERFACE & vllm.WITHOUT_INTERFACE
    assert in_vllm["classes"]["TransformersForCausalLM"]


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_sglangs_table_is_what_its_classes_say(algorithm, in_sglang):
    assert in_sglang["version"] == ENGINES["sglang"].checked_version
    classes, listed = in_sglang["classes"], frozenset().union(*SGLANG_TABLES)
    assert len(listed) == sum(map(len, SGLANG_TABLES))
    hooks = {"eagle3": {"eagle3"}, "dspark": {"dspark", "dflash"}}.get(algorithm, {"dflash"})
    names, fallback = listed | must_be_known(in_sglang), classes["TransformersForCausalLM"]
    expected = {
        name: bool(hooks & classes.get(name, fallback).keys()) and name not in INKLING2 for name in names
    }
    method = make_config(algorithm).serving()["sglang"].method
    assert {name: ENGINES["sglang"].hands_over_states(name, method) for name in names} == expected


def test_sglangs_hooks_that_count_layers_differently_are_listed(in_sglang):
    def not_adding_one(hook):
        found = {name for name, hooks in in_sglang["classes"].items() if hooks.get(hook)}
        return {name for name in found if not name.endswith(("NextN", "Eagle"))}  # those are drafts

    assert not_adding_one("eagle3") == sglang.EAGLE3_FROM_BOUNDARY_TWO
    assert not_adding_one("dflash") == sglang.DFLASH_ONE_LAYER_EARLY


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_the_version_of_a_real_environment_is_read(engine):
    python = str(Path(__file__).parents[2] / f".venv-{engine}/bin/python")
    check_engine_version(python, engine, ENGINES[engine].min_capture_version, "Capture")
    with pytest.raises(UserError, match=f"has {ENGINES[engine].checked_version}"):
        check_engine_version(python, engine, "99", "Capture")


def test_samples_have_the_ids_of_mistrals_own_tokenizer(run_in, tmp_path):
    run_in("vllm", "mistral_ids.py", tmp_path)
