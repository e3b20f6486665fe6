import json
import logging
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from draftsmith.data.rows import parse_row
from draftsmith.data.template import load_template
from draftsmith.errors import UserError
from draftsmith.recipe.schema import EngineSection, Recipe
from draftsmith.regenerate import answerers
from draftsmith.regenerate.regeneration import regenerate
from draftsmith.run_directory import RunDirectory
from draftsmith.target.model import load_target
from tests import tiny
from tests.target.helpers import reference_answer

PROMPTS = [{"prompt": "Why? " * (10 - number), "response": "old"} for number in range(10)]


@pytest.fixture(scope="module")
def terse_target(tmp_path_factory):
    """Ends its answers within a few tokens, since a third of its vocabulary stops it."""
    return str(tiny.save_target(tmp_path_factory.mktemp("terse"), eos_token_id=list(range(170, 272))))


@pytest.fixture
def make(tmp_path, tiny_target):
    def recipe(rows, model=tiny_target, data=None, **options):
        path = tmp_path / "chats.jsonl"
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return Recipe(
            target={"model": model},
            data={"train": str(path)} | (data or {}),
            regenerate={"max_new_tokens": 5, "batch_size": 4} | options,
            output_dir=tmp_path / "run",
        )

    return recipe


def written(recipe):
    return [json.loads(line) for line in RunDirectory.of(recipe).regenerated.read_text().splitlines()]


def test_each_turn_follows_the_new_answers_and_is_trained_as_generated(make, terse_target):
    old = [
        {"role": role, "content": f"old {n}"} for n, role in enumerate(["user", "assistant"] * 2 + ["user"])
    ]
    recipe = make([{"messages": old}], terse_target, max_new_tokens=40)
    summary = regenerate(recipe)
    (row,) = written(recipe)
    messages = row["messages"]
    assert (summary["answers"], summary["cut"], messages[::2]) == (3, 0, old[::2])
    tokenizer = AutoTokenizer.from_pretrained(terse_target)
    model = AutoModelForCausalLM.from_pretrained(terse_target)
    generated = []
    for turn in (1, 3, 5):
        prompt = tokenizer.apply_chat_template(messages[:turn], add_generation_prompt=True, return_dict=False)
        answer = reference_answer(model, prompt, 40, range(170, 272))
        assert (messages[turn]["token_ids"], messages[turn]["content"]) == (
            answer,
            tokenizer.decode(answer[:-1]),
        )
        generated += answer
    samples = list(load_template(recipe.target, None, {}).samples(parse_row(row)))
    assert [t for s in samples for t, kept in zip(s.tokens, s.mask, strict=True) if kept] == generated


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_torn_file_resumes_to_the_same_bytes(make, temperature):
    recipe = make(PROMPTS + PROMPTS[:1], temperature=temperature)
    regenerate(recipe)
    whole = RunDirectory.of(recipe).regenerated.read_bytes()
    rows = written(recipe)
    assert [row["messages"][0]["content"] for row in rows] == [row["prompt"] for row in PROMPTS + PROMPTS[:1]]
    assert (rows[0]["messages"] == rows[-1]["messages"]) == (temperature == 0)
    lines = whole.splitlines(keepends=True)
    for torn in (lines[0][:5], lines[0][:-1]):
        RunDirectory.of(recipe).regenerated.write_bytes(b"".join(lines[:5:-1]) + torn)
        summary = regenerate(recipe)
        assert (summary["resumed"], summary["generated"]) == (5, 6)
        assert RunDirectory.of(recipe).regenerated.read_bytes() == whole


def test_reordered_input_resumes_exactly_the_rest(make):
    regenerate(make(PROMPTS[:5]))
    recipe = make(PROMPTS[::-1])
    summary = regenerate(recipe)
    assert (summary["resumed"], summary["generated"], summary["rows"]) == (5, 5, 10)


def test_chats_that_leave_the_input_are_not_trained_on_and_not_lost(make):
    recipe = make(PROMPTS)
    regenerate(recipe)
    whole = written(recipe)
    for _ in range(2):
        assert regenerate(make(PROMPTS[:3]))["stale"] == 7 and written(recipe) == whole[:3]
        assert regenerate(make(PROMPTS))["generated"] == 0 and written(recipe) == whole
    (unused,) = RunDirectory.of(recipe).regenerated.parent.glob("*.unused-*")
    assert len(unused.read_text().splitlines()) == 7


def test_a_finished_file_needs_no_weights(make, tmp_path):
    model = tiny.save_target(tmp_path / "model")
    recipe = make([*PROMPTS[:2], {"prompt": "x" * 5000}], str(model))
    regenerate(recipe)
    (model / "model.safetensors").unlink()
    assert regenerate(recipe)["resumed"] == 2


def test_commands_that_start_together_write_each_row_once(make):
    recipe = make(PROMPTS)
    with ThreadPoolExecutor(2) as pool:
        summaries = list(pool.map(regenerate, [recipe] * 2))
    assert sorted(summary["generated"] for summary in summaries) == [0, 10] and len(written(recipe)) == 10


