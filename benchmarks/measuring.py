"""What the benchmarks share: their options, a clock, warnings and tables."""

import argparse
import logging
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from benchmarks import workloads

IS_GPU = torch.cuda.is_available()


def make_parser(description: str, cpu_shape: str = "smollm2") -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--shape", choices=workloads.SHAPES, default="qwen3-8b" if IS_GPU else cpu_shape)
    parser.add_argument("--workload", action="append", choices=workloads.WORKLOADS)
    return parser


def seconds(work: Callable[[], object]) -> float:
    if IS_GPU:
        torch.cuda.synchronize()
    start = time.perf_counter()
    work()
    if IS_GPU:
        torch.cuda.synchronize()
    return time.perf_counter() - start


def median_seconds(work: Callable[[], object], repeats: int) -> float:
    """After one call to warm up."""
    return statistics.median([seconds(work) for _ in range(1 + repeats)][1:])


def compiled_graphs() -> int:
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


@contextmanager
def logged_warnings(*loggers: str) -> Iterator[list[str]]:
    messages = []

    def note(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.WARNING:
            messages.append(record.getMessage())
        return True

    for name in loggers:
        logging.getLogger(name).addFilter(note)
    try:
        yield messages
    finally:
        for name in loggers:
            logging.getLogger(name).removeFilter(note)


def start_table(shape: str, *columns: str) -> None:
    device = torch.cuda.get_device_name() if IS_GPU else f"{torch.get_num_threads()} CPU threads"
    print(f"{shape}, {device}, torch {torch.__version__}\n")
    print_row(*columns)
    print("|---" * len(columns) + "|")


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)
