"""`eval` and `bench` beside `train`: before it, straight after it, and from the run's own recipe."""

import json
from dataclasses import replace

import pytest
from safetensors.torch import load_file

from draftsmith.cli import main
from draftsmith.data.corpus import prepare
from draftsmith.formats import read_draft, write_draft
from draftsmith.recipe.schema import TargetSection
from draftsmith.run.pipeline import train
from draftsmith.run_directory import RunDirectory
from draftsmith.target.info import read_target
from tests.bench.test_bench import run_json
from tests.bench.test_launch import script
from tests.report.pages import Page
from tests.runs import metrics_of, recipe_with, write_chats, write_recipe

SHORT = ("--max-new-tokens", 3, "--no-baseline")


@pytest.fixture(scope="module")
def exported(tmp_path_factory, tiny_target):
    return train(
        recipe_with(write_recipe(tmp_path_factory.mktemp("other"), tiny_target), "train.max_steps=0")
    )


@pytest.mark.parametrize("regenerate", [False, True])
def test_a_recipe_gives_the_chats_that_its_run_held_out(regenerate, recipe_file, tmp_path, capsys, serve):
    (tmp_path / "data").mkdir()
    for name in "abc":  # files share their row numbers
        rows = [{"prompt": f"{name}{number}?", "response": "Because."} for number in range(4)]
        (tmp_path / f"data/{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    with pytest.raises(SystemExit, match="draftsmith train"):
        main(["bench", str(recipe_file)])
    data = [
        f"data.train={tmp_path / 'data'}",
        "data.validation_fraction=0.25",
        f"data.regenerate={regenerate}",
    ]
    recipe = recipe_with(recipe_file, *data, "regenerate.max_new_tokens=4", "train.max_steps=0")
    run = train(recipe).parent
    (run / "held-out.jsonl").write_text("mine")

    result, said = run_json(capsys, "eval", recipe_file, "regenerate.temperature=0.5", *SHORT)
    assert (result["answers"], result["temperature"]) == (3, 0.5) and str(run / "report.html") in said
    urls = ["--baseline-url", (plain := serve()).url, "--url", serve().url]
    run_json(capsys, "bench", recipe_file, *urls, "--concurrency=1", "--max-new-tokens=3")
    prompts = [f"{name}{number}?" for name in "abc" for number in range(4)]
    asked = " ".join(plain.tokenizer.decode(body["prompt"]) for body in plain.asked)
    assert [prompt for prompt in prompts if prompt in asked] == [
        prompts[n] for n in prepare(recipe).validation
    ]
    page = Page(run / "report.html")
    assert "3 answers" in page["acceptance"] and "Tokens/s" in page["serving"]
    assert (run / "held-out.jsonl").read_text() == "mine"


def test_with_nothing_held_out_prompts_are_asked_for(recipe_file, capsys):
    train(recipe_with(recipe_file, "data.validation_fraction=0", "train.max_steps=0"))
    with pytest.raises(SystemExit, match="Give --prompts"):
        main(["eval", str(recipe_file)])
    chats = write_chats(recipe_file.with_name("validation.jsonl"), 2, seed=1)
    with pytest.raises(SystemExit, match="Give --prompts"):  # the run never held these out
        main(["eval", str(recipe_file), f"data.validation={chats}"])
    assert run_json(capsys, "eval", recipe_file, "--prompts", chats, *SHORT)[0]["answers"] == 2


def test_the_card_gains_the_held_out_acceptance_and_still_follows_the_run(recipe_file, capsys):
    keys = ["data.regenerate=true", "regenerate.max_new_tokens=4", "regenerate.temperature=0.5"]
    draft = train(recipe_with(recipe_file, *keys, "train.max_steps=1"))
    card = draft / "README.md"
    exported = card.read_text()
    validated = metrics_of(draft.parent)[-1]["validation"]["acceptance_length"]
    for fact in ("Random weights", "The target's answers, temperature 0.5", f"validation | {validated:.2f}"):
        assert f"{fact} |" in exported
    others = write_chats(recipe_file.with_name("others.jsonl"), 1, seed=1)
    given = ["--prompts", others, "--out", draft.parent, *SHORT]
    for each in (draft, RunDirectory(draft.parent).checkpoint(1)):  # neither needs --target
        assert run_json(capsys, "eval", "--draft", each, *given)[0]["answers"] == 1
    assert card.read_text() == exported
    length = run_json(capsys, "eval", recipe_file, *SHORT)[0]["acceptance_length"]
    assert f"| greedy | 3 | 3 | {length:.2f}" in card.read_text()
    train(recipe_with(recipe_file, *keys, "train.max_steps=2"))
    assert "| Steps | 2 |" in card.read_text() and "| greedy |" not in card.read_text()


def test_a_run_may_start_where_another_draft_was_measured(recipe_file, exported, capsys):
    run = recipe_file.with_name("run")
    run_json(capsys, "eval", recipe_file, "--draft", exported, "--out", run, *SHORT)
    before = (run / "eval.json").read_bytes()
    train(recipe_with(recipe_file, "train.max_steps=1"))
    assert (run / "eval.json").read_bytes() == before
    assert "made for another draft" in Page(run / "report.html")["acceptance"]


def test_the_runs_own_recipe_may_be_edited_and_a_slip_is_named_at_once(recipe_file, capsys):
    path = train(recipe_with(recipe_file, "train.max_steps=1")).with_name("recipe.yaml")
    path.write_text(path.read_text().replace("max_steps: 1", "max_steps: 2"), newline="\r\n")
    train(recipe_with(path))
    assert metrics_of(path.parent)[-1]["step"] == 2
    path.write_text(path.read_text().replace("  max_length: 4096\n", ""))
    assert run_json(capsys, "eval", path, *SHORT)[0]["answers"] == 3

    resolved = RunDirectory(path.parent).resolved_recipe  # which the report is made from
    resolved.write_text(resolved.read_text() + "[")
    files = ["--target", "absent", "--draft", str(path.with_name("draft")), "--prompts", "absent.jsonl"]
    with pytest.raises(SystemExit, match=f"{resolved.name} is not valid YAML"):
        main(["bench", *files])


def test_a_copy_of_the_targets_embedding_does_not_rule_out_sglang(recipe_file, exported, tiny_target, capsys):
    target, folder = read_target(TargetSection(model=tiny_target)), recipe_file.parent
    checkpoint = read_draft(str(exported), target)
    copy = {"embed_tokens.weight": load_file(f"{tiny_target}/model.safetensors")["model.embed_tokens.weight"]}
    write_draft(
        folder / "published",
        replace(checkpoint.config, own_embedding=True),
        checkpoint.tensors | copy,
        target,
    )
    given = [recipe_file, "--draft", folder / "published", "--out", folder / "out"]
    assert "sglang" in run_json(capsys, "eval", *given, *SHORT)[0]["serve_commands"]
    python = script(folder, '[ "$1" = -c ] && echo sglang || exit 3')
    with pytest.raises(SystemExit, match="SGLang server ended with status 3"):
        main(["bench", *map(str, given), "--python", str(python)])
