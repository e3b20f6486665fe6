"""`faulty.py FAULT COMMAND ...` runs a command with that fault in one rank alone."""

import os
import sys
import time

import torch
import torch.distributed as dist

from draftsmith.cli import main
from draftsmith.distributed import collective_check
from draftsmith.distributed.group import Group
from draftsmith.distributed.world import make_world
from draftsmith.errors import UserError
from draftsmith.features.local import LocalSource
from draftsmith.ops import kernels
from draftsmith.recipe.schema import ParallelSection


def wrong_kernel():
    real = kernels.Blockwise
    kernels.Blockwise = lambda backend, starts, stops: real(backend, starts, (stops - 1).clip(min=starts + 1))


def wrong_sum():
    real = Group.all_reduce
    Group.all_reduce = lambda group, tensor: real(group, tensor).add_(1)


def stuck_collective():
    Group.broadcast = lambda *_: time.sleep(1000)


def failing_source():
    real = LocalSource._capture

    def capture(source, request):
        if request.name.startswith("train") and int(request.name.split("-")[2]) >= 3:
            raise UserError("The engine has gone.")
        return real(source, request)

    LocalSource._capture = capture


def endless_regeneration():
    from draftsmith.run import pipeline

    pipeline.regenerate = lambda recipe: (print("Regenerating", flush=True), time.sleep(1000))


def use_a_group_for_gpus_alone():
    """As NCCL alone would, it refuses CPU tensors."""
    dist.init_process_group("cuda:gloo")
    world = make_world(ParallelSection())
    assert world.all_reduce_max(world.all.rank) == 1 and world.any_message("é" * world.all.rank) == "é"
    try:
        dist.all_reduce(torch.zeros(1))
    except RuntimeError:
        return
    sys.exit("The group took a CPU tensor.")


if __name__ == "__main__":
    # A forked rank would get a SIGINT for each thread of a killed torchrun. A user's ranks get none.
    torch.multiprocessing._prctl_pr_set_pdeathsig(0)
    fault, *command = sys.argv[1:]
    if fault == "stuck_collective":
        collective_check.TIMEOUT_SECONDS = 3
    if not command or (os.environ["RANK"] == ("0" if fault == "failing_source" else "1") and fault != "none"):
        globals()[fault]()
    if command:
        main(command)
