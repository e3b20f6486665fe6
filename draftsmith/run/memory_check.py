"""What `train` does with a plan: choose sizes, refuse what cannot fit, and compare afterwards."""

import logging
import resource
from dataclasses import replace

import torch

from draftsmith.distributed.rank_store import RankStore
from draftsmith.distributed.world import World, world_size
from draftsmith.errors import UserError
from draftsmith.features.cache.reuse import Reuse
from draftsmith.host import format_size
from draftsmith.plan.machine import Machine, free_disk
from draftsmith.plan.memory import MemoryEstimate, Setting
from draftsmith.plan.remedy import find_remedy
from draftsmith.plan.storage import plan_reuse
from draftsmith.plan.workload import Workload
from draftsmith.run_directory import RunDirectory
from draftsmith.train.job import Job
from draftsmith.train.trainer import choose_tiling

logger = logging.getLogger(__name__)

MIN_ACTIVATIONS = 0.5  # of their estimate: a job is refused only if it would not fit even so
OVERRIDE = "If that estimate is wrong, set train.use_planner=false."


def check_weights(job: Job) -> None:
    """Before there is any data. Only a job whose weights alone look too large is traced."""
    _estimate(job, Workload.assumed(max_length=8, samples=1), Machine.here(), is_early=True)


def fit_to_device(job: Job, workload: Workload, world: World) -> tuple[Job, MemoryEstimate | None]:
    """The job with sizes that fit. Every rank must call it, and all choose the same."""
    machine, section = Machine.here(), job.recipe.train
    machine = replace(machine, memory=-world.all_reduce_max(-machine.memory))
    estimate = _estimate(job, workload, machine, is_early=False)
    if world.all_reduce_max(int(estimate is None)) or estimate is None:
        return job, None
    _check_disk(job, estimate, world)
    usual = vars(choose_tiling(job.config, section, machine.gpus > 0)) | {"pack_tokens": section.pack_tokens}
    lowered = {key: size for key, size in estimate.sizes.items() if size != usual[key]}
    for key, size in lowered.items():
        logger.info("To fit in memory, train.%s is %d.", key, size)
    if estimate.peak > machine.usable:
        logger.warning(
            "This run may run out of memory: it needs about %s of %s. `draftsmith plan` says what to change.",
            format_size(estimate.peak),
            format_size(machine.memory),
        )
    return job.changed("train", **lowered), estimate


def choose_reuse(
    job: Job, estimate: MemoryEstimate | None, workload: Workload, world: World, start: int
) -> Reuse | None:
    """The hidden states to keep by default. Every rank must call it, and all choose the same."""
    reuse, node_ranks = None, RankStore().node_size
    if estimate:
        reuse = plan_reuse(job, estimate, workload, Machine.here(), world.all.size, node_ranks, start)
    return None if world.all_reduce_max(int(reuse is None)) else reuse


def _estimate(job: Job, workload: Workload, machine: Machine, is_early: bool) -> MemoryEstimate | None:
    """Refuses a job that cannot fit. A fault in the planner must not stop a run that would work."""
    if not job.recipe.train.use_planner:
        return None
    try:
        setting = Setting.of(job, machine, world_size(), workload)
        if is_early and setting.weight_bytes() <= machine.memory:
            return None
        estimate = setting.fitted()
        if estimate.resident + MIN_ACTIVATIONS * (estimate.peak - estimate.resident) <= machine.memory:
            return estimate
        remedy = find_remedy(setting)
    except Exception as error:
        if not is_early:
            logger.warning("The planner failed, so memory is not checked: %r", error)
        return None
    raise UserError(
        f"This run needs about {format_size(estimate.peak)}, and the {machine.name} has "
        f"{format_size(machine.memory)}. {remedy} `draftsmith plan` shows what takes it. {OVERRIDE}"
    )


def _check_disk(job: Job, estimate: MemoryEstimate, world: World) -> None:
    """A run that has checkpoints may only have its export left to do."""
    needed, free = estimate.state * world.shards.size, free_disk(job.recipe.output_dir)
    will_save = job.recipe.train.max_steps != 0 and not RunDirectory.of(job.recipe).checkpoints.exists()
    if world.all_reduce_max(int(will_save and needed > free)):
        raise UserError(
            f"A checkpoint takes {format_size(needed)}, and {job.recipe.output_dir} has "
            f"{format_size(free)} free. Make room, or choose another output_dir. {OVERRIDE}"
        )


def log_peak(estimate: MemoryEstimate, device: torch.device) -> None:
    if device.type == "cuda":
        actual = f"{format_size(torch.cuda.max_memory_allocated())} measured"
    else:
        held = format_size(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)
        actual = f"and the whole process held {held}"
    logger.info("Peak memory of tensors: %s estimated, %s.", format_size(estimate.peak), actual)


def explain_out_of_memory(estimate: MemoryEstimate | None, longest: int) -> str:
    if estimate and (levers := estimate.levers(longest)):
        size = estimate.sizes[levers[0]]
        return f"Out of memory. Lower train.{levers[0]} from {size}, for instance to {size // 2}."
    return "Out of memory. Lower data.max_length, or see what takes the memory with `draftsmith plan`."
