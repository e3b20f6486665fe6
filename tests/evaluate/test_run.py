import json

import pytest
import torch
from transformers import AutoModelForCausalLM

from draftsmith.data.template import ChatTemplate, load_template
from draftsmith.errors import UserError
from draftsmith.evaluate.decode import Decoded
from draftsmith.evaluate.evaluation import EvalOptions, Trial, evaluate, print_result, run_trials, summarise
from draftsmith.evaluate.loading import evaluate_files
from draftsmith.evaluate.prompts import read_prompts
from draftsmith.evaluate.subject import Subject
from draftsmith.formats import write_draft
from draftsmith.models.registry import build
from draftsmith.models.resolve import resolve_config
from draftsmith.recipe.schema import DraftSection, TargetSection
from draftsmith.target.model import load_target
from tests.data.chats import TRACE, TRACE_ROW, TRACE_TEMPLATE
from tests.runs import write_chats
from tests.target.helpers import reference_answer


@pytest.fixture(scope="module")
def parts(tiny_target):
    section = TargetSection(model=tiny_target)
    target, template = load_target(section, "cpu"), load_template(section, None, {})
    config = resolve_config(
        DraftSection(algorithm="dspark", layers=1, depth=3), target.info, template.tokenizer
    )
    return target, build(config, target.teacher), template


def prompts(tmp_path, *rows, limit=None):
    path = tmp_path / "prompts.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return read_prompts([str(path)], limit)


def test_a_second_turn_follows_the_generated_first_answer(parts, tiny_target, tmp_path):
    chats = prompts(tmp_path, {"text": "no"}, {"turns": ["One", "Two"]}, {"prompt": "Unread"}, limit=1)
    first, second = run_trials(*parts, chats, EvalOptions(max_new_tokens=6))
    assert (first.question, second.question, second.category) == ("One", "Two", "prompts.jsonl")
    tokenizer = parts[2].tokenizer
    said = [("user", "One"), ("assistant", tokenizer.decode(first.speculative.tokens)), ("user", "Two")]
    messages = [{"role": role, "content": content} for role, content in said]
    assert second.prompt == tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_dict=False
    )
    expected = reference_answer(AutoModelForCausalLM.from_pretrained(tiny_target), second.prompt, 6, [257])
    assert second.speculative.tokens == second.plain.tokens == expected


def test_every_turn_of_a_trace_follows_the_logged_history(parts, tmp_path):
    target, draft, template = parts
    (tmp_path / "chat.jinja").write_text(TRACE_TEMPLATE)
    template = ChatTemplate(template.tokenizer, tmp_path / "chat.jinja")
    options = EvalOptions(max_new_tokens=2, baseline=False)
    trials = run_trials(target, draft, template, prompts(tmp_path, TRACE_ROW), options)
    assert [template.tokenizer.decode(trial.prompt) for trial in trials] == [
        template.tokenizer.apply_chat_template(
            TRACE[:turn], TRACE_ROW["tools"], None, TRACE_TEMPLATE, True, tokenize=False, effort="low"
        )
        for turn in (1, 3, 5, 7)
    ]


def test_sampling_follows_the_seed_with_or_without_the_baseline(parts, tmp_path):
    def answers(**options):
        options = EvalOptions(max_new_tokens=6, temperature=1, sample_drafts=True, **options)
        return [
            t.speculative.tokens for t in run_trials(*parts, prompts(tmp_path, {"prompt": "Hi"}), options)
        ]

    assert answers() == answers(baseline=False) != answers(seed=1, baseline=False)


def test_a_confidence_that_no_draft_reaches_is_plain_decoding(parts, tmp_path):
    result = evaluate(
        *parts, prompts(tmp_path, {"prompt": "Hi"}), EvalOptions(max_new_tokens=6, min_confidence=1)
    )
    assert (result["drafted_tokens"], result["acceptance_length"], result["identical"]) == (0, 1, 1)
    assert result["target_passes"] == result["tokens"] == 6


def test_counts_are_pooled_over_rounds(capsys):
    trials = [
        Trial([0], Decoded([1] * 8, 4, [3, 3, 3], [3, 0, 1]), 1.0, Decoded([1] * 8), 3.0),
        Trial([0], Decoded([1] * 2, 2, [3], [2]), 1.0, Decoded([1, 2]), 1.0),
    ]
    result = summarise(trials, 3, EvalOptions())
    assert result["acceptance_length"] == 2.5
    assert result["acceptance_per_position"] == [0.75, 0.5, 0.25]
    assert (result["speedup"], result["identical"], result["target_passes"]) == (2, 1, 6)
    print_result(result)
    printed = capsys.readouterr().out
    assert "75% 50% 25%" in printed and "2.00x" in printed and "1 of 2" in printed


def test_files_with_nothing_to_answer_are_refused(parts, tmp_path):
    with pytest.raises(UserError, match=r"no prompt to answer.*prompts.jsonl:1"):
        prompts(tmp_path, {"text": "no"})
    with pytest.raises(UserError, match="no room"):
        evaluate(*parts, prompts(tmp_path, {"prompt": "x" * 3000}), EvalOptions())


@pytest.mark.parametrize("keys", [{"algorithm": "dflash"}, {"algorithm": "dspark", "confidence_head": False}])
def test_a_cut_off_is_refused_for_a_draft_without_confidence(keys, parts, tiny_target, tmp_path):
    target, _, template = parts
    config = resolve_config(DraftSection(layers=1, **keys), target.info, template.tokenizer)
    write_draft(tmp_path / "draft", config, build(config, target.teacher).state_dict(), target.info)
    files = str(tmp_path / "draft"), [str(write_chats(tmp_path / "chats.jsonl", 1))]
    with pytest.raises(UserError, match="--min-confidence needs"):
        evaluate_files(Subject(TargetSection(model=tiny_target), *files), EvalOptions(min_confidence=0.3))


def test_a_prompts_category_is_its_own_else_its_file(tmp_path):
    for name in ("a/same.jsonl", "b/same.jsonl", "other.jsonl"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text('{"prompt": "Hi"}')
    found = [prompt.category for prompt in read_prompts([str(tmp_path)])]
    assert found == [str(tmp_path / "a/same.jsonl"), str(tmp_path / "b/same.jsonl"), "other.jsonl"]
    rows = [{"prompt": "Hi", "category": value} for value in ("math\n", 0, ["a", "b"], None, " ")]
    found = [prompt.category for prompt in prompts(tmp_path, *rows)]
    assert found == ["math", "0", "a, b", "prompts.jsonl", "prompts.jsonl"]


def test_running_out_of_memory_names_the_remedies(parts, tiny_target, tmp_path, monkeypatch):
    def run_out(*arguments, **options):
        raise torch.OutOfMemoryError("Tried to allocate 2 GiB")

    target, draft, _ = parts
    write_draft(tmp_path / "draft", draft.config, draft.state_dict(), target.info)
    files = str(tmp_path / "draft"), [str(write_chats(tmp_path / "chats.jsonl", 1))]
    monkeypatch.setattr("draftsmith.evaluate.evaluation.decode", run_out)
    with pytest.raises(UserError, match=r"(?s)out of memory.*--max-new-tokens.*2 GiB"):
        evaluate_files(Subject(TargetSection(model=tiny_target), *files), EvalOptions())
