"""Timed passes as a result, and that result as text."""

import itertools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from rich.console import Console
from rich.table import Column, Table

from draftsmith.bench.replay import Pass
from draftsmith.errors import printable
from draftsmith.evaluate.intervals import rate_ratio_interval
from draftsmith.report.comparison import Comparison, every_result, on_target, with_margin
from draftsmith.report.verdict import outcome
from draftsmith.target.generate import GenerationRequest
from draftsmith.wording import count

MAX_PAST_THE_END = 0.1  # share of a pass's tokens
NOISE = 1.1  # the factor by which two timings of the same work may differ
REMARKS = {"faster": "", "same": " (no clear gain)", "slower": " (slower)"}


@dataclass(frozen=True)
class Timing:
    concurrency: int
    draft_tokens: int | None  # 0 is no draft, and None a server that does not say
    timed: Pass
    repeats: Sequence[Pass] = ()  # further passes of the same requests

    @property
    def passes(self) -> list[Pass]:
        return [self.timed, *self.repeats]


def tokens_per_s(passes: Sequence[Pass]) -> float:
    return sum(each.tokens for each in passes) / sum(each.seconds for each in passes)


def summarise(
    timings: Sequence[Timing], requests: Sequence[GenerationRequest], stop_ids: Collection[int]
) -> dict[str, Any]:
    baselines = {timing.concurrency: timing for timing in timings if timing.draft_tokens == 0}
    runs = [_run(timing, baselines[timing.concurrency]) for timing in timings]
    runs.sort(key=lambda run: run["concurrency"])
    best = [
        max(load, key=lambda run: run["speedup"])
        for _, load in itertools.groupby(runs, lambda run: run["concurrency"])
    ]
    return {
        "runs": runs,
        "best": [{key: run[key] for key in ("concurrency", "draft_tokens", "speedup")} for run in best],
        "warnings": _doubts(timings, requests, stop_ids) + _implausible_speedups(runs),
    }


def _run(timing: Timing, baseline: Timing) -> dict[str, Any]:
    timed, acceptance, passes = timing.timed, timing.timed.acceptance, timing.passes
    pairs = enumerate(zip(passes, baseline.passes, strict=True))
    counts = [(at, (ours.tokens, ours.seconds, plain.tokens, plain.seconds)) for at, (ours, plain) in pairs]
    return {
        "concurrency": timing.concurrency,
        "draft_tokens": timing.draft_tokens,
        "requests": len(timed.answers),
        "tokens": timed.tokens,
        "tokens_per_s": tokens_per_s(passes),
        "ms_per_token": 1000 * sum(each.waited for each in passes) / sum(each.tokens for each in passes),
        "speedup": tokens_per_s(passes) / tokens_per_s(baseline.passes),
        "speedup_interval": None if timing is baseline else rate_ratio_interval(counts),
        "acceptance_length": acceptance.length if acceptance else None,
        "acceptance_per_position": acceptance.per_position if acceptance else None,
        "identical": sum(
            ours == plain for ours, plain in zip(timed.answers, baseline.timed.answers, strict=True)
        ),
    }


def _doubts(
    timings: Sequence[Timing], requests: Sequence[GenerationRequest], stop_ids: Collection[int]
) -> list[str]:
    def past_the_end(answer: list[int]) -> int:
        return next((len(answer) - end for end, token in enumerate(answer, 1) if token in stop_ids), 0)

    def is_as_asked(timed: Pass) -> bool:
        pairs = zip(timed.answers, itertools.cycle(requests))
        return all(len(answer) == request.max_new_tokens for answer, request in pairs)

    passes = [each for timing in timings for each in timing.passes]
    past = max(sum(map(past_the_end, timed.answers)) / timed.tokens for timed in passes)
    doubts = []
    if any(timing.draft_tokens != 0 and not timing.timed.acceptance for timing in timings):
        doubts.append(
            "The server with the draft counted no draft tokens. It has no draft, or its metrics are off."
        )
    if not all(map(is_as_asked, passes)):
        doubts.append(
            "A server did not keep to the lengths asked for, so the passes did not do the same work."
        )
    if past > MAX_PAST_THE_END:
        doubts.append(
            f"To keep the lengths equal, up to {past:.0%} of a pass's tokens came after an answer's end. "
            "Acceptance on those may not be typical."
        )
    if len(requests) < max(timing.concurrency for timing in timings):
        doubts.append(
            f"There are fewer prompts ({len(requests)}) than clients, so a batch held copies of one. "
            "Give more, above all for a mixture of experts."
        )
    return doubts


def _implausible_speedups(runs: list[dict[str, Any]]) -> list[str]:
    """A round costs at least one pass of the target, so a speed-up cannot exceed the acceptance length."""
    if any(run["speedup"] > NOISE * (run["acceptance_length"] or math.inf) for run in runs):
        return [
            "A speed-up is above its acceptance length, which the draft cannot explain. The machine was "
            "busy, or the servers differ in something else. Measure again."
        ]
    return []


def print_result(result: dict[str, Any]) -> None:
    """Each draft in full, and then side by side with any earlier results."""
    alternatives = result.get("alternatives", [])
    for each in (result, *alternatives):
        if alternatives:
            print(printable(f"\n{each['draft']}\n"))
        _print_in_full(each)
    compared = on_target(every_result(result), result.get("target_fingerprint"))
    if comparison := Comparison.of_bench(compared):
        comparison.print(Console(highlight=False))


def _print_in_full(result: dict[str, Any]) -> None:
    titles = ("Concurrency", "Draft tokens", "Tokens/s", "ms/token", "Acceptance")
    table = Table(*(Column(title, justify="right") for title in titles), "Speed-up", box=None)
    for run in result["runs"]:
        is_baseline, length = run["draft_tokens"] == 0, run["acceptance_length"]
        table.add_row(
            str(run["concurrency"]),
            "no draft" if is_baseline else str(run["draft_tokens"] or "?"),
            f"{run['tokens_per_s']:,.1f}",
            f"{run['ms_per_token']:,.2f}",
            f"{length:.2f}" if length else "",
            ""
            if is_baseline
            else with_margin(run["speedup"], run["speedup_interval"], "{:.2f}x")
            + REMARKS[outcome(run["speedup"])],
        )
    Console(highlight=False).print(table, "")
    for load in result["best"]:
        draft = count(load["draft_tokens"], "draft token") if load["draft_tokens"] else "the draft"
        gain = f"{load['speedup']:.2f}x with {draft}{REMARKS[outcome(load['speedup'])]}"
        verdict = "serve without the draft" if load["draft_tokens"] == 0 else gain
        print(f"At concurrency {load['concurrency']}: {verdict}.")
    if comparison := result["comparison"]:
        served, ours = comparison["served"], comparison["ours"]
        print(f"Acceptance length on the same answers: {served:.2f} served, {ours:.2f} here.")
    for warning in result["warnings"]:
        print(printable(f"Warning: {warning}"))
    command = result["serve_commands"].get(result["engine"])
    if command and any(outcome(load["speedup"]) == "faster" for load in result["best"]):
        print(printable(f"\nServe it with:\n\n# {result['serve_notes'][result['engine']]}\n{command}"))
