"""Real torchrun agents and ranks, forked from one process that has already imported everything."""

import multiprocessing
import os
import socket
import sys
import time
from contextlib import contextmanager, suppress

import psutil

FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["tests.parallel.preload"])


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def _agent(arguments, log):
    from torch.distributed.run import main

    with open(log, "a") as file:  # noqa: PTH123
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    main(arguments)


def family_of(agents):
    processes = []
    for agent in agents:
        with suppress(psutil.NoSuchProcess):
            processes += [psutil.Process(agent.pid), *psutil.Process(agent.pid).children(recursive=True)]
    return processes


def is_gone(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


@contextmanager
def torchrun(ranks, script, *arguments, log, nodes=1, restarts=0):
    """Yields an agent for each node, and kills whatever of theirs is left at the end."""
    options = [f"--nnodes={nodes}", f"--nproc-per-node={ranks // nodes}", f"--max-restarts={restarts}"]
    options += [
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
        "--start-method=fork",
        "--run-path",
    ]
    command = [*options, str(script), *map(str, arguments)]
    agents = [FORKS.Process(target=_agent, args=([f"--node-rank={n}", *command], log)) for n in range(nodes)]
    for agent in agents:
        agent.start()
    try:
        yield agents
    finally:
        processes = family_of(agent for agent in agents if agent.is_alive())
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        while not all(map(is_gone, processes)):
            time.sleep(0.01)
        for agent in agents:
            agent.join()


def finish(agents, timeout=300):
    """The worst exit code, or None if an agent hangs."""
    for agent in agents:
        agent.join(timeout)
    codes = [agent.exitcode for agent in agents]
    return None if None in codes else max(map(abs, codes))


def run(ranks, script, *arguments, log, **options):
    with torchrun(ranks, script, *arguments, log=log, **options) as agents:
        assert finish(agents) == 0, log.read_text()[-6000:]
