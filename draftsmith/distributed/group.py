"""Some ranks, and the collectives among them. Among one rank, each is the identity."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

# Both were renamed after torch 2.11.
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)


@dataclass(frozen=True)
class Group:
    rank: int = 0
    size: int = 1
    handle: Any = None  # the process group; None where only the arithmetic is wanted

    def all_reduce(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(tensor, group=self.handle)
        return tensor

    def broadcast(self, tensor: Tensor, source: int) -> None:
        if self.size > 1:
            dist.broadcast(tensor, group=self.handle, group_src=source)

    def own_rows(self, count: int) -> slice:
        """This rank's share of a tensor that is sharded by rows. It may be empty."""
        share = -(-count // self.size)
        return slice(min(self.rank * share, count), min((self.rank + 1) * share, count))

    def own(self, tensor: Tensor) -> Tensor:
        return tensor[self.own_rows(len(tensor))]

    def start_reduce_scatter(self, tensor: Tensor) -> list[Any]:
        """Once the returned work is done, this rank's rows hold the sum over all ranks."""
        if self.size == 1:
            return []
        if len(tensor) % self.size:
            return [dist.all_reduce(tensor, group=self.handle, async_op=True)]
        return [_reduce_scatter(self.own(tensor), tensor, group=self.handle, async_op=True)]

    def all_gather(self, tensor: Tensor) -> None:
        """Give every rank the rows of all."""
        if self.size == 1:
            return
        missing = -len(tensor) % self.size
        whole = F.pad(tensor, (0, 0) * (tensor.dim() - 1) + (0, missing)) if missing else tensor
        _all_gather(whole, self.own(whole).clone(), group=self.handle)
        if missing:
            tensor.copy_(whole[: len(tensor)])

    def all_to_all(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """Differentiable. Rank i gets `sent[i]` of these rows, and gives `received[i]`."""
        return _AllToAll.apply(rows, sent, received, self.handle) if self.size > 1 else rows

    def start_send_recv(self, outgoing: list[Tensor], incoming: list[Tensor], distance: int) -> list[Any]:
        """Send to the rank that far ahead, and receive from the one that far behind."""
        ahead, behind = (self.rank + distance) % self.size, (self.rank - distance) % self.size
        sends = [dist.P2POp(dist.isend, tensor, group=self.handle, group_peer=ahead) for tensor in outgoing]
        recvs = [dist.P2POp(dist.irecv, tensor, group=self.handle, group_peer=behind) for tensor in incoming]
        return dist.batch_isend_irecv(sends + recvs)


ALONE = Group()


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, sent: list[int], received: list[int], handle: Any) -> Tensor:
        ctx.way_back = (received, sent, handle)
        result = rows.new_empty(sum(received), *rows.shape[1:])
        dist.all_to_all_single(result, rows.contiguous(), received, sent, handle)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _AllToAll.apply(grad, *ctx.way_back), None, None, None


@dataclass(frozen=True)
class SequenceGroup:
    """The ranks that share each pack: `all` is ring x Ulysses, with Ulysses the inner axis."""

    all: Group = ALONE
    ring: Group = ALONE
    ulysses: Group = ALONE
