"""Measure a draft: how much of it the target accepts, and how much time that saves."""

import time
from collections.abc import Iterator, Sequence
from typing import Annotated, Any

import torch
from pydantic import BeforeValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveInt
from rich.console import Console
from rich.progress import track
from rich.table import Table
from rich.text import Text

from draftsmith.data.show import bracketed
from draftsmith.data.template import ChatTemplate
from draftsmith.data.unusable import Reasons, UnusableRow
from draftsmith.errors import printable
from draftsmith.evaluate import breakdown, intervals
from draftsmith.evaluate.breakdown import Trial
from draftsmith.evaluate.decode import Decoded, Verifier, decode
from draftsmith.evaluate.prompts import Prompt
from draftsmith.models.draft import Draft
from draftsmith.recipe.schema import Fraction, Section
from draftsmith.regenerate.conversation import Conversation
from draftsmith.report.comparison import Comparison, every_result, on_target, with_margin
from draftsmith.report.page import pieces
from draftsmith.target.model import Target
from draftsmith.target.sampling import Sampling
from draftsmith.wording import count

WARM_UP_TOKENS = 8
WITH_COMMAS = BeforeValidator(lambda values: ",".join(map(str, values)).split(","))

Depth = Annotated[int, Field(ge=1, le=64)]


class AnswerOptions(Section):
    """How `eval` and `bench` answer prompts. cli/measuring.py describes each option."""

    max_new_tokens: Annotated[int, Field(ge=2)] = 256  # the first token comes from the prefill, with no draft
    temperature: NonNegativeFloat = 0.0
    top_k: PositiveInt | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0


class EvalOptions(AnswerOptions):
    sample_drafts: bool = False  # as in vLLM, draft tokens are by default the most likely ones
    min_confidence: Fraction = 0.0
    baseline: bool = True
    seed: NonNegativeInt = 0


class Depths(Section):
    depth: Annotated[tuple[Depth, ...], WITH_COMMAS] = ()


def evaluate(
    target: Target, draft: Draft, template: ChatTemplate, prompts: Sequence[Prompt], options: EvalOptions
) -> dict[str, Any]:
    trials = list(run_trials(target, draft, template, prompts, options))
    return result_of(trials, draft.config.depth, template, options)


def result_of(
    trials: Sequence[Trial], depth: int, template: ChatTemplate, options: EvalOptions
) -> dict[str, Any]:
    result = summarise(trials, depth, options)
    return result | {"sample": breakdown.sample_answer(trials, template, result["acceptance_length"])}


def decode_prompt(
    target: Target,
    draft: Draft | None,
    prompt: list[int],
    limit: int,
    stop_ids: set[int],
    options: EvalOptions,
    number: int = 0,
) -> Decoded:
    """Each `number` draws other samples from the same seed."""
    generator = torch.Generator(target.device).manual_seed(hash((options.seed, number)))
    verifier = Verifier(Sampling.of(options), options.sample_drafts, generator)
    return decode(target, draft, prompt, verifier, limit, stop_ids, options.min_confidence)


def run_trials(
    target: Target, draft: Draft, template: ChatTemplate, prompts: Sequence[Prompt], options: EvalOptions
) -> Iterator[Trial]:
    """Every turn of every chat. Outside a trace, a later turn follows the new answers, even cut ones."""

    def timed(proposer: Draft | None, prompt: list[int], limit: int) -> tuple[Decoded, float]:
        start = time.perf_counter()  # `decode` ends by reading tokens back, so a GPU has caught up
        result = decode_prompt(target, proposer, prompt, limit, template.stop_ids, options, answers)
        return result, time.perf_counter() - start

    answers = 0
    skipped = Reasons()
    console = Console(stderr=True)
    shown = track(prompts, "Evaluating", console=console, transient=True, disable=not console.is_terminal)
    for number, chat in enumerate(shown, 1):
        conversation = Conversation.of(chat, template, options.max_new_tokens, target.max_positions)
        while conversation.has_next_turn:
            try:
                turn = conversation.next_turn()
            except UnusableRow as error:
                skipped.add(f"prompt {number}", error)
                break
            if options.baseline and not answers:  # warm up
                timed(draft, turn.prompt, WARM_UP_TOKENS)
                timed(None, turn.prompt, WARM_UP_TOKENS)
            # Whichever goes first pays for any kernel built for this prompt's length, so they take turns.
            plain: tuple[Decoded | None, float] = None, 0.0
            if options.baseline and answers % 2 == 1:
                plain = timed(None, turn.prompt, turn.max_new_tokens)
            speculative, seconds = timed(draft, turn.prompt, turn.max_new_tokens)
            if options.baseline and answers % 2 == 0:
                plain = timed(None, turn.prompt, turn.max_new_tokens)
            conversation.add_answer(speculative.tokens)
            answers += 1
            question = conversation.messages[-2]["content"]
            yield Trial(turn.prompt, speculative, seconds, *plain, chat.category, question, number)
    if not answers:
        raise skipped.error("None of the prompts can be answered.", "prompt")
    skipped.warn("prompt", "could not be answered")


