"""The whole plan of a run, as plain data."""

import math
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Any

from draftsmith.data.corpus import prepare
from draftsmith.data.sources import read_rows
from draftsmith.errors import UserError
from draftsmith.features import sizes
from draftsmith.host import GIB, format_size, host_memory
from draftsmith.models.registry import build_empty
from draftsmith.plan.environment import check_environment
from draftsmith.plan.machine import NODE_GPUS, Machine, engine_gpus, free_disk, is_streamed
from draftsmith.plan.memory import MemoryEstimate, Setting
from draftsmith.plan.remedy import estimate_engine, find_remedy, smallest_replica
from draftsmith.plan.step import count_operations
from draftsmith.plan.workload import ASSUMED_SAMPLES, ASSUMED_SUPERVISED, Workload
from draftsmith.recipe.schema import Recipe
from draftsmith.run_directory import RunDirectory
from draftsmith.target.info import longest_sample
from draftsmith.train.job import describe_shapes


def make_plan(recipe: Recipe, machine: Machine, tflops: float | None = None) -> dict[str, Any]:
    """`tflops` is the rate that one device sustains."""
    job, trainers = describe_shapes(recipe), machine.trainers(recipe)
    workload, notes = _find_workload(recipe)
    setting = Setting.of(job, machine, trainers, workload)
    estimate, engine = setting.fitted(), None
    fitted = setting.changed("train", **estimate.sizes)
    if engine_gpus(recipe):
        try:
            engine = estimate_engine(fitted, recipe.engine)
        except UserError as error:
            if recipe.engine.backend == "transformers":
                raise
            notes.append(f"The engine's memory is not counted, since {error}")
    if engine and recipe.engine.backend != "transformers":
        notes.append("The engine splits dense weights as transformers does, and experts evenly.")
    if setting.target.quantisation and machine.gpus:
        notes.append("The target stays quantised. A GPU that lacks the kernels for that holds it in 16 bits.")
    is_engine_short = engine is not None and engine.peak > machine.usable
    fits = estimate.peak <= machine.usable and not is_engine_short

    (schedule, steps), draft = setting.job.schedule(workload), build_empty(job.config)
    tokens = steps * schedule.tokens // schedule.steps_per_epoch
    storage = _storage(fitted, estimate)
    return {
        "fits": fits,
        "remedy": None if fits else find_remedy(setting, is_engine_short),
        "device": machine.name,
        "device_bytes": machine.memory,
        "gpus": machine.gpus,
        "trainers": trainers,
        "engine_gpus": engine_gpus(recipe),
        "algorithm": job.config.algorithm,
        "draft_parameters": sum(weight.numel() for weight in draft.parameters()),
        "target_parameters": setting.target.parameters,
        "target_active_parameters": setting.target.active_parameters,
        "peak_bytes": estimate.peak,
        "feature_bytes_per_token": job.capture_spec.layout().token_bytes,
        "memory": asdict(estimate),
        "engine_memory": asdict(engine) | {"peak": engine.peak} if engine else None,
        **storage,
        "steps": steps,
        "tokens": tokens,
        "tokens_per_step": schedule.tokens_per_step,
        **_speed(fitted, tokens, tflops or machine.sustained_tflops),
        "assumptions": notes,
        "environment": check_environment(recipe),
        "warnings": _shortages(recipe, machine, estimate, storage),
    }


def _find_workload(recipe: Recipe) -> tuple[Workload, list[str]]:
    try:
        return Workload.of(prepare(recipe)), []
    except UserError as error:
        cause = str(error).partition("\n")[0]
    try:
        rows = sum(1 for _ in read_rows(recipe.data.train, recipe.data.max_rows))
    except UserError:
        rows = 0
    workload = Workload.assumed(longest_sample(recipe), rows or recipe.data.max_rows or ASSUMED_SAMPLES)
    return workload, [
        f"The data is {len(workload.lengths):,} samples of {workload.lengths.min():,} tokens, "
        f"{ASSUMED_SUPERVISED:.0%} supervised, with a longest of {workload.longest:,}. "
        f"The real data could not be used: {cause}"
    ]


