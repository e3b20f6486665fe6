"""What one trainer's device holds at its peak, and tile, chunk and pack sizes that fit."""

from dataclasses import asdict, dataclass, replace

import torch

from draftsmith.data.pack import Pack
from draftsmith.distributed.world import World, check_layout
from draftsmith.engines.registry import SERVING_ENGINES
from draftsmith.features import sizes
from draftsmith.models.registry import build_empty
from draftsmith.ops.device import has_fast_bf16
from draftsmith.plan.machine import Machine, is_streamed
from draftsmith.plan.step import StepBytes, silent_world, trace_step
from draftsmith.plan.target import EmptyTarget, TargetBytes
from draftsmith.plan.workload import Workload
from draftsmith.recipe.schema import Recipe
from draftsmith.train.job import Job
from draftsmith.train.trainer import choose_tiling, working_dtype
from draftsmith.train.work import SampleWork

SIZES = {"tile_rows", "chunk_rows", "pack_tokens"}
MIN_ROWS = 256  # a smaller tile or chunk would leave a GPU mostly idle


@dataclass(frozen=True)
class MemoryEstimate(StepBytes):
    prefetched: int
    transport: int
    target_dense: int
    target_experts: int
    prefill: int  # never at the same time as the draft's step
    sizes: dict[str, int]  # the keys of `train` that these figures are for

    @property
    def state(self) -> int:
        return self.masters + self.moments

    @property
    def resident(self) -> int:
        """What stays from step to step."""
        draft = self.weights + self.gradients + self.state + self.frozen
        return draft + self.transport + self.target_dense + self.target_experts

    @property
    def peak(self) -> int:
        step = self.features + self.context + self.tile + self.chunk
        return self.resident + self.prefetched + max(step, self.prefill)

    def levers(self, longest: int) -> list[str]:
        """The sizes that can still be halved, the one that holds most memory first."""
        by_pack = self.prefetched + max(self.features + self.context, self.prefill - self.tile - self.chunk)
        held = {"tile_rows": self.tile, "chunk_rows": self.chunk, "pack_tokens": by_pack}
        minimum = {"tile_rows": MIN_ROWS, "chunk_rows": MIN_ROWS, "pack_tokens": longest}
        return sorted((key for key in held if self.sizes[key] > minimum[key]), key=lambda key: -held[key])


@dataclass(frozen=True)
class Setting:
    """A job with its data, on a machine."""

    job: Job
    machine: Machine
    ranks: int
    workload: Workload
    target: EmptyTarget

    @classmethod
    def of(cls, job: Job, machine: Machine, ranks: int, workload: Workload) -> "Setting":
        check_layout(job.recipe.parallel, ranks, job.config.heads)
        recipe, info = job.with_step_size(workload, ranks).recipe, job.target
        if machine.gpus and not torch.cuda.is_available():  # `auto` has been read for this CPU
            dtype = (info.config.dtype or torch.bfloat16) if recipe.target.dtype == "auto" else info.dtype
            info = replace(info, dtype=dtype)
            if recipe.train.precision == "auto":
                recipe = recipe.changed("train", precision="bf16")
        target = EmptyTarget(
            recipe.target, info, machine.gpus > 0, recipe.engine.backend not in SERVING_ENGINES
        )
        return cls(replace(job, recipe=recipe, target=info), machine, ranks, workload, target)

    @property
    def recipe(self) -> Recipe:
        return self.job.recipe

    def changed(self, section: str, **values: object) -> "Setting":
        return replace(self, job=self.job.changed(section, **values))

    def weight_bytes(self) -> int:
        """With no trace: the draft's weights, gradients and AdamW state, and a target in the same process."""
        recipe, draft = self.recipe, build_empty(self.job.config)
        each = working_dtype(recipe.train).itemsize + 4 + 12 / (recipe.parallel.shards or self.ranks)
        target = self.target.whole.total if recipe.engine.backend == "local" else 0
        return int(each * sum(weight.numel() for weight in draft.parameters())) + target

    def estimate(self, rank: int = 0) -> MemoryEstimate:
        """With the sizes as they stand. The first rank has the largest shards."""
        tiling = choose_tiling(self.job.config, self.recipe.train, self.machine.gpus > 0)
        explicit = self.changed("train", tile_rows=tiling.tile_rows, chunk_rows=tiling.chunk_rows)
        world, section = silent_world(self.recipe.parallel, self.ranks, rank), self.recipe.train
        work = SampleWork.of(self.job.config, self.recipe, self.workload)
        training = self.workload.heaviest_packs(
            section, tiling, work, world.data.size, world.sequence.all.size
        )
        estimates = [explicit._estimate_pack(world, pack, is_training=True) for pack in training]
        if validation := self.workload.validation_pack(section, work, world.data.size):
            estimates.append(explicit._estimate_pack(world, validation, is_training=False))
        return max(estimates, key=lambda estimate: estimate.peak)

    def _estimate_pack(self, world: World, pack: Pack, is_training: bool) -> MemoryEstimate:
        recipe, spec, is_gpu = self.recipe, self.job.capture_spec, self.machine.gpus > 0
        step = trace_step(self.job, world, pack, is_gpu, is_training)
        prefetched = transport = prefill = 0
        target = TargetBytes()
        if recipe.engine.backend == "local":
            target = self.target.whole
            captured = len(pack.tokens) * spec.layout().token_bytes
            prefill = captured + max(self.target.prefill(pack), step.features)
            if not is_gpu and self.job.target.dtype == torch.bfloat16 and has_fast_bf16():
                head = self.job.target.vocab_size * self.job.target.hidden_size * 2
                step = replace(step, frozen=step.frozen + target.dense + head)  # again, in oneDNN's layout
        if recipe.engine.backend != "local" or recipe.cache.has_tiers:
            stream = sizes.stream_sizes(spec, recipe, self.workload.forest.widest)
            prefetched = stream.prefetched // world.sequence.all.size
            transport = sizes.READ_BUFFERS * stream.read_buffer if is_streamed(recipe) else 0
        return MemoryEstimate(
            **asdict(step),
            prefetched=prefetched,
            transport=transport,
            target_dense=target.dense,
            target_experts=target.experts,
            prefill=prefill,
            sizes=recipe.train.model_dump(include=SIZES),
        )

    def fitted(self) -> MemoryEstimate:
        """On a GPU, sizes that the recipe leaves open are halved until the peak fits. They depend on the
        GPU's total memory, never on what is free just now, so a resumed run chooses the same."""
        given = self.recipe.train.model_dump(exclude_unset=True, exclude_none=True)
        estimate, longest = self.estimate(), self.workload.longest
        while self.machine.gpus and estimate.resident < self.machine.usable < estimate.peak:
            levers = [key for key in estimate.levers(longest) if key not in given]
            untiled = replace(estimate, tile=0, chunk=0).peak
            if not levers or (untiled > self.machine.usable and "pack_tokens" not in levers):
                break
            key = "pack_tokens" if untiled > self.machine.usable else levers[0]
            minimum = longest if key == "pack_tokens" else MIN_ROWS
            lowered = estimate.sizes | {key: max(estimate.sizes[key] // 2, minimum)}
            estimate = self.changed("train", **lowered).estimate()
        return estimate
