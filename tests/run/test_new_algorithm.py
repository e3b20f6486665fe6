"""One table entry takes an algorithm from outside the package through every command."""

import json

import torch

from draftsmith import estimate, load_draft
from draftsmith.recipe.algorithms import ALGORITHMS
from draftsmith.run.pipeline import train
from draftsmith.run_directory import RunDirectory
from tests.run.test_run import run_json
from tests.runs import masters_of, recipe_with


def test_a_toy_algorithm_trains_exports_loads_and_decodes(recipe_file, tiny_target, monkeypatch, capsys):
    monkeypatch.setitem(ALGORITHMS, "toy", "tests.models.toy:Toy")
    options = ["data.regenerate=true", "regenerate.max_new_tokens=16", "data.max_rows=6", "train.lr=0.02"]
    options += ["data.validation_fraction=0", "train.max_steps=60", "train.precision=fp32"]
    recipe = recipe_with(recipe_file, "draft.algorithm=toy", *options)
    assert estimate(recipe, gpus=1)["fits"]
    folder = train(recipe)
    assert "No engine can serve it" in capsys.readouterr().out
    assert json.loads((folder / "config.json").read_text())["guesses"] == 3

    draft = load_draft(folder, tiny_target).draft
    trained = masters_of(recipe.output_dir)["guess.2.weight/master"]
    assert draft.config.algorithm == "toy" and torch.equal(draft.guess[2].weight, trained.bfloat16().float())
    arguments = ("--prompts", RunDirectory.of(recipe).regenerated, "--max-new-tokens", 16)
    result = run_json(capsys, "eval", recipe.output_dir / "recipe.yaml", *arguments)
    assert result["identical"] == result["answers"] == 6 and result["acceptance_length"] > 2
