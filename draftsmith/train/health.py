"""Whether training has diverged. It waits for the GPU only when asked."""

import math

import torch
from torch import Tensor

from draftsmith.train.trainer import Trainer

MAX_LOSS_FACTOR = 3  # times the loss of guessing at random
MAX_WEIGHT_FACTOR = 1000  # times the largest weight before training
MAX_BAD_STEPS = 10  # in a row
LOWER_THE_RATE = "Lower train.lr"


class Health:
    """Make it before a checkpoint is restored."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        objective = trainer.scorer.objective
        weights = sum(objective.terms.values()) + objective.extra_weight / 4
        self.max_loss = MAX_LOSS_FACTOR * weights * max(math.log(trainer.draft.config.vocab_size), 4)
        self.max_weight = MAX_WEIGHT_FACTOR * max(self._largest_weight(), 1)
        self.problem: str | None = None  # with the latest loss
        self.bad_steps = self.good_steps = 0
        self._had_samples = True
        self._unread: list[Tensor] = []

    def record_step(self) -> None:
        self._unread.append(self.trainer.last_step)

    def read_steps(self) -> None:
        for step in self._unread:
            loss, weight, norm = step.tolist()
            self._had_samples = weight > 0
            if self._had_samples:
                self.judge(loss / weight)
            is_good = math.isfinite(norm) and not self.problem
            self.bad_steps = 0 if is_good else self.bad_steps + 1
            self.good_steps += is_good
        self._unread.clear()

    def judge(self, loss: float | None) -> None:
        if loss is None or not math.isfinite(loss):
            self.problem = "the loss is not finite"
        elif loss > self.max_loss:
            self.problem = f"the loss is {loss:.3g}, far above that of guessing"
        else:
            self.problem = None

    def find_failure(self, is_last: bool) -> str | None:
        """Why the run must stop, and what to change. Every rank must call it."""
        if not self._largest_weight() <= self.max_weight:
            return f"the draft's weights have grown more than {MAX_WEIGHT_FACTOR:,} times. {LOWER_THE_RATE}"
        is_stuck = self.bad_steps >= MAX_BAD_STEPS or (is_last and self.bad_steps > 1 and not self.good_steps)
        if self.problem and (is_stuck or is_last):
            return f"{self.problem}. {LOWER_THE_RATE}"
        if not is_stuck:
            return None
        fault = f"are not finite in the last {self.bad_steps} steps"
        if self._had_samples:
            return f"the gradients {fault}. {LOWER_THE_RATE}"
        return f"the target's hidden states {fault}. If it runs in float16, set target.dtype=bfloat16"

    def _largest_weight(self) -> int:
        """Over all ranks, rounded up."""
        masters = [master for master in self.trainer.optimizer.masters.values() if master.numel()]
        largest = torch.stack(torch._foreach_norm(masters, math.inf)).max() if masters else torch.zeros(())
        return self.trainer.world.all_reduce_max(math.ceil(largest.nan_to_num(1e15).clamp(max=1e15).item()))
