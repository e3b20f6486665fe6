from types import SimpleNamespace

import pytest
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from draftsmith.evaluate import breakdown
from draftsmith.evaluate.breakdown import Trial
from draftsmith.evaluate.decode import Decoded
from draftsmith.evaluate.evaluation import EvalOptions, print_result, summarise
from tests import tiny


def trial(accepted, category="", prompt=1, tokens=(1,)):
    return Trial([0] * prompt, Decoded(list(tokens), accepted=accepted), 1.0, category=category, question="Q")


def table(groups):
    return [(group["name"], group["acceptance_length"], group["rounds"]) for group in groups]


def test_categories_pool_their_rounds_and_are_few():
    trials = [trial([0, 0, 1], "a"), trial([2], "b"), trial([3], "a"), trial([], "no rounds")]
    assert table(breakdown.by_category(trials)) == [("b", 3, 1), ("a", 2, 4)]
    groups = breakdown.by_category(trials + [trial([0], f"{n}" * 500) for n in range(100)])
    assert len(groups) == 20 and table(groups)[-1] == ("(83 others)", 1, 83)
    assert max(len(group["name"]) for group in groups) == 80


def test_a_round_counts_under_its_own_context_length():
    # The rounds start with 125, 128, 129 and 3,001 tokens.
    groups = breakdown.by_context([trial([2, 0, 3], prompt=124), trial([1], prompt=3000)])
    assert table(groups) == [("up to 128", 2, 2), ("129 to 256", 4, 1), ("2,049 to 4,096", 2, 1)]


@pytest.mark.parametrize(("long", "warns"), [([1] * 50, True), ([1] * 5, False), ([2] * 50, False)])
def test_a_fall_in_long_contexts_is_flagged(long, warns):
    result = summarise([trial([2] * 100), trial(long, prompt=3000)], 3, EvalOptions())
    assert ["3.00 to 2.00 in contexts over 2,048" in line for line in result["warnings"]] == [True] * warns


def test_the_sample_is_the_typical_answer_with_its_accepted_tokens_marked(capsys):
    tokenizer = tiny.make_tokenizer()
    tokens = [*tokenizer.encode("a[/]\x1bfg"), 257]
    trials = [trial([0]), trial([3, 0, 3], "[/red]\x1b", tokens=tokens), trial([3])]
    sample = breakdown.sample_answer(trials, SimpleNamespace(tokenizer=tokenizer, stop_ids={257}), 2.8)
    assert sample == {"prompt": "Q", "answer": "a[/]\x1bfg", "accepted": ".^^^..^"}
    print_result(summarise(trials, 3, EvalOptions()) | {"sample": sample})
    printed = capsys.readouterr().out
    assert r"a⟦[/]⟧\x1bf⟦g⟧" in printed and r"[/red]\x1b" in printed and "up to 128" in printed


def byte_fallback_tokenizer():
    """As SentencePiece's: an unfinished character spoils the whole run of bytes before it."""
    core = Tokenizer(models.BPE({f"<0x{byte:02X}>": byte for byte in range(256)}, [], byte_fallback=True))
    core.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    return PreTrainedTokenizerFast(tokenizer_object=core)


@pytest.mark.parametrize("make", [tiny.make_tokenizer, byte_fallback_tokenizer])
def test_a_character_is_marked_only_if_all_its_bytes_were_drafted(make):
    tokenizer, letters = make(), ["a", "語", "ж", "कि", "👩\u200d💻", "z"]
    tokens = tokenizer.encode("".join(letters))
    owners = [letter for letter in letters for _ in letter.encode()]
    for missed, owner in enumerate(owners):
        text, marks = breakdown.mark_characters(tokenizer, tokens, [n != missed for n in range(len(tokens))])
        assert text == "".join(letters)
        assert marks == [letter != owner for letter in letters for _ in letter]