def test_unusable_rows_and_cut_answers_are_counted(make):
    rows = [{"turns": ["One", "Two"]}, {"text": "no"}, {"prompt": "x" * 99}, {"prompt": "x" * 43}, [1]]
    recipe = make(rows, data={"max_length": 64})
    summary = regenerate(recipe)
    places = {reason: entry["places"][0][-2:] for reason, entry in summary["dropped"].items()}
    assert sorted(places.values()) == [":2", ":3", ":5"]
    assert any("64 tokens" in reason for reason in places)
    assert summary["cut"] == 2
    assert [[len(m["token_ids"]) for m in row["messages"][1:]] for row in written(recipe)] == [[5], [2]]
    with pytest.raises(UserError, match=r"No row.*\n.*no prompt"):
        regenerate(make(rows[1:2], data={"max_length": 64}))


def test_other_settings_are_refused_by_name(make, terse_target):
    recipe = make(PROMPTS[:1])
    regenerate(recipe)
    before = RunDirectory.of(recipe).regenerated.read_bytes()
    changes = {
        "target.model": {"model": terse_target},
        "regenerate.temperature": {"temperature": 0.5},
        "data.template_options": {"data": {"template_options": {"enable_thinking": False}}},
    }
    for key, change in changes.items():
        with pytest.raises(UserError, match=key):
            regenerate(make(PROMPTS, **change))
    assert RunDirectory.of(recipe).regenerated.read_bytes() == before


@pytest.mark.parametrize("text", ['{"prompt": "mine"}\n', "notes without a newline"])
def test_a_foreign_file_is_left_alone(make, tmp_path, text):
    (tmp_path / "mine").write_text(text)
    with pytest.raises(UserError, match="line 1, was not written"):
        regenerate(make(PROMPTS, output=tmp_path / "mine"))
    assert (tmp_path / "mine").read_text() == text


@pytest.mark.parametrize(
    ("source", "output"), [("chats.jsonl",) * 2, ("", "a/b.jsonl"), ("*.jsonl", "b.jsonl")]
)
def test_output_among_the_inputs_is_refused(make, tmp_path, source, output):
    recipe = make(PROMPTS, data={"train": str(tmp_path / source)}, output=tmp_path / output)
    with pytest.raises(UserError, match="both input"):
        regenerate(recipe)
    assert [len(path.read_text().splitlines()) for path in tmp_path.rglob("*.jsonl")] == [10]


def test_validation_without_answers_is_refused_before_anything_is_generated(make, tmp_path):
    (tmp_path / "held.jsonl").write_text('{"prompt": "Why?"}\n')
    recipe = make(PROMPTS[:1], data={"regenerate": True, "validation": str(tmp_path / "held.jsonl")})
    with pytest.raises(UserError, match=r"data\.validation has a usable answer"):
        regenerate(recipe)
    assert not RunDirectory.of(recipe).regenerated.exists()
    (tmp_path / "held.jsonl").write_text('{"prompt": "Why?", "response": "Because."}\n')
    assert regenerate(recipe)["generated"] == 1


def test_running_out_of_memory_names_the_setting_and_keeps_the_answers(make, monkeypatch):
    recipe = make(PROMPTS)
    target = load_target(recipe.target, "cpu")
    logits = target.logits

    def fail_after_a_batch(final):
        if len(written(recipe)) >= 4:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return logits(final)

    monkeypatch.setattr(target, "logits", fail_after_a_batch)
    with pytest.raises(UserError, match=r"Lower regenerate\.batch_size from 4"):
        regenerate(recipe, target)
    assert regenerate(recipe)["resumed"] == 4


def test_a_finished_file_is_recognised_without_parsing_it_or_the_input(make, monkeypatch):
    rows = [*PROMPTS[:3], {"text": "no prompt"}]
    first = regenerate(recipe := make(rows))
    with monkeypatch.context() as patch:
        for name in ("read_rows", "RegeneratedFile"):
            patch.delattr(f"draftsmith.regenerate.regeneration.{name}")
        summary = regenerate(recipe)
    assert summary == first | {"resumed": 3, "generated": 0, "answers": 0, "tokens": 0, "cut": 0}
    assert regenerate(make([*rows, PROMPTS[3]]))["generated"] == 1
    RunDirectory.of(recipe).regenerated.unlink()
    assert regenerate(recipe)["generated"] == 4


@pytest.mark.parametrize(
    ("given", "replicas"),
    [
        ({}, 8),
        ({"tensor_parallel": 4}, 2),
        ({"gpus": [5, 6, 7]}, 3),
        ({"replicas": 1}, 1),
        ({"tensor_parallel": 16}, 1),
    ],
)
def test_a_started_engine_takes_every_gpu_unless_told_otherwise(given, replicas, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    assert answerers.on_every_gpu(EngineSection(**given)).replicas == replicas


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_an_installed_engine_is_suggested_on_a_gpu(make, device, tmp_path, monkeypatch, caplog):
    (tmp_path / "vllm.py").touch()
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(answerers, "default_device", lambda: torch.device(device))
    with caplog.at_level(logging.INFO, "draftsmith"):
        answerers.suggest_engine(make(PROMPTS))
    assert ("engine.backend=vllm" in caplog.text) == (device == "cuda")
