"""torchrun for one node. Its store carries the samples' tokens, so here it listens on loopback alone."""

import socket
import sys

import torch.distributed as dist
from torch.distributed import run

from draftsmith.engines.processes import LOOPBACK


def main(arguments: list[str]) -> None:
    listener = socket.create_server((LOOPBACK, 0))
    port = listener.getsockname()[1]
    # torchrun joins a store that this process already serves on its port.
    store = dist.TCPStore(
        LOOPBACK, port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach()
    )
    run.main([f"--master-addr={LOOPBACK}", f"--master-port={store.port}", *arguments])


if __name__ == "__main__":
    main(sys.argv[1:])
