"""The training loop.

A step's loss tells of the weights before its update. So a new checkpoint is on trial until the next loss is
healthy, and only then are older ones removed. Every rank sees the same losses, and so takes the same path.
"""

import logging
from dataclasses import dataclass

import numpy as np

from draftsmith.data.schedule import Schedule
from draftsmith.errors import Interrupted, UserError
from draftsmith.recipe.schema import Recipe
from draftsmith.train.checkpoints import Checkpoints
from draftsmith.train.feed import Feed
from draftsmith.train.health import Health
from draftsmith.train.optimizer import learning_rate
from draftsmith.train.signals import stop_requests
from draftsmith.train.tracking import Tracker
from draftsmith.train.trainer import Metrics, SourceFailure, Trainer
from draftsmith.wording import count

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
    saved: int = 0  # the step of the newest checkpoint
    validated: int = 0  # the step of the last validation
    is_on_trial: bool = False  # the newest checkpoint

    def run(self, start: int, steps: int) -> None:
        self.step = self.saved = start
        self.is_on_trial = start > 0
        if start and (failure := self.health.find_failure(is_last=False)):
            raise self._divergence(failure, is_checkpoint_ruined=True)
        try:
            if not start and self.feed.corpus.can_validate:
                self._validate_before_training()
            self._train(steps)
        except SourceFailure as failure:
            if self.saved:
                logger.info("Saved step %d.", self.saved)
            raise failure.cause from None

    def _train(self, steps: int) -> None:
        world, stop_signal = self.trainer.world, 0
        samples = ((self.schedule.epoch(step), self.schedule[step]) for step in range(self.step, steps))
        with stop_requests() as requested_stop, self.feed.steps(samples) as next_batches:
            try:
                while self.step < steps and not stop_signal:
                    lr = learning_rate(self.step, steps, self.recipe.train)
                    with self.tracker.profile(self.step + 1):
                        self.trainer.step(next_batches(), lr)
                    self.step += 1
                    stop_signal = world.all_reduce_max(requested_stop())
                    self._after_step(lr, is_end=self.step == steps, is_stopping=bool(stop_signal))
                if not stop_signal and self.validated < self.step and self.feed.corpus.can_validate:
                    self._validate(self.schedule[0])  # no loss has told of the last update yet
            except SourceFailure:
                # A scheduler's signal ends the engines too, which is then no fault.
                stop_signal = world.all_reduce_max(requested_stop())
                if not stop_signal:
                    self._save_last(is_finished=False)
                    raise
            self._save_last(is_finished=not stop_signal)
            if stop_signal:
                message = f"Saved step {self.saved}. The same command resumes."
                logger.info("%s", message)  # a second signal may end the process while it cleans up
                raise Interrupted(message, stop_signal)

    def _after_step(self, lr: float, is_end: bool, is_stopping: bool) -> None:
        section, is_last = self.recipe.train, is_end or is_stopping
        self.tracker.advance()
        self.health.record_step()
        if self.is_on_trial:
            self.health.read_steps()
            if self.health.bad_steps == 0:
                self._accept_checkpoint()
        validates = (self.step % section.validate_every == 0 or is_end) and not is_stopping
        logs = self.step % section.log_every == 0 or validates or is_last
        saves = self.step % section.save_every == 0
        if logs:
            self._log(lr, validates)
        if (logs or saves) and not is_last:
            self._check_health(is_last=False)
            if saves:
                self._save()

    def _log(self, lr: float, validates: bool) -> None:
        metrics = self.trainer.metrics() | {"lr": lr, "epoch": self.step / self.schedule.steps_per_epoch}
        if skipped := int(metrics["skipped_samples"]):
            logger.warning("Skipped %s whose hidden states are not finite.", count(skipped, "sample"))
        self.health.read_steps()
        if validates and len(self.feed.corpus.validation):
            metrics["validation"] = self._validate(self.feed.corpus.validation)
        self.tracker.log(self.step, metrics | {"depth": self.trainer.tiling.depth})

    def _save(self) -> None:
        if self.step > self.saved and not self.health.problem:
            self.checkpoints.save(self.step, self.trainer.optimizer)
            self.saved, self.is_on_trial = self.step, True

    def _save_last(self, is_finished: bool) -> None:
        self._check_health(is_last=True)
        self._save()
        if is_finished:
            self._accept_checkpoint()
        self.checkpoints.wait()
        self.trainer.world.barrier()

    def _accept_checkpoint(self) -> None:
        self.checkpoints.remove_older(self.saved)
        self.is_on_trial = False

    def _check_health(self, is_last: bool) -> None:
        self.health.read_steps()
        if failure := self.health.find_failure(is_last):
            raise self._divergence(failure, self.is_on_trial and self.health.problem is not None)

    def _divergence(self, failure: str, is_checkpoint_ruined: bool) -> UserError:
        self.checkpoints.wait()
        self.trainer.world.barrier()
        if is_checkpoint_ruined:
            self.checkpoints.set_aside(self.saved)
        start = self.checkpoints.latest()
        sequel = f"resumes from step {start}, its last healthy checkpoint" if start else "starts again"
        stop = f"Training stopped at step {self.step}, and exported nothing"
        return UserError(f"{stop}, because {failure}. The run then {sequel}.")

    def _validate(self, samples: np.ndarray) -> Metrics:
        with self.validation_feed.steps([(0, samples)]) as next_batches:
            metrics = self.trainer.validate(next_batches())
        self.health.judge(metrics["loss"])
        self.validated = self.step
        return metrics

    def _validate_before_training(self) -> None:
        held_out = self.feed.corpus.validation
        # No sample has been trained on yet, so any will do in their place.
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
