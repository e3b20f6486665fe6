"""Estimates of each stage's time, from counts and a card's rates. None has been compared with a GPU."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from draftsmith.engines.registry import SERVING_ENGINES
from draftsmith.plan.machine import engine_gpus
from draftsmith.plan.memory import Setting
from draftsmith.plan.prompts import Answers
from draftsmith.plan.step import count_operations
from draftsmith.train.work import FLOPS_PER_BYTE, FLOPS_PER_SENT_BYTE, SampleWork, UpdateWork

EXPERTS_SHARE = 0.5  # of a dense model's rate: each expert's matmul is small, and tokens must be routed
BANDWIDTH_SHARE, IN_PROCESS_BANDWIDTH_SHARE = 0.7, 0.3  # transformers' decoding also waits for the host


@dataclass(frozen=True)
class Timing:
    setting: Setting
    tflops: float  # that one device sustains

    @cached_property
    def draft(self) -> float:
        """Device seconds a token."""
        setting, forest = self.setting, self.setting.workload.forest
        pack = setting.workload.typical_pack()
        tokens = int(forest.sizes[pack.samples].sum())
        # These samples come from different packs, so they share less than real ones.
        surplus = (len(pack.tokens) - tokens * self.rows_per_token) * self._work.per_token
        return (count_operations(setting.job, pack) - surplus) / tokens / self.tflops / 1e12

    @cached_property
    def rows_per_token(self) -> float:
        setting, parallel = self.setting, self.setting.recipe.parallel
        groups = setting.ranks // (parallel.ring * parallel.ulysses)
        return setting.workload.rows_per_token(setting.recipe.train, self._work, groups)

    @cached_property
    def target(self) -> float:
        """Device seconds for each token that steps count."""
        setting, data = self.setting, self.setting.workload
        if setting.target.can_share or setting.recipe.engine.backend in SERVING_ENGINES:
            return self.rows_per_token * self.prefill
        return float(data.lengths[data.train].sum() / data.forest.sizes[data.train].sum()) * self.prefill

    @cached_property
    def _work(self) -> SampleWork:
        return SampleWork.of(self.setting.job.config, self.setting.recipe, self.setting.workload)

    @cached_property
    def prefill(self) -> float:
        """Device seconds a token."""
        target = self.setting.target
        share = EXPERTS_SHARE if target.whole.experts else 1
        return 2 * target.active_parameters / (share * self.tflops * 1e12)

    @cached_property
    def update(self) -> float:
        """Seconds a step."""
        setting = self.setting
        work = UpdateWork.of(setting.job.config, setting.recipe, setting.ranks)
        moved = work.moved_bytes + work.sent_bytes * FLOPS_PER_SENT_BYTE / FLOPS_PER_BYTE
        return work.flops / self.tflops / 1e12 + moved / (BANDWIDTH_SHARE * setting.machine.bandwidth)

    def whole_job(
        self, answers: Answers | None, kept: np.ndarray, nodes: int
    ) -> tuple[dict[str, Any], list[str]]:
        """The plan's keys and their assumptions. `kept` are the samples whose hidden states are kept."""
        setting, recipe = self.setting, self.setting.recipe
        schedule, steps = setting.job.schedule(setting.workload)
        epochs, devices = steps / schedule.steps_per_epoch, max(setting.machine.gpus, 1)
        tokens, notes = epochs * schedule.tokens, self._assumptions()
        # A node captures a kept sample in every epoch until it has met that sample once.
        captures = sum(min(epochs - past, 1) * (1 - 1 / nodes) ** past for past in range(math.ceil(epochs)))
        saved = (epochs - captures) * int(
            setting.workload.forest.sizes[np.intersect1d(kept, schedule.samples)].sum()
        )
        captured, capturing = (tokens - saved, tokens), engine_gpus(recipe) or setting.ranks
        if recipe.engine.backend == "cache":
            captured = (schedule.tokens, schedule.tokens)
            notes.append(
                "The prefill is that of `draftsmith capture` on all GPUs, even if it has run already."
            )
        elif recipe.engine.urls:
            captured = (0, 0)
            notes.append(
                "The engines at engine.urls keep up with the trainers, and their time is not counted."
            )
        regeneration = self._regeneration(answers, notes) if answers else 0.0
        draft, optimizer = tokens * self.draft / setting.ranks, steps * self.update
        prefills = [each * self.target / capturing for each in captured]
        join = max if engine_gpus(recipe) else sum  # engines work beside the trainers
        totals = [regeneration + join([prefill, draft + optimizer]) for prefill in prefills]
        stages = {
            "regeneration": (regeneration, devices),
            "prefill": (prefills[0], capturing),
            "draft": (draft, setting.ranks),
            "optimizer": (optimizer, setting.ranks),
            "total": (totals[0], devices),
            "prefill_without_reuse": (prefills[1], capturing),
            "total_without_reuse": (totals[1], devices),
        }
        return {
            name: {"seconds": seconds, "gpu_hours": seconds * min(gpus, setting.machine.gpus) / 3600}
            for name, (seconds, gpus) in stages.items()
        }, notes

    def _assumptions(self) -> list[str]:
        machine = self.setting.machine
        notes = [
            f"A device sustains {self.tflops:g} TFLOP/s (--tflops), and {BANDWIDTH_SHARE:.0%} of its "
            f"memory's {machine.bandwidth / 1e9:,.0f} GB/s. Start-up, compiling, validation, reducing "
            "gradients, copying hidden states and any gain from FP8 are left out."
        ]
        if self.setting.target.whole.experts:
            notes.append(f"A mixture of experts reaches {EXPERTS_SHARE:.0%} of that rate.")
        return notes

    def _regeneration(self, answers: Answers, notes: list[str]) -> float:
        """Each decoding step reads the weights and the batch's KV cache, whose room limits the batch."""
        recipe, machine, target = self.setting.recipe, self.setting.machine, self.setting.target
        devices, weights = max(machine.gpus, 1), target.whole
        is_served = bool(recipe.regenerate.urls) or recipe.engine.backend in SERVING_ENGINES
        each = recipe.engine.tensor_parallel * recipe.engine.pipeline_parallel if is_served else 1
        if weights.total >= each * machine.usable:
            each, is_served = 2 ** math.ceil(math.log2((weights.total + 1) / machine.usable)), True
            notes.append(f"To regenerate, the target needs vLLM or SGLang with {each} GPUs a replica.")
        replicas = devices / each
        if recipe.regenerate.urls:
            notes.append("The servers at regenerate.urls have as many GPUs as this plan, of the same kind.")
        elif recipe.engine.backend in SERVING_ENGINES and "replicas" in recipe.engine.model_fields_set:
            replicas = min(replicas, recipe.engine.replicas)

        context = np.average(answers.prompts + answers.generated / 2, weights=answers.generated)
        cache = max(target.kv_cache_bytes(int(context)), 1)
        room = each * machine.usable - weights.total if is_served else (machine.memory - weights.total) // 2
        batch = max(
            min(recipe.regenerate.batch_size, room // cache, math.ceil(answers.chats_left / replicas)), 1
        )
        read = (
            weights.dense
            + target.head_bytes
            + weights.experts * target.experts_reached(batch)
            + batch * cache
        )
        share = BANDWIDTH_SHARE if is_served else IN_PROCESS_BANDWIDTH_SHARE
        step = max(read / (share * machine.bandwidth), batch * self.prefill) / each
        steps = max(answers.chats_left * answers.generated.mean() / replicas / batch, answers.generated.max())
        notes.append(
            f"Regeneration runs {'in an engine' if is_served else 'in the training processes'} on "
            f"{replicas * each:g} of {devices} devices, with batches of {batch} and {share:.0%} of the "
            "bandwidth."
        )
        return float(
            steps * step + answers.chats_left * answers.prompts.mean() * self.prefill / replicas / each
        )
