"""Under `engine.protocol=auto`, the ranks use RDMA only if it works for every one of them."""

from collections.abc import Callable
from contextlib import ExitStack, closing

import torch

from draftsmith.distributed.rank_store import RankStore
from draftsmith.errors import UserError
from draftsmith.transport.store import Link, Lost, Store
from draftsmith.transport.trial import put_known, read_known


def agree_on_link(
    link: Link, cause: str, rank_store: RankStore, trial: Callable[[], str]
) -> tuple[Link, str]:
    """Takes what `working_link` gave this rank, and gives the same protocol and cause to all."""
    protocols, causes = rank_store.gather("protocol", link.protocol), rank_store.gather("cause", cause)
    if "tcp" not in protocols:
        causes = rank_store.gather("fault", trial())
        if not any(causes):
            return link, ""
    elif "rdma" in protocols:
        causes.append(f"Rank {protocols.index('tcp')} does not use RDMA, as the others could.")
    return link.over_tcp(), next(filter(None, causes), "")


def try_rdma(
    link: Link,
    rank_store: RankStore,
    leader: int,
    segment_bytes: int,
    device: torch.device,
    try_engines: Callable[[Store], None],
) -> str:
    """Send from each engine to this rank's leader, and from there to this rank. Returns what failed."""
    key = fault = ""
    with ExitStack() as stack:
        try:
            store = stack.enter_context(closing(Store(link, segment_bytes)))
            if rank_store.rank == leader:
                try_engines(store)
                key = put_known(store, store.segment)
                stack.callback(store.remove, [key])
        except (Lost, UserError) as error:
            fault = str(error)
        key = rank_store.gather("known", key)[leader]
        if key and not fault:
            try:
                read_known(store, key, device)
            except (Lost, UserError) as error:
                fault = str(error)
        rank_store.gather("read", "")  # until then, the leaders' segments must stay
    first_line = fault.partition("\n")[0].rstrip(".")
    return f"{link.describe()} failed on rank {rank_store.rank}: {first_line}." if fault else ""
