import json
import shlex
from dataclasses import replace

import pytest
from transformers import AutoConfig

from draftsmith.models.formats import serve_commands, serving_problems
from draftsmith.models.formats.card import model_card
from tests.formats.drafts import PORTABLE, SGLANG_ONLY, VARIANTS, VLLM_ONLY, make_config


@pytest.mark.parametrize("name", VARIANTS)
def test_commands_and_card_say_who_serves_the_draft(name, target):
    config = make_config(name, target)
    engines = {
        engine for engine, only in (("vllm", VLLM_ONLY), ("sglang", SGLANG_ONLY)) if name in PORTABLE | only
    }
    assert serve_commands("draft", config, target).keys() == engines
    assert {engine for engine, found in serving_problems(config, target).items() if not found} == engines
    card = model_card(config, target, 0, {})
    assert ("SGLang cannot serve" in card, "vllm serve" in card) == (
        "sglang" not in engines,
        "vllm" in engines,
    )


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


def test_problems_that_depend_on_shape_or_target(target):
    uneven = serving_problems(make_config("eagle3", target, heads=6), target)
    assert all("draft.heads" in problem for (problem,) in uneven.values())
    qwen2 = replace(target, config=AutoConfig.for_model("qwen2"))
    assert serve_commands("draft", make_config("dflash", target), qwen2).keys() == {"vllm"}
