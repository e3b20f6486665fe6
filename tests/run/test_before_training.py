"""What a run says from the target's config and tokenizer, before it needs any weights."""

import json
import logging
import shutil

import pytest
from transformers import AutoConfig

from draftsmith.errors import UserError
from draftsmith.recipe.schema import TargetSection
from draftsmith.run.pipeline import train
from draftsmith.target.info import longest_sample, model_loader, read_target
from tests.runs import recipe_with


@pytest.fixture
def weightless(tiny_target, tmp_path):
    return shutil.copytree(tiny_target, tmp_path / "target", ignore=shutil.ignore_patterns("*.safetensors"))


def test_data_whose_answers_are_all_cut_off_is_refused(weightless, recipe_file):
    with pytest.raises(
        UserError, match=r"24 rows could not be used, because no answer is left within data\.max_length"
    ):
        train(recipe_with(recipe_file, f"target.model={weightless}", "data.max_length=8"))


def test_a_draft_that_an_engine_cannot_serve_is_announced(weightless, recipe_file, caplog):
    with caplog.at_level(logging.WARNING), pytest.raises(UserError, match="Cannot load"):
        train(
            recipe_with(
                recipe_file, f"target.model={weightless}", "draft.algorithm=dflash", "draft.vocab_size=64"
            )
        )
    assert "SGLang" in caplog.text


def test_a_config_is_loaded_once_until_it_changes(weightless, recipe_file, monkeypatch):
    loads, load = [], AutoConfig.from_pretrained
    monkeypatch.setattr(AutoConfig, "from_pretrained", lambda *a, **k: loads.append(a) or load(*a, **k))
    section, file = TargetSection(model=str(weightless)), weightless / "config.json"
    model_loader(section)[1].hidden_size = 1
    assert read_target(section).hidden_size == 32 and len(loads) == 1
    file.write_text(json.dumps(json.loads(file.read_text()) | {"max_position_embeddings": 48}))
    recipes = [
        recipe_with(recipe_file, f"target.model={weightless}", f"data.max_length={n}") for n in (40, 50)
    ]
    assert [longest_sample(recipe) for recipe in recipes] == [40, 48] and len(loads) == 2
