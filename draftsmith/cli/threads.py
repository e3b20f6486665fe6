"""How torch's CPU threads wait for each other."""

import os

import psutil

SAMPLE_SECONDS = 0.1
BUSY_SPINS = 1000  # OpenMP's own is 300,000


def spin_less_if_busy() -> None:
    """A thread spins while it waits for the others. If one of them has no core, every operation pays in full.

    With a core for each, spinning is the quickest way to wait. Call this before torch loads, which reads it.
    """
    asked = os.environ.get("OMP_NUM_THREADS", "")
    if asked == "1" or "OMP_WAIT_POLICY" in os.environ or "GOMP_SPINCOUNT" in os.environ:
        return
    if not hasattr(os, "sched_getaffinity"):  # only on Linux does torch use GNU OpenMP
        return
    cores = os.sched_getaffinity(0)
    threads = (
        int(asked) if asked.isdecimal() else min(len(cores), psutil.cpu_count(logical=False) or len(cores))
    )
    loads = psutil.cpu_percent(SAMPLE_SECONDS, percpu=True)
    taken = sum(load for core, load in enumerate(loads) if core in cores) / 100
    if len(cores) - taken < threads - 0.25:
        os.environ["GOMP_SPINCOUNT"] = str(BUSY_SPINS)
