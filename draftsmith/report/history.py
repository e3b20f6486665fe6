"""`metrics.jsonl`, read in one pass into a summary whose size does not depend on the run's length."""

import json
import math
from collections import defaultdict
from contextlib import suppress
from typing import Any

from draftsmith.run_directory import RunDirectory

CURVES = ("loss", "acceptance_length")
MAX_POINTS = 400
MAX_VALIDATIONS = 60

Point = tuple[float, float]  # step, value


class Curve:
    """At most `limit` points, each the mean of as many logged ones as that takes."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.span = 1  # logged points in each mean
        self.sums: list[list[float]] = []  # of steps, of values, and their count

    def add(self, step: int, value: float | None) -> None:
        if value is None or not math.isfinite(value):
            return
        if not self.sums or self.sums[-1][2] == self.span:
            if len(self.sums) == self.limit:
                pairs = zip(self.sums[::2], self.sums[1::2], strict=True)
                self.sums = [[a + b for a, b in zip(*pair, strict=True)] for pair in pairs]
                self.span *= 2
            self.sums.append([0, 0, 0])
        last = self.sums[-1]
        last[:] = last[0] + step, last[1] + value, last[2] + 1

    @property
    def points(self) -> list[Point]:
        return [(steps / count, values / count) for steps, values, count in self.sums]


class History:
    def __init__(self, status: dict[str, Any], best: dict[str, Any] | None) -> None:
        self.status, self.best = status, best  # as the run directory gives them
        self.steps = 0
        self.tokens = 0.0
        self.seconds: dict[str, float] = defaultdict(float)  # by part of a step
        self.training = {name: Curve(MAX_POINTS) for name in CURVES}
        self.validation = {name: Curve(MAX_VALIDATIONS) for name in CURVES}
        self.before: dict[str, Any] | None = None  # the validation at step 0
        self.after: dict[str, Any] | None = None  # the last one since, with its `step`

    def add(self, line: dict[str, Any]) -> None:
        step = line["step"]
        if validation := line.get("validation"):
            for name, curve in self.validation.items():
                curve.add(step, validation[name])
            if step:
                self.after = validation | {"step": step}
            else:
                self.before = validation
        if step > self.steps:
            for name, curve in self.training.items():
                curve.add(step, line[name])
            # Each is a mean over the steps since the last line.
            for part, seconds in line["seconds_per_step"].items():
                self.seconds[part] += seconds * (step - self.steps)
                self.tokens += seconds * (step - self.steps) * line["tokens_per_s"]
            self.steps = step


def read_history(run: RunDirectory) -> History | None:
    if not run.metrics.is_file():
        return None
    history = History(run.read_status(), run.read_best())
    with run.metrics.open("rb") as file:
        for line in file:
            with suppress(ValueError, LookupError, TypeError):  # such as a line that a run is still writing
                history.add(json.loads(line))
    return history
