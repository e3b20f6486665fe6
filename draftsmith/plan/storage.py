"""What a run needs of host memory and disk, and which hidden states it keeps by default."""

import math
from dataclasses import replace

import numpy as np

from draftsmith.features import sizes
from draftsmith.features.cache.reuse import Reuse
from draftsmith.host import GIB
from draftsmith.models.config import DraftConfig
from draftsmith.models.registry import build_empty
from draftsmith.plan.machine import Machine, engine_gpus, is_streamed
from draftsmith.plan.memory import MemoryEstimate
from draftsmith.plan.workload import Workload
from draftsmith.train.job import Job

COMPILER_BYTES = 2 * GIB  # for each GPU's compiling processes and libraries


def export_bytes(config: DraftConfig) -> int:
    """Its tensors: weights in bf16, and a pruned vocabulary's two maps."""
    tensors = build_empty(config).state_dict().values()
    held = sum(2 * each.numel() if each.is_floating_point() else each.nbytes for each in tensors)
    return held + (config.vocab_size if config.is_pruned else 0)


def host_bytes(job: Job, estimate: MemoryEstimate, longest: int, node_ranks: int) -> dict[str, int]:
    """Of the first node, which also gathers the draft to export it. The tiers are not included."""
    recipe, parallel = job.recipe, job.recipe.parallel
    host = {
        "checkpoint_copies": min(node_ranks, parallel.shards or node_ranks) * estimate.state,
        "export": estimate.gradients + export_bytes(job.config),
    }
    if is_streamed(recipe):
        stream = sizes.stream_sizes(job.capture_spec, recipe, longest)
        host["mooncake_segments"] = (
            math.ceil(node_ranks / (parallel.ring * parallel.ulysses)) * stream.segment
        )
        host["read_buffers"] = node_ranks * estimate.transport
        host["engine_staging"] = engine_gpus(recipe) // recipe.engine.tensor_parallel * stream.staging
    return host


def with_read_ahead(job: Job, estimate: MemoryEstimate, longest: int) -> MemoryEstimate:
    """Kept hidden states are read ahead to the device, and captured as whole packs."""
    pack = sizes.pack_rows(job.recipe, longest) * job.capture_spec.layout().token_bytes
    return replace(estimate, prefetched=sizes.WINDOW * pack)


def plan_reuse(
    job: Job,
    estimate: MemoryEstimate,
    data: Workload,
    machine: Machine,
    ranks: int,
    node_ranks: int,
    start: int,
) -> Reuse | None:
    """None if `cache.memory_gib` is set, or if keeping would not pay or would not fit the device."""
    recipe, reading = job.recipe, with_read_ahead(job, estimate, data.forest.widest)
    if (
        recipe.cache.memory_gib is not None
        or recipe.engine.backend == "cache"
        or reading.peak > machine.usable
    ):
        return None
    schedule, steps = job.schedule(data)
    # Each node keeps its own, so a sample must be used often enough to meet the same node again.
    min_uses = max(2, math.ceil(ranks / node_ranks))
    if steps - start >= (min_uses + 1) * schedule.steps_per_epoch:
        samples = data.train
    else:
        uses = np.zeros(len(data.lengths), np.int32)
        for step in range(start, steps):
            uses[schedule[step]] += 1
        samples = np.flatnonzero(uses >= min_uses)
    if not len(samples):
        return None
    every = job.validation_interval(data, data.validation)
    if not start or (steps - 1) // every > start // every:  # a validation before the last
        samples = np.concatenate([data.validation, samples])
    # Buffers for reading ahead are rounded up to a power of two.
    each_rank = 2 * reading.prefetched + (COMPILER_BYTES if machine.gpus else estimate.peak)
    return Reuse(
        samples,
        sum(host_bytes(job, estimate, data.forest.widest, node_ranks).values()) + node_ranks * each_rank,
    )