def _storage(setting: Setting, estimate: MemoryEstimate) -> dict[str, dict[str, int]]:
    """Host memory is that of the first node, which also gathers the draft to export it."""
    recipe, parallel, spec = setting.recipe, setting.recipe.parallel, setting.job.capture_spec
    node = min(setting.ranks, NODE_GPUS)
    shards, epoch = parallel.shards or setting.ranks, int(setting.workload.lengths.sum())
    host = {"checkpoint_copies": min(node, shards) * estimate.state, "export": estimate.gradients * 3 // 2}
    disk = {
        "checkpoints": (recipe.train.keep_checkpoints + 1) * shards * estimate.state,
        "draft": estimate.gradients // 2,
    }
    cached = sizes.cache_bytes(spec, recipe, epoch)
    if recipe.engine.backend == "cache":
        disk["feature_cache"] = cached
    else:
        host["feature_tier"] = min(int(recipe.cache.memory_gib * GIB), cached)
        disk["feature_tier"] = min(int(recipe.cache.disk_gib * GIB), cached - host["feature_tier"])
    if is_streamed(recipe):
        stream = sizes.stream_sizes(spec, recipe, setting.workload.longest)
        host["mooncake_segments"] = math.ceil(node / (parallel.ring * parallel.ulysses)) * stream.segment
        host["read_buffers"] = node * estimate.transport
        host["engine_staging"] = engine_gpus(recipe) // recipe.engine.tensor_parallel * stream.staging
    return {"host_bytes": host, "disk_bytes": disk}


def _speed(setting: Setting, tokens: int, tflops: float) -> dict[str, Any]:
    """Every operation at one rate, with no time for loading, compiling, validating or communicating."""
    recipe, pack = setting.recipe, setting.workload.typical_pack()
    draft = count_operations(setting.job, pack) / len(pack.tokens) / tflops / 1e12  # device seconds a token
    target = 2 * setting.target.active_parameters / tflops / 1e12
    is_local = recipe.engine.backend == "local"
    rate = setting.ranks / (draft + target if is_local else draft)
    fed_rate = 0.0 if is_local else rate
    if engines := engine_gpus(recipe):
        rate = min(rate, engines / target)
    token_bytes = setting.job.capture_spec.layout(recipe.cache.fp8 and not is_streamed(recipe)).token_bytes
    return {
        "tflops": tflops,
        "tokens_per_s": rate,
        "seconds": tokens / rate,
        "feed_bytes_per_s": fed_rate * token_bytes,
        "split": _balanced_split(setting, draft, target),
    }


def _balanced_split(setting: Setting, draft: float, target: float) -> dict[str, Any] | None:
    """The numbers of replicas and trainers that move most tokens, given each side's seconds a token."""
    recipe, gpus = setting.recipe, setting.machine.gpus
    if gpus < 2 or not (keys := smallest_replica(setting)):
        return None
    each = keys["tensor_parallel"] * keys["pipeline_parallel"]
    sequence = recipe.parallel.ring * recipe.parallel.ulysses
    splits = []
    for replicas in range(1, (gpus - sequence) // each + 1):
        trainers = (gpus - replicas * each) // sequence * sequence
        rate = min(trainers / draft, replicas * each / target)
        splits.append({"trainers": trainers, "engine": keys | {"replicas": replicas}, "tokens_per_s": rate})
    return max(splits, key=lambda split: split["tokens_per_s"], default=None)


def _shortages(recipe: Recipe, machine: Machine, estimate: MemoryEstimate, storage: dict) -> list[str]:
    if not machine.is_here:
        return []
    host = sum(storage["host_bytes"].values())
    if not machine.gpus:
        host += estimate.peak * machine.trainers(recipe)
    folders: Counter[Path] = Counter()
    for name, size in storage["disk_bytes"].items():
        is_elsewhere = recipe.cache.dir and name in ("feature_cache", "feature_tier")
        folders[RunDirectory.of(recipe).features if is_elsewhere else recipe.output_dir] += size
    needs = [(f"The disk of {folder}", size, free_disk(folder)) for folder, size in folders.items()]
    return [
        f"{what} has room for {format_size(room)}, and the run needs {format_size(need)}."
        for what, need, room in [("Host memory", host, host_memory()), *needs]
        if need > room
    ]
