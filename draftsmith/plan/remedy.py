"""The smallest change that makes a job fit."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch.distributed as dist

from draftsmith.engines.registry import ENGINES
from draftsmith.errors import UserError
from draftsmith.features.sizes import pack_rows
from draftsmith.plan.machine import NODE_GPUS, engine_gpus, is_streamed
from draftsmith.plan.memory import SIZES, MemoryEstimate, Setting
from draftsmith.recipe.schema import EngineSection, TrainSection
from draftsmith.token_tree import TokenTree

DOUBLINGS = [2**power for power in range(1, 8)]


@dataclass(frozen=True)
class EngineBytes:
    """On the fullest GPU of a replica."""

    dense: int
    experts: int
    prefill: int  # as if nothing were split, which is an upper bound

    @property
    def peak(self) -> int:
        return self.dense + self.experts + self.prefill


def estimate_engine(setting: Setting, section: EngineSection) -> EngineBytes:
    fullest, longest = setting.target.on_fullest_rank, setting.workload.longest
    if section.backend in ENGINES and ENGINES[section.backend].always_splits_experts:
        section = section.model_copy(update={"expert_parallel": False})
        stage = fullest(section.model_copy(update={"tensor_parallel": 1}))
        held = replace(fullest(section), experts=stage.experts // section.tensor_parallel)
    else:
        held = fullest(section)
    whole, rest = divmod(pack_rows(setting.recipe, longest), longest)
    tree = TokenTree.of_lengths([longest] * whole + ([rest] if rest else []))
    return EngineBytes(held.embedding_and_head + held.dense, held.experts, setting.target.prefill(tree))


def smallest_replica(setting: Setting) -> dict[str, Any] | None:
    """The engine keys of the fewest GPUs that hold the target."""
    target, usable, backend = setting.target.whole, setting.machine.usable, setting.recipe.engine.backend
    for gpus in (gpus for gpus in (1, *DOUBLINGS) if target.total < gpus * usable):
        node = min(gpus, NODE_GPUS)
        for tensor, is_expert in [(node, False), (gpus, target.experts > 0), (1, False)]:
            if tensor < gpus and backend in ENGINES and not ENGINES[backend].captures_in_a_pipeline:
                continue
            keys = {
                "tensor_parallel": tensor,
                "pipeline_parallel": gpus // tensor,
                "expert_parallel": is_expert,
            }
            with suppress(UserError):  # the target has no such plan
                if estimate_engine(setting, EngineSection(backend=backend, **keys)).peak <= usable:
                    return keys
    return None


def find_remedy(setting: Setting, is_engine_short: bool = False) -> str:
    """Changes that leave the result alone are tried first. Each is estimated before it is offered."""
    for words, changed in _moved_target(setting) if is_engine_short else _changes(setting):
        with suppress(UserError):
            estimate = changed.fitted()
            if estimate.peak <= changed.machine.usable:
                return words or _spelled("train", _lowered(setting, estimate))
    moved = ", another engine.backend" if setting.recipe.engine.backend == "local" else ""
    return f"Nothing small makes it fit. Use more memory per device{moved}, or a smaller draft."


def _changes(setting: Setting) -> Iterator[tuple[str, Setting]]:
    recipe, machine = setting.recipe, setting.machine
    open_sizes = TrainSection(**recipe.train.model_dump(exclude_unset=True, exclude=SIZES))
    opened = replace(setting.job, recipe=recipe.model_copy(update={"train": open_sizes}))
    yield "", replace(setting, job=opened)  # `find_remedy` names the sizes that the planner then chooses

    def change(section: str, **values: Any) -> tuple[str, Setting]:
        return _spelled(section, values), setting.changed(section, **values)

    if recipe.parallel.shards:
        yield change("parallel", shards=None)
    for ring in (recipe.parallel.ring * factor for factor in DOUBLINGS):
        if setting.ranks % (ring * recipe.parallel.ulysses) == 0:
            yield change("parallel", ring=ring)
    if recipe.train.precision in ("fp32", "fp8"):
        yield change("train", precision="bf16")
    if machine.gpus > 1 and recipe.engine.backend == "local":
        yield from (each for each in _moved_target(setting) if each[1].machine.gpus == machine.gpus)
    for length in (setting.workload.longest // factor for factor in DOUBLINGS):
        if length >= 2048:
            words, shorter = change("data", max_length=length)
            yield words, replace(shorter, workload=setting.workload.cut_to(length))
    if machine.gpus:
        for ranks in (setting.ranks * factor for factor in DOUBLINGS[:3]):
            yield f"Use {ranks + engine_gpus(recipe)} GPUs.", replace(setting, ranks=ranks)
        if recipe.engine.backend == "local":
            yield from _moved_target(setting)


def _moved_target(setting: Setting) -> Iterator[tuple[str, Setting]]:
    """The target on GPUs of its own. Not during a run: estimating its split needs a fake process group."""
    if dist.is_initialized() or not (keys := smallest_replica(setting)):
        return
    recipe, machine = setting.recipe, setting.machine
    keys = ({} if is_streamed(recipe) else {"backend": "transformers"}) | keys
    keys = {key: value for key, value in keys.items() if value != getattr(recipe.engine, key)}
    moved, sequence = setting.changed("engine", **keys), recipe.parallel.ring * recipe.parallel.ulysses
    for trainers in (1, *DOUBLINGS[:3]):
        larger = replace(machine, gpus=max(machine.gpus, engine_gpus(moved.recipe) + trainers * sequence))
        more = f" Use {larger.gpus} GPUs." if larger.gpus > machine.gpus else ""
        words = _spelled("engine", keys) + more
        yield words, replace(moved, machine=larger, ranks=larger.trainers(moved.recipe))


def _lowered(setting: Setting, estimate: MemoryEstimate) -> dict[str, int]:
    given = setting.recipe.train.model_dump(exclude_unset=True, exclude_none=True)
    return {key: size for key, size in estimate.sizes.items() if size != given.get(key, size)}


def _spelled(section: str, values: dict[str, Any]) -> str:
    overrides = (f"{section}.{key}={json.dumps(value)}".replace('"', "") for key, value in values.items())
    return f"Set {' '.join(overrides)}."
