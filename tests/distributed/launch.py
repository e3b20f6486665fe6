"""Real torchrun agents and ranks, forked from one process that has already imported everything."""

import multiprocessing
import os
import re
import sys
import time
from contextlib import contextmanager, suppress

import psutil

from draftsmith.engines.processes import free_port

FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["tests.distributed.preload"])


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
        # Its locks and ports are held until its last thread has ended.
        return not process.is_running() or (
            process.status() == psutil.STATUS_ZOMBIE and process.num_threads() == 1
        )
    return True


def _freeze(agent):
    """So that it starts no rank between our listing them and killing it."""
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(agent.pid)
        process.suspend()
        while process.status() not in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE):
            time.sleep(0.001)


def failure(log):
    """The log's end, and then the ranks' own errors, which torchrun's report would push out of sight."""
    text = log.read_text(errors="replace")
    lines = [line for line in text.splitlines() if re.search(r"Error: |^Warning: |^E\d{4} ", line)]
    own = [line[:500] for line in lines if not re.search("ChildFailed|descriptor not found|elastic", line)]
    return "\n".join([text[-3000:], "The ranks said:", *own[-15:]])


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
        living = [agent for agent in agents if agent.is_alive()]
        for agent in living:
            _freeze(agent)
        processes = family_of(living)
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
        if finish(agents) != 0:
            print(report := failure(log), file=sys.stderr)  # pytest shows captured output last
            raise AssertionError(report)
