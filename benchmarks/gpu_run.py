"""A short whole run in a real process group: from tokenised chats to a draft that decodes."""

import json
import os
from contextlib import nullcontext
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor

from benchmarks import workloads
from benchmarks.measuring import IS_GPU, logged_warnings
from benchmarks.stages import write_result
from draftsmith import Recipe, load_draft, train_draft
from draftsmith.distributed.group import Group
from draftsmith.distributed.world import choose_device
from draftsmith.ops.device import default_device

STEPS, PACKS, DISTINCT_TOKENS = 12, 8, 64
# These warn when a run steps down to a slower path, or when its planner fails.
FAULT_LOGGERS = ("draftsmith.run.preflight", "draftsmith.target.prefill", "draftsmith.run.memory_check")


class GroupOfOne(Group):
    """Alone, a rank skips its collectives. This one makes them, so its gradients and weights go through."""

    def all_reduce(self, tensor: Tensor) -> Tensor:
        dist.all_reduce(tensor, group=self.handle)
        return tensor

    def broadcast(self, tensor: Tensor, source: int) -> None:
        dist.broadcast(tensor, group=self.handle, group_src=source)

    def start_reduce_scatter(self, tensor: Tensor) -> list[Any]:
        return [dist.reduce_scatter_tensor(self.own(tensor), tensor, group=self.handle, async_op=True)]

    def all_gather(self, tensor: Tensor) -> None:
        dist.all_gather_into_tensor(tensor, tensor.clone(), group=self.handle)


def check_run(folder: Path, shape: str, workload: str, algorithm: str, ranks: int) -> None:
    work = workloads.WORKLOADS[workload]
    workloads.save_target(folder / "target", shape)
    workloads.write_chats(folder / "chats.jsonl", work, PACKS, DISTINCT_TOKENS)
    recipe = Recipe(
        target={"model": str(folder / "target")},
        draft={"algorithm": algorithm},
        data={"train": str(folder / "chats.jsonl"), "validation_fraction": 0.125},
        train={"max_steps": STEPS, "tokens_per_step": work.tokens_per_step, "log_every": 1},
        output_dir=folder / "run",
    )
    if ranks == 1:
        _run_rank(0, ranks, recipe, folder)
    else:
        torch.multiprocessing.spawn(_run_rank, (ranks, recipe, folder), ranks)


def _run_rank(rank: int, ranks: int, recipe: Recipe, folder: Path) -> None:
    os.environ.update(dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)))
    os.environ.update(dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(ranks)))
    choose_device()
    backends = "cpu:gloo,cuda:nccl" if IS_GPU else "gloo"
    dist.init_process_group(backends, f"file://{folder.resolve()}/store", rank=rank, world_size=ranks)
    unskipped = patch("draftsmith.distributed.world.Group", GroupOfOne) if ranks == 1 else nullcontext()
    with unskipped, logged_warnings(*FAULT_LOGGERS) as problems:
        draft = train_draft(recipe)
    backend = dist.group.WORLD._get_backend(default_device())
    name, collectives = backend.name(), backend._get_sequence_number_for_group()
    dist.destroy_process_group()
    if rank:
        return

    lines = [json.loads(line) for line in (recipe.output_dir / "metrics.jsonl").read_text().splitlines()]
    first, last = (line["validation"]["loss"] for line in (lines[0], lines[-1]))
    if any(line.get("skipped_steps") or line.get("skipped_samples") for line in lines):
        problems.append("Some gradients or states were not finite.")
    if not last < first:
        problems.append("The draft did not learn.")
    if collectives < STEPS:
        problems.append(f"The steps did not go through {name}.")
    answer = load_draft(draft, recipe.target.model).decode("Hello", max_new_tokens=8)
    detail = f"The validation loss went from {first:.3f} to {last:.3f}, over {name} with world size {ranks}."
    figures = {"backend": name, "collectives": collectives, "decoded": answer.tokens}
    write_result(folder, " ".join(problems), detail, **figures)
