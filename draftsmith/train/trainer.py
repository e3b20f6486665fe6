"""An optimiser step and a validation pass, for any algorithm, and the metrics of each."""

from collections.abc import Iterable
from typing import Any

import torch

from draftsmith.errors import UserError
from draftsmith.models.compiler import set_compilation
from draftsmith.models.draft import Draft
from draftsmith.models.losses import Objective
from draftsmith.models.rounds import Tiling
from draftsmith.models.scoring import Scorer, Totals
from draftsmith.recipe import TrainSection
from draftsmith.spec import has_fast_bf16
from draftsmith.train.feed import Batch
from draftsmith.train.optimizer import Optimizer
from draftsmith.train.stopwatch import Stopwatch
from draftsmith.train.world import World

Metrics = dict[str, Any]


class Trainer:
    def __init__(self, draft: Draft, objective: Objective, section: TrainSection, world: World) -> None:
        self.draft, self.world = draft, world
        is_bf16 = section.precision == "bf16" or (section.precision == "auto" and has_fast_bf16())
        self.optimizer = Optimizer(draft, torch.bfloat16 if is_bf16 else torch.float32, section, world)
        self.scorer, self.stopwatch = Scorer(draft, objective, world.sequence.all), Stopwatch(world.device)
        self.tiling = _choose_tiling(draft, section, world.device)
        self._totals, self._norms = self._new_totals(), list[torch.Tensor]()
        set_compilation(world.device.type == "cuda")

    def step(self, batches: Iterable[Batch], lr: float) -> None:
        totals = self._new_totals()
        self.stopwatch.lap(None)
        for batch in batches:
            self.stopwatch.lap("data")
            features = batch.features()
            self.stopwatch.lap("capture")
            self.scorer.score(
                batch.plan, features, totals, self.optimizer.reducer.start if batch.is_last else None
            )
            del features
            self.stopwatch.lap("draft")
        self.optimizer.reducer.finish()
        self.world.all.add_up(totals.values)
        self._norms.append(self.optimizer.step(totals.weight, lr))
        self._totals.values += totals.values
        self.stopwatch.lap("optimizer")

    def metrics(self) -> Metrics:
        """Over the steps since the last call, and all ranks. Waits for the GPU."""
        totals, norms = Totals(self._totals.values.cpu()), torch.stack(self._norms).cpu()
        self._totals, self._norms = self._new_totals(), []
        sound = norms[norms.isfinite()]
        seconds = self.stopwatch.read()
        return _quality(totals) | {
            "tokens_per_s": totals.tokens.item() / sum(seconds.values()),
            "grad_norm": sound.mean().item() if len(sound) else None,
            "skipped_samples": int(totals.skipped),
            "skipped_steps": len(norms) - len(sound),
            "seconds_per_step": {name: value / len(norms) for name, value in seconds.items()},
        }

    @torch.no_grad()
    def validate(self, batches: Iterable[Batch]) -> Metrics:
        totals = self._new_totals()
        for batch in batches:
            self.scorer.score(batch.plan, batch.features(), totals)
        totals = Totals(self.world.all.add_up(totals.values).cpu())
        if not totals.rounds:
            raise UserError(
                "The target's states are not finite on any validation sample. Set target.dtype=bfloat16."
            )
        return _quality(totals) | {"target_agreement": (totals.agreed / totals.rounds).item()}

    def _new_totals(self) -> Totals:
        return Totals.zeros(self.draft.config.depth, self.world.device)


def _quality(totals: Totals) -> Metrics:
    """Acceptance is teacher-forced. Its length includes the token that the target adds to each round."""
    per_position = totals.accepted / totals.rounds.clamp(min=1)
    loss = totals.loss / totals.weight
    return {
        "loss": loss.item() if loss.isfinite() else None,
        "acceptance_length": 1 + per_position.sum().item(),
        "acceptance_per_position": per_position.tolist(),
    }


def _choose_tiling(draft: Draft, section: TrainSection, device: torch.device) -> Tiling:
    config = draft.config
    tile_bytes, chunk_logits = (4 << 30, 1 << 28) if device.type == "cuda" else (128 << 20, 1 << 24)
    row_bytes = (
        config.layers * (10 * config.width + 3 * config.intermediate_size) * draft.norm.weight.element_size()
    )
    return Tiling(
        depth=config.depth,
        anchors=section.anchors or draft.defaults.anchors,
        tile_rows=section.tile_rows or tile_bytes // row_bytes,
        chunk_rows=section.chunk_rows or chunk_logits // config.draft_vocab_size,
    )