def summarise(trials: Sequence[Trial], depth: int, options: EvalOptions) -> dict[str, Any]:
    accepted = [length for trial in trials for length in trial.speculative.accepted]
    rounds = max(len(accepted), 1)
    tokens = sum(len(trial.speculative.tokens) for trial in trials)
    by_context = breakdown.by_context(trials)
    result: dict[str, Any] = {
        "acceptance_length": 1 + sum(accepted) / rounds,
        "acceptance_interval": intervals.acceptance_interval(trials),
        "depth": depth,
        # The share of all rounds that got this far, as vLLM reports it.
        "acceptance_per_position": [sum(length > at for length in accepted) / rounds for at in range(depth)],
        "acceptance_by_category": breakdown.by_category(trials),
        "acceptance_by_context": by_context,
        "longest_context": max(len(trial.prompt) + len(trial.speculative.tokens) for trial in trials),
        "warnings": breakdown.context_warnings(by_context),
        **options.model_dump(include=EvalOptions.model_fields.keys() - {"baseline"}),
        "answers": len(trials),
        "tokens": tokens,
        "rounds": len(accepted),
        "drafted_tokens": sum(sum(trial.speculative.drafted) for trial in trials),
        "accepted_tokens": sum(accepted),
        "target_passes": sum(trial.speculative.target_passes for trial in trials),
        "tokens_per_s": tokens / sum(trial.seconds for trial in trials),
    }
    if pairs := [(trial.speculative.tokens, trial.plain.tokens) for trial in trials if trial.plain]:
        plain_rate = sum(len(plain) for _, plain in pairs) / sum(trial.plain_seconds for trial in trials)
        result["baseline_tokens_per_s"] = plain_rate
        result["speedup"] = result["tokens_per_s"] / plain_rate
        result["speedup_interval"] = intervals.speedup_interval(trials)
        if Sampling.of(options).is_greedy:
            result["identical"] = sum(ours == plain for ours, plain in pairs)
    return result


def print_result(result: dict[str, Any]) -> None:
    """One result in full, or several as a table. The table also holds any earlier ones."""
    console, alternatives = Console(highlight=False), result.get("alternatives", [])
    if not alternatives:
        _print_in_full(result, console)
    if comparison := Comparison.of_eval(on_target(every_result(result), result.get("target_fingerprint"))):
        comparison.print(console)
    for each in (result, *alternatives):
        which = f"{each['draft']} at depth {each['depth']}: " if alternatives else ""
        for warning in each["warnings"]:
            console.print(Text(printable(f"Warning: {which}{warning}")))


def _print_in_full(result: dict[str, Any], console: Console) -> None:
    answers = count(result["answers"], "answer")
    length = with_margin(result["acceptance_length"], result["acceptance_interval"])
    by_position = " ".join(f"{share:.0%}" for share in result["acceptance_per_position"])
    table = Table(show_header=False, box=None)
    table.add_row("Acceptance length", f"{length} tokens a round, the target's own included")
    table.add_row("Accepted by position", by_position)
    table.add_row("Generated", f"{count(result['tokens'], 'token')} in {answers}")
    table.add_row("Target passes", f"{result['target_passes']:,}")
    table.add_row("Tokens/s", f"{result['tokens_per_s']:.1f}")
    if "speedup" in result:
        slower = " (slower)" if result["speedup"] < 1 else ""
        table.add_row("Tokens/s, no draft", f"{result['baseline_tokens_per_s']:.1f}")
        table.add_row(
            "Speed-up", with_margin(result["speedup"], result["speedup_interval"], "{:.2f}x") + slower
        )
    if "identical" in result:
        table.add_row("Same text as the target", f"{result['identical']} of {answers}")
    console.print(table)
    if result["acceptance_interval"]:
        console.print(" ± gives a 95% confidence interval.")
    for title, key in (("Category", "acceptance_by_category"), ("Context tokens", "acceptance_by_context")):
        console.print("", _groups_table(title, result[key]))
    if sample := result.get("sample"):
        console.print(
            "\nA typical answer, with accepted draft tokens in ⟦brackets⟧:",
            bracketed(pieces(sample)),
            sep="\n",
        )
    if result.get("identical", result["answers"]) < result["answers"]:
        console.print(
            "In 16 bits, rounding breaks near ties differently from pass to pass. Use float32 to compare."
        )


def _groups_table(title: str, groups: list[breakdown.Group]) -> Table:
    table = Table(title, box=None)
    table.add_column("Acceptance length", justify="right")
    table.add_column("Rounds", justify="right")
    for group in groups:
        name = Text(printable(group["name"]))
        table.add_row(name, f"{group['acceptance_length']:.2f}", f"{group['rounds']:,}")
    return table
