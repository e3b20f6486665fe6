"""What `prepare` prints."""

import itertools
from typing import Any

from rich.console import Console
from rich.text import Text

from draftsmith.data.corpus import Corpus
from draftsmith.data.unusable import Reasons
from draftsmith.errors import printable


def print_summary(corpus: Corpus) -> None:
    summary = corpus.summary
    lines = [
        f"{summary['samples']:,} samples ({len(corpus.validation):,} for validation) "
        f"from {summary['rows'] - summary['dropped']:,} of {summary['rows']:,} rows: "
        f"{summary['tokens']:,} tokens, {summary['supervised_tokens']:,} supervised."
    ]
    if summary["cut"]:
        lines.append(f"Rows cut at data.max_length: {summary['cut']:,}.")
    if summary["without_tool_calls"]:
        lines.append(
            f"Rows whose tool calls the chat template leaves out: {summary['without_tool_calls']:,}."
        )
    if summary["dropped"]:
        lines.append(f"Rows dropped: {summary['dropped']:,}, all listed in {summary['dropped_file']}")
    Console(soft_wrap=True).print(Text(printable("\n".join(lines + describe_dropped(summary)))))


def describe_dropped(summary: dict) -> list[str]:
    lines = [printable(f"  {line}") for line in Reasons(summary["reasons"]).lines()]
    if summary["copies"]:
        lines.append(f"Rows left out so that no held-out chat is trained on: {summary['copies']:,}.")
    return lines


def print_samples(corpus: Corpus, tokenizer: Any, count: int) -> None:
    """Samples spread evenly over the corpus. Supervised tokens are green, and within ⟦ ⟧."""
    console = Console(soft_wrap=True)
    total = len(corpus.lengths)
    count = min(count, total)
    for index in (step * total // count for step in range(count)):
        tokens, mask = corpus.tokens(index), corpus.mask(index)
        text = Text()
        text.append(f"\nSample {index}: {len(tokens):,} tokens, {mask.sum():,} ⟦supervised⟧\n", "bold")
        for is_supervised, run in itertools.groupby(zip(mask, tokens, strict=True), lambda pair: pair[0]):
            piece = printable(tokenizer.decode([int(token) for _, token in run]))
            text.append(f"⟦{piece}⟧" if is_supervised else piece, "green" if is_supervised else None)
        console.print(text)
