"""Where metrics go: `metrics.jsonl`, the progress bar, W&B and TensorBoard."""

import importlib.util
import json
import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

from draftsmith.errors import UserError
from draftsmith.recipe.schema import Recipe
from draftsmith.redaction import without_secrets
from draftsmith.run_directory import RunDirectory

logger = logging.getLogger(__name__)

Sink = Callable[[dict[str, float], int], Any]


def check_trackers(recipe: Recipe) -> None:
    for name in recipe.train.trackers:
        if importlib.util.find_spec(name) is None:
            raise UserError(f"train.trackers names {name}, which is not installed. Run: pip install {name}")


class Tracker:
    """Only the first rank's tracker writes anything."""

    def __init__(
        self, recipe: Recipe, start: int, steps: int, is_active: bool, on_log: Callable[[], None]
    ) -> None:
        self.recipe, self.start, self.steps, self.is_active = recipe, start, steps, is_active
        self.run, self.on_log = RunDirectory.of(recipe), on_log
        self.sinks: list[Sink] = []
        console = Console(stderr=True)
        is_shown = is_active and console.is_terminal
        columns = BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), "left {task.description}"
        self.bar = Progress(*columns, console=console, speed_estimate_period=600, disable=not is_shown)
        self.task = self.bar.add_task("", total=steps, completed=start)

    @contextmanager
    def open(self) -> Iterator["Tracker"]:
        with ExitStack() as stack:
            if self.is_active:
                _drop_lines_after(self.run.metrics, self.start)
                openers = {"wandb": self._open_wandb, "tensorboard": self._open_tensorboard}
                self.sinks = [openers[name](stack) for name in self.recipe.train.trackers]
                stack.enter_context(self.bar)
            yield self

    @contextmanager
    def profile(self, step: int) -> Iterator[None]:
        if not (self.recipe.train.profile and self.is_active and step == min(self.start + 3, self.steps)):
            yield
            return
        with torch.profiler.profile(record_shapes=True) as profiler:
            yield
        profiler.export_chrome_trace(str(self.run.trace))

    def advance(self) -> None:
        self.bar.advance(self.task)

    def log(self, step: int, metrics: dict[str, Any]) -> None:
        if not self.is_active:
            return
        with self.run.metrics.open("a") as file:
            file.write(json.dumps({"step": step} | metrics) + "\n")
        for sink in self.sinks:
            sink(dict(_flatten(metrics)), step)
        if metrics["loss"] is not None and metrics["tokens_per_s"]:
            summary = f"loss {metrics['loss']:.3f}, {metrics['tokens_per_s']:,.0f} tokens/s"
            self.bar.update(self.task, description=f" {summary}")
            if self.bar.disable:
                left = timedelta(
                    seconds=round((self.steps - step) * sum(metrics["seconds_per_step"].values()))
                )
                logger.info("Step %d of %d: %s, %s left", step, self.steps, summary, left)
        if validation := metrics.get("validation"):
            shares = " ".join(f"{share:.0%}" for share in validation["acceptance_per_position"])
            length = validation["acceptance_length"]
            logger.info("Validation at step %d: acceptance length %.2f, by position %s", step, length, shares)
        if step:
            self.on_log()

    def _open_wandb(self, stack: ExitStack) -> Sink:
        import wandb

        id_file = self.run.wandb_id
        try:
            run = wandb.init(
                project=wandb.setup().settings.project or "draftsmith",
                name=self.run.path.name,
                id=id_file.read_text() if self.start and id_file.exists() else None,
                resume="allow",
                dir=self.run.path,
                config=without_secrets(self.recipe.model_dump(mode="json")),
                settings=wandb.Settings(x_disable_meta=True),  # which would hold the command line
            )
        except wandb.Error as error:
            raise UserError(f"W&B refused: {error} Run `wandb login`, or set WANDB_MODE=offline.") from None
        id_file.write_text(stack.enter_context(run).id)
        run.define_metric("*", step_metric="step")  # its own step cannot go back to a checkpoint's
        return lambda scalars, step: run.log(scalars | {"step": step})

    def _open_tensorboard(self, stack: ExitStack) -> Sink:
        from torch.utils.tensorboard import SummaryWriter

        writer = stack.enter_context(SummaryWriter(str(self.run.tensorboard), purge_step=self.start + 1))
        return lambda scalars, step: [writer.add_scalar(name, value, step) for name, value in scalars.items()]


def _drop_lines_after(path: Path, step: int) -> None:
    """Steps past the checkpoint will be trained, and logged, again."""
    with path.open("ab+") as file:
        file.seek(0)
        kept = 0
        for line in file:
            if step == 0 or not line.endswith(b"\n") or json.loads(line)["step"] > step:
                break
            kept += len(line)
        file.truncate(kept)


def _flatten(value: Any, name: str = "") -> Iterator[tuple[str, float]]:
    if isinstance(value, dict | list):
        items = value.items() if isinstance(value, dict) else enumerate(value, 1)
        for key, item in items:
            yield from _flatten(item, f"{name}/{key}" if name else str(key))
    elif value is not None:
        yield name, value
