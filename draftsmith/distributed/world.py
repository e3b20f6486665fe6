"""The processes of a run. Alone, every collective is the identity and no socket is opened."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from draftsmith.distributed.group import ALONE, Group, SequenceGroup
from draftsmith.errors import UserError
from draftsmith.ops.device import default_device
from draftsmith.recipe.schema import ParallelSection

TIMEOUT = timedelta(minutes=30)
GRACE_SECONDS = 5
MESSAGE_BYTES = 4096


@dataclass(frozen=True)
class World:
    """Two views of the same ranks: data x ring x Ulysses for the work, and replicas x shards for the
    optimiser's state, which is thus sharded over sequence ranks too."""

    all: Group = ALONE
    data: Group = ALONE
    sequence: SequenceGroup = field(default_factory=SequenceGroup)
    replicas: Group = ALONE
    shards: Group = ALONE
    device: torch.device = field(default_factory=default_device)
    hosts: Any = None  # all ranks, over gloo

    @property
    def is_first(self) -> bool:
        return self.all.rank == 0

    def all_reduce_max(self, value: int) -> int:
        """Goes over the hosts' own network, so it does not wait for the GPU."""
        tensor = torch.tensor(value)
        if self.all.size > 1:
            dist.all_reduce(tensor, dist.ReduceOp.MAX, self.hosts)
        return int(tensor)

    def barrier(self) -> None:
        self.all_reduce_max(0)

    def any_message(self, message: str | None) -> str | None:
        """That of one of the ranks that have one, on every rank."""
        sender = self.all_reduce_max(self.all.rank if message else -1)
        if sender < 0 or self.all.size == 1:
            return message
        text = bytearray((message or "").encode(errors="replace")[:MESSAGE_BYTES].ljust(MESSAGE_BYTES))
        dist.broadcast(torch.frombuffer(text, dtype=torch.uint8), sender, self.hosts)
        return text.decode(errors="replace").rstrip()


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def check_layout(section: ParallelSection, size: int, heads: int) -> None:
    if size % (section.ring * section.ulysses):
        raise UserError(
            f"parallel.ring x parallel.ulysses is {section.ring * section.ulysses}. It must divide the "
            f"{size} processes of this run. Change them, or torchrun's --nproc-per-node."
        )
    if size % (section.shards or size):
        raise UserError(
            f"parallel.shards is {section.shards}. It must divide the {size} processes of this run."
        )
    if heads % section.ulysses:
        raise UserError(
            f"parallel.ulysses is {section.ulysses}, which does not divide the draft's {heads} heads. "
            "Lower it, and use parallel.ring for the rest."
        )


def choose_device() -> None:
    if default_device().type == "cuda":
        index = int(os.environ.get("LOCAL_RANK", torch.cuda.current_device()))
        if index >= torch.cuda.device_count():
            raise UserError(f"This node has {torch.cuda.device_count()} GPUs. Lower --nproc-per-node.")
        torch.cuda.set_device(index)


@contextmanager
def join_world(section: ParallelSection) -> Iterator[World]:
    """Uses the caller's process group, if there is one."""
    is_ours = world_size() > 1 and not dist.is_initialized()
    if os.environ.get("LOCAL_WORLD_SIZE") == str(world_size()):  # one node needs no other interface
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    if is_ours:
        store, rank, size = next(dist.rendezvous("env://", timeout=TIMEOUT))
        # torchrun keeps its store when it restarts the ranks, with the addresses of the dead ones.
        store = dist.PrefixStore(f"attempt-{os.environ.get('TORCHELASTIC_RESTART_COUNT')}", store)
        backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=TIMEOUT)
    try:
        yield make_world(section) if dist.is_initialized() else World()
    except RuntimeError as error:
        if not isinstance(error, dist.DistError) and "gloo" not in str(error):
            raise
        time.sleep(GRACE_SECONDS)  # torchrun reports the first rank to exit, which should be the cause
        raise UserError(f"Lost contact with another rank. Look for the cause in its log.\n{error}") from None
    if is_ours:  # not after a failure, when this could wait for the other ranks
        dist.destroy_process_group()


def make_world(section: ParallelSection) -> World:
    size, sequence = dist.get_world_size(), section.ring * section.ulysses

    def axes(*shape: int) -> list[Group]:
        mesh = init_device_mesh(default_device().type, shape)
        return [
            Group(mesh.get_local_rank(axis), count, mesh.get_group(axis)) for axis, count in enumerate(shape)
        ]

    data, ring, ulysses = axes(size // sequence, section.ring, section.ulysses)
    group = SequenceGroup(axes(size // sequence, sequence)[1], ring, ulysses)
    shards = section.shards or size
    replicas, shard_group = axes(size // shards, shards)
    hosts = dist.new_group(backend="gloo", timeout=TIMEOUT)  # a caller's own group may have only NCCL
    everyone = Group(dist.get_rank(), size, dist.group.WORLD)
    return World(everyone, data, group, replicas, shard_group, hosts=hosts)
