"""The training loop."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from draftsmith.data.schedule import Schedule
from draftsmith.errors import Interrupted, UserError
from draftsmith.recipe.schema import Recipe
from draftsmith.train.checkpoints import Checkpoints
from draftsmith.train.feed import Batch, Feed
from draftsmith.train.health import Health
from draftsmith.train.optimizer import learning_rate
from draftsmith.train.signals import stop_requests
from draftsmith.train.tracking import Tracker
from draftsmith.train.trainer import Metrics, SourceFailure, Trainer

logger = logging.getLogger(__name__)

MIN_AGREEMENT = 0.75  # of the data's answers with the target's own choice, token by token
MIN_GREEDY_AGREEMENT = 0.5  # of regenerated answers: rounding and quantising leave far more


@dataclass
class Loop:
    trainer: Trainer
    schedule: Schedule
    feed: Feed
    validation_feed: Feed
    checkpoints: Checkpoints
    health: Health
    tracker: Tracker
    recipe: Recipe
    step: int = 0  # the last one finished
    saved: int = 0
    unproven: int = 0  # the newest checkpoint, until a later loss shows that its weights are healthy

    def run(self, start: int, steps: int) -> None:
        self.step = self.saved = self.unproven = start
        if start and (failure := self.health.find_failure(is_last=False)):
            raise self._divergence(failure, is_checkpoint_ruined=True)
        groups = ((self.schedule.epoch(step), self.schedule[step]) for step in range(start, steps))
        try:
            if not start and self.feed.corpus.can_validate:
                self._validate_before_training()
            with stop_requests() as requested_stop, self.feed.steps(groups) as next_batches:
                if stop_signal := self._train(steps, next_batches, requested_stop):
                    # Said now, since a second signal may end the process while it cleans up.
                    logger.info("%s", message := f"Saved step {self.saved}. The same command resumes.")
                    raise Interrupted(message, stop_signal)
        except SourceFailure as failure:
            if self.saved:
                logger.info("Saved step %d.", self.saved)
            raise failure.cause from None

    def _train(
        self, steps: int, next_batches: Callable[[], Iterator[Batch]], requested_stop: Callable[[], int]
    ) -> int:
        """To the end, or until a signal, whose number it returns."""
        world, stop_signal = self.trainer.world, 0
        try:
            while self.step < steps and not stop_signal:
                lr = learning_rate(self.step, steps, self.recipe.train)
                with self.tracker.profile(self.step + 1):
                    self.trainer.step(next_batches(), lr)
                self.step += 1
                stop_signal = world.all_reduce_max(requested_stop())
                self._after_step(lr, is_end=self.step == steps, is_stopping=bool(stop_signal))
        except SourceFailure:
            self._save_if_healthy(is_last=True)
            # A scheduler's signal ends the engines too, which is then no fault.
            if not (stop_signal := world.all_reduce_max(requested_stop())):
                raise
        return stop_signal

    def _after_step(self, lr: float, is_end: bool, is_stopping: bool) -> None:
        section, step, corpus = self.recipe.train, self.step, self.feed.corpus
        self.tracker.advance()
        self.health.record_step()
        if self.unproven:
            self.health.read_steps()
            if self.health.bad_steps == 0:
                self._prove()
        is_validated = (step % section.validate_every == 0 or is_end) and not is_stopping
        is_logged = step % section.log_every == 0 or is_validated or is_stopping
        if is_logged:
            metrics = self.trainer.metrics() | {"lr": lr, "epoch": step / self.schedule.steps_per_epoch}
            if metrics["skipped_samples"]:
                logger.warning(
                    "Skipped %d samples whose target states are not finite.", metrics["skipped_samples"]
                )
            self.health.read_steps()
            if is_validated and len(corpus.validation):
                metrics["validation"] = self._validate(corpus.validation)
            elif (
                is_validated and is_end and corpus.can_validate
            ):  # only to see that the last update was sound
                self._validate(self.schedule[0])
            self.tracker.log(step, metrics | {"depth": self.trainer.tiling.depth})
        if step % section.save_every == 0 or is_end or is_stopping:
            self._save_if_healthy(is_last=is_end or is_stopping, is_proven=is_end and not is_stopping)
        elif is_logged:
            self._check_health(is_last=False)

    def _save_if_healthy(self, is_last: bool, is_proven: bool = False) -> None:
        self._check_health(is_last)
        if self.step > self.saved and not self.health.problem:
            self.checkpoints.save(self.step, self.trainer.optimizer)
            self.saved = self.unproven = self.step
        if is_proven:
            self._prove()
        if is_last:
            self.checkpoints.wait()
            self.trainer.world.barrier()

    def _prove(self) -> None:
        self.checkpoints.remove_older(self.unproven)
        self.unproven = 0

    def _check_health(self, is_last: bool) -> None:
        self.health.read_steps()
        if failure := self.health.find_failure(is_last):
            raise self._divergence(failure, is_checkpoint_ruined=bool(self.unproven and self.health.problem))

    def _divergence(self, failure: str, is_checkpoint_ruined: bool) -> UserError:
        self.checkpoints.wait()
        self.trainer.world.barrier()
        if is_checkpoint_ruined:
            self.checkpoints.set_aside(self.unproven)
        start = self.checkpoints.latest()
        return UserError(
            f"Training stopped at step {self.step}, and exported nothing, because {failure}. The run then "
            + (f"resumes from step {start}, its last healthy checkpoint." if start else "starts again.")
        )

    def _validate(self, samples: np.ndarray) -> Metrics:
        with self.validation_feed.steps([(0, samples)]) as next_batches:
            metrics = self.trainer.validate(next_batches())
        self.health.judge(metrics["loss"])
        return metrics

    def _validate_before_training(self) -> None:
        held_out = (
            self.feed.corpus.validation
        )  # no sample has been trained on yet, so without these any will do
        metrics = self._validate(held_out if len(held_out) else self.schedule[0])
        self.tracker.log(0, {"loss": metrics["loss"], "tokens_per_s": 0.0, "validation": metrics})
        agreement, recipe = metrics["target_agreement"], self.recipe
        finding = f"Only {agreement:.0%} of the answers' tokens are the target's own first choice."
        if not recipe.data.regenerate and agreement < MIN_AGREEMENT:
            logger.warning(
                "%s Unless it wrote them by sampling, set data.regenerate=true: a draft learns far more from "
                "the target's answers.",
                finding,
            )
        is_regenerated = recipe.data.regenerate and not recipe.data.validation
        if is_regenerated and not recipe.regenerate.temperature and agreement < MIN_GREEDY_AGREEMENT:
            raise UserError(
                f"{finding} So {self.checkpoints.run.regenerated} was written by other weights. Move it "
                "away, and check that any regenerate.urls serve the target as it is now."
            )
