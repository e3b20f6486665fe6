"""The training loop."""

import logging
from dataclasses import dataclass
from functools import partial

import numpy as np

from draftsmith.data.schedule import Schedule
from draftsmith.errors import Interrupted, UserError
from draftsmith.recipe import Recipe
from draftsmith.train.checkpoints import Checkpoints
from draftsmith.train.feed import Feed
from draftsmith.train.optimizer import learning_rate
from draftsmith.train.ramp import Stage, narrow_rows, stage_at
from draftsmith.train.signals import stop_requests
from draftsmith.train.tracking import Tracker
from draftsmith.train.trainer import Metrics, Trainer

logger = logging.getLogger(__name__)

MOST_SKIPPED_STEPS = 10  # in a row
LEAST_AGREEMENT = 0.75  # of the data's answers with the target's own choice, token by token


@dataclass
class Loop:
    trainer: Trainer
    schedule: Schedule
    feed: Feed
    validation_feed: Feed
    checkpoints: Checkpoints
    tracker: Tracker
    recipe: Recipe
    skipped_steps: int = 0

    def __post_init__(self) -> None:
        self.stage = Stage(self.trainer.tiling.depth)

    def run(self, start: int, steps: int) -> None:
        trainer, schedule, section = self.trainer, self.schedule, self.recipe.train
        held_out = self.feed.corpus.validation
        if not start and self.feed.corpus.can_validate:  # no sample has been trained on yet, so any will do
            self._validate_before_training(held_out if len(held_out) else schedule[0])
        stage_of = partial(stage_at, ramp_steps=(section.ramp or 0) * steps, depth=trainer.tiling.depth)
        groups = (
            (schedule.epoch(step), schedule[step], stage_of(step).depth) for step in range(start, steps)
        )
        with stop_requests() as requested_stop, self.feed.steps(groups) as next_batches:
            for step in range(start + 1, steps + 1):
                lr = learning_rate(step - 1, steps, section)
                self._enter(stage_of(step - 1))
                with self.tracker.profile(step):
                    trainer.step(next_batches(), lr)
                self.tracker.advance()
                stop_signal = trainer.world.most(requested_stop())
                is_last = step == steps or bool(stop_signal)
                is_validated = (step % section.validate_every == 0 or step == steps) and not stop_signal
                if step % section.log_every == 0 or is_last or is_validated:
                    metrics = trainer.metrics() | {"lr": lr, "epoch": step / schedule.steps_per_epoch}
                    metrics["depth"] = self.stage.depth
                    self._check_progress(metrics)
                    self.tracker.log(step, metrics | (self._validate(held_out) if is_validated else {}))
                if step % section.save_every == 0 or is_last:
                    self.checkpoints.save(step, trainer.optimizer)
                if is_last:
                    self.checkpoints.wait()
                    trainer.world.barrier()
                if stop_signal:
                    raise Interrupted(f"Saved step {step}. The same command resumes.", stop_signal)

    def _enter(self, stage: Stage) -> None:
        if stage.is_narrow != self.stage.is_narrow:
            draft = self.trainer.draft
            counts = partial(self.feed.corpus.token_counts, draft.config.vocab_size)
            self.trainer.narrow_head(narrow_rows(draft, counts) if stage.is_narrow else None)
        if stage.depth != self.stage.depth:
            logger.info("Training %d of the draft's %d positions.", stage.depth, self.trainer.tiling.depth)
        self.stage = stage

    def _validate(self, samples: np.ndarray) -> Metrics:
        if not len(samples):
            return {}
        with self.validation_feed.steps([(0, samples, self.stage.depth)]) as next_batches:
            return {"validation": self.trainer.validate(next_batches())}

    def _validate_before_training(self, samples: np.ndarray) -> None:
        metrics = self._validate(samples)
        self.tracker.log(0, {"loss": metrics["validation"]["loss"], "tokens_per_s": 0.0} | metrics)
        agreement = metrics["validation"]["target_agreement"]
        if agreement < LEAST_AGREEMENT and not self.recipe.data.regenerate:
            logger.warning(
                "Only %.0f%% of the answers' tokens are the target's own first choice. Unless it wrote them "
                "by sampling, set data.regenerate=true: a draft learns far more from the target's answers.",
                100 * agreement,
            )

    def _check_progress(self, metrics: Metrics) -> None:
        if metrics["skipped_samples"]:
            logger.warning(
                "Skipped %d samples whose target states are not finite.", metrics["skipped_samples"]
            )
        self.skipped_steps = (
            self.skipped_steps + metrics["skipped_steps"] if metrics["grad_norm"] is None else 0
        )
        if self.skipped_steps >= MOST_SKIPPED_STEPS:
            cause = (
                "the target's hidden states are not finite. If it runs in float16, set target.dtype=bfloat16"
                if metrics["skipped_samples"]
                else "the gradients are not finite. Lower train.lr"
            )
            raise UserError(f"The last {self.skipped_steps} steps were skipped because {cause}.")
