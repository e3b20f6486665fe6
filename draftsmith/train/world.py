"""The processes of a run. Alone, every collective is the identity and no socket is opened."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from draftsmith.errors import UserError
from draftsmith.spec import default_device

TIMEOUT = timedelta(minutes=30)


class World:
    def __init__(self, rank: int = 0, size: int = 1) -> None:
        self.rank, self.size, self.device = rank, size, default_device()

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def add_up(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def most(self, value: int) -> int:
        """Goes over the hosts' own network, so it does not wait for the GPU."""
        tensor = torch.tensor(value)
        if self.size > 1:
            dist.all_reduce(tensor, dist.ReduceOp.MAX)
        return int(tensor)

    def barrier(self) -> None:
        self.most(0)

    def own_rows(self, count: int) -> slice:
        """This rank's share of a tensor whose optimiser state is sharded. It may be empty."""
        share = -(-count // self.size)
        return slice(min(self.rank * share, count), min((self.rank + 1) * share, count))

    def add_up_rows(self, tensor: Tensor) -> None:
        """Leave the sum over all ranks in this rank's rows."""
        if self.size > 1 and len(tensor) % self.size:
            dist.all_reduce(tensor)
        elif self.size > 1:
            dist.reduce_scatter_tensor(tensor[self.own_rows(len(tensor))], tensor)

    def share_rows(self, tensor: Tensor) -> None:
        """Give every rank the rows of all."""
        if self.size > 1:
            padded = self.padded(tensor)
            dist.all_gather_into_tensor(padded, padded.chunk(self.size)[self.rank].clone())
            if padded is not tensor:
                tensor.copy_(padded[: len(tensor)])

    def padded(self, tensor: Tensor) -> Tensor:
        missing = -len(tensor) % self.size
        return F.pad(tensor, (0, 0) * (tensor.dim() - 1) + (0, missing)) if missing else tensor

    def broadcast(self, tensor: Tensor, source: int) -> Any:
        if self.size > 1:
            dist.broadcast(tensor, source)


def choose_device() -> None:
    if torch.cuda.is_available():
        index = int(os.environ.get("LOCAL_RANK", torch.cuda.current_device()))
        if index >= torch.cuda.device_count():
            raise UserError(f"This node has {torch.cuda.device_count()} GPUs. Lower --nproc-per-node.")
        torch.cuda.set_device(index)


@contextmanager
def join_world() -> Iterator[World]:
    size = int(os.environ.get("WORLD_SIZE", 1))
    if size == 1:
        yield World()
        return
    if os.environ.get("LOCAL_WORLD_SIZE") == str(size):  # one node needs no other interface
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    dist.init_process_group("cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo", timeout=TIMEOUT)
    yield World(dist.get_rank(), size)
    dist.destroy_process_group()  # not after a failure, when it could wait for the other ranks
