"""Rows to samples that fit the limits, in one process or several."""

import hashlib
import itertools
import logging
import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, field

import numpy as np

from draftsmith.data.completions import completion_sample
from draftsmith.data.copies import turn_keys
from draftsmith.data.rows import Chat, Completion, Text, parse_row
from draftsmith.data.sources import Row
from draftsmith.data.template import Sample, load_template
from draftsmith.data.unusable import UnusableRow
from draftsmith.errors import UserError
from draftsmith.prefixes import common_length
from draftsmith.recipe.schema import Recipe
from draftsmith.target.info import longest_sample, read_target

BATCH_ROWS = 64
MAX_WORKERS = 16
# A worker spends seconds on imports, so it is started only for this much input.
BYTES_PER_WORKER = 32 << 20
NO_TOKENS = np.empty(0, np.int32)


class Branches:
    """A row's samples, as int32 tokens and a bool mask. Each is held without the start that it has in common
    with the one before, since a template that rewrites history repeats a chat once for each turn."""

    def __init__(self) -> None:
        self._tails: list[tuple[int, np.ndarray, np.ndarray]] = []
        self._last = NO_TOKENS

    def append(self, tokens: np.ndarray, mask: np.ndarray) -> None:
        common = common_length(tokens, self._last) if self._tails else 0
        self._tails.append((common, tokens[common:].copy(), mask[mask.argmax() :].copy()))
        self._last = tokens

    def __len__(self) -> int:
        return len(self._tails)

    def __iter__(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        tokens = NO_TOKENS
        for common, tail, answers in self._tails:
            tokens = np.concatenate([tokens[:common], tail])
            yield tokens, np.concatenate([np.zeros(len(tokens) - len(answers), bool), answers])


@dataclass
class Tokenised:
    """One row's samples, or why it has none."""

    source: str
    number: int
    samples: Branches = field(default_factory=Branches)
    key: int = 0  # a hash of the row's first message, which decides its side of the split
    turn_keys: list[int] = field(default_factory=list)  # by which its copies are found
    is_cut: bool = False
    loses_calls: bool = False
    loses_reasoning: bool = False
    problem: UnusableRow | None = None


class RowTokeniser:
    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self.template = load_template(recipe.target, recipe.data.chat_template, recipe.data.template_options)
        self.vocab_size, self.max_length = read_target(recipe.target).vocab_size, longest_sample(recipe)

    def __call__(self, row: Row) -> Tokenised:
        result = Tokenised(row.source, row.number)
        limit = self.max_length
        try:
            parsed = parse_row(row.value)
            opening: object
            samples: Iterable[Sample]
            if isinstance(parsed, Chat):
                samples = self.template.samples(parsed, limit)
                opening = next(message["content"] for message in parsed.messages if message["role"] == "user")
                has_calls = any("tool_calls" in message for message in parsed.messages)
                result.loses_calls = has_calls and not self.template.renderer.renders_calls
            elif isinstance(parsed, Completion):
                samples, opening = [completion_sample(parsed, self.template)], parsed.prompt
            elif isinstance(parsed, Text):
                samples, opening = [self.template.text_sample(parsed.text)], parsed.text
            else:
                samples, opening = [Sample(parsed.ids, parsed.mask)], parsed.ids
            result.key = int.from_bytes(hashlib.sha256(str(opening).encode()).digest()[:7])
            result.turn_keys = turn_keys(parsed)
            for sample in samples:
                result.is_cut |= True in sample.mask[limit:]
                result.loses_reasoning |= sample.loses_reasoning
                if fitted := self._fit(sample, limit):
                    result.samples.append(*fitted)
            if not result.samples and result.is_cut:
                raise UnusableRow("no answer is left within data.max_length")
            if not result.samples:
                raise UnusableRow("no two adjacent tokens are supervised")
        except UnusableRow as problem:
            return Tokenised(row.source, row.number, problem=problem)
        return result

    def _fit(self, sample: Sample, limit: int) -> tuple[np.ndarray, np.ndarray] | None:
        if sample.tokens and (min(sample.tokens) < 0 or max(sample.tokens) >= self.vocab_size):
            raise UnusableRow(
                "token ids outside the target's vocabulary", f"it has {self.vocab_size} entries"
            )
        mask = bytes(sample.mask[:limit]).rstrip(b"\0")
        # A draft starts from one supervised token, with a hidden state before it, and predicts the next.
        if b"\1\1" not in mask[1:]:
            return None
        return np.array(sample.tokens[: len(mask)], np.int32), np.frombuffer(mask, bool)


def count_workers(input_bytes: int) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min(cores, MAX_WORKERS, input_bytes // BYTES_PER_WORKER))


def tokenise(tokeniser: RowTokeniser, rows: Iterable[Row], workers: int) -> Iterator[Tokenised]:
    """In the rows' order, whatever the number of workers."""
    if workers == 1:
        yield from map(tokeniser, rows)
        return
    # Spawned, because a fork would copy the locks that torch's and the tokenizer's threads hold.
    context = multiprocessing.get_context("spawn")
    rows = iter(rows)
    pending: deque[Future] = deque()
    try:
        with ProcessPoolExecutor(workers, context, _start_worker, (tokeniser.recipe,)) as pool:
            while batch := list(itertools.islice(rows, BATCH_ROWS)):
                pending.append(pool.submit(_tokenise_batch, batch))
                if len(pending) > 4 * workers:
                    yield from pending.popleft().result()
            for future in pending:
                yield from future.result()
    except BrokenProcessPool:
        raise UserError(
            "A tokenising process died. Check free memory, and that a script that calls Draftsmith "
            "does so under `if __name__ == '__main__':`."
        ) from None


_worker: RowTokeniser


def _start_worker(recipe: Recipe) -> None:
    def exit_with_parent() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    global _worker
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent winds the pool down
    logging.disable()  # the parent has given the same warnings
    threading.Thread(target=exit_with_parent, daemon=True).start()
    _worker = RowTokeniser(recipe)


def _tokenise_batch(rows: list[Row]) -> list[Tokenised]:
    return [_worker(row) for row in rows]
