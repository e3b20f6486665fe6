"""Before a run: known values through each collective that it will use."""

import threading
from collections.abc import Callable
from concurrent.futures import Future

import torch
from torch import Tensor

from draftsmith.distributed.group import Group
from draftsmith.distributed.world import World
from draftsmith.errors import UserError

TIMEOUT_SECONDS = 60  # for each collective. A group's first one also connects its ranks
ROW_VALUES = 1 << 16  # large enough to leave the path for small messages
REMEDY = (
    "Set NCCL_DEBUG=INFO to see why. NCCL_SOCKET_IFNAME and NCCL_IB_HCA choose the network, and "
    "NCCL_P2P_DISABLE=1 avoids a faulty link between GPUs."
)

Rows = Callable[[int], Tensor]  # what each rank puts in: a row for every rank of the group
Collective = Callable[[Group, Rows], tuple[Tensor, Tensor]]  # returns what arrived, and what should have


def check_collectives(world: World) -> None:
    """Every rank must call it."""
    sequence = world.sequence
    uses = {
        "all": (world.all, [_all_reduce]),
        "optimiser shard": (world.shards, [_reduce_scatter, _all_gather, _broadcast, _all_reduce]),
        "replica": (world.replicas, [_all_reduce]),
        "sequence-parallel": (sequence.all, [_all_reduce]),
        "Ulysses": (sequence.ulysses, [_all_to_all]),
        "ring": (sequence.ring, [_send_and_receive]),
    }
    world.barrier()
    problem = None
    for title, (group, collectives) in uses.items():
        if group.size == 1:
            continue
        for collective in collectives:
            name = f"The {collective.__name__.strip('_').replace('_', '-')} among {title} ranks"
            try:
                is_right = _is_right(collective, group, world.device)
            except TimeoutError:
                raise UserError(f"{name} did not end within {TIMEOUT_SECONDS} s. {REMEDY}") from None
            except RuntimeError as error:
                raise UserError(f"{name} failed. {REMEDY}\n{error}") from None
            if not is_right and not problem:
                problem = f"{name} gave rank {world.all.rank} wrong values. {REMEDY}"
    if problem := world.any_message(problem):
        raise UserError(problem)


def _is_right(collective: Collective, group: Group, device: torch.device) -> bool:
    """Runs it in a daemon thread, since a collective that hangs cannot be interrupted."""
    outcome: Future[bool] = Future()

    def rows_of(rank: int) -> Tensor:  # small whole numbers, whose sums are exact
        values = torch.arange(group.size * ROW_VALUES, device=device) * (rank + 1) % 251
        return values.view(group.size, -1).float()

    def run() -> None:
        try:
            if device.type == "cuda":  # each thread has its own current device
                torch.cuda.set_device(device)
            outcome.set_result(torch.equal(*collective(group, rows_of)))
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return outcome.result(TIMEOUT_SECONDS)


def _sum(group: Group, rows_of: Rows) -> Tensor:
    return sum(map(rows_of, range(1, group.size)), rows_of(0))


def _all_reduce(group: Group, rows_of: Rows) -> tuple[Tensor, Tensor]:
    return group.all_reduce(rows_of(group.rank)), _sum(group, rows_of)


def _reduce_scatter(group: Group, rows_of: Rows) -> tuple[Tensor, Tensor]:
    rows = rows_of(group.rank)
    for work in group.start_reduce_scatter(rows):
        work.wait()
    return group.own(rows), group.own(_sum(group, rows_of))


def _all_gather(group: Group, rows_of: Rows) -> tuple[Tensor, Tensor]:
    rows = rows_of(group.rank)
    group.all_gather(rows)
    return rows, torch.stack([rows_of(rank)[rank].clone() for rank in range(group.size)])


def _broadcast(group: Group, rows_of: Rows) -> tuple[Tensor, Tensor]:
    rows = rows_of(group.rank)
    group.broadcast(rows, group.size - 1)
    return rows, rows_of(group.size - 1)


def _all_to_all(group: Group, rows_of: Rows) -> tuple[Tensor, Tensor]:
    received = group.all_to_all(rows_of(group.rank), [1] * group.size, [1] * group.size)
    return received, torch.stack([rows_of(rank)[group.rank].clone() for rank in range(group.size)])


def _send_and_receive(group: Group, rows_of: Rows) -> tuple[Tensor, Tensor]:
    outgoing, distances = rows_of(group.rank)[0], range(1, group.size)
    received = [torch.empty_like(outgoing) for _ in distances]
    for distance, incoming in zip(distances, received, strict=True):
        for work in group.start_send_recv([outgoing], [incoming], distance):
            work.wait()
    expected = [rows_of((group.rank - distance) % group.size)[0].clone() for distance in distances]
    return torch.stack(received), torch.stack(expected)
