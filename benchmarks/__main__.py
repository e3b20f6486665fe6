"""Run every benchmark of speed and memory, each in a process of its own, and print its table.

python -m benchmarks [NAME ...]
python -m benchmarks gpu [--help]

Where speculators is installed, the training step is timed beside its own.
`gpu` is apart from the rest: it checks a GPU and times the main steps, within nine minutes.
"""

import argparse
import subprocess
import sys

import torch

from benchmarks import gpu

EVERYWHERE = [
    "counts",
    "step",
    "prefixes",
    "kernels",
    "capture",
    "compiles",
    "commands",
    "parallel",
    "prepare",
    "features",
    "memory",
]
ON_A_GPU = [
    "step --no-peer train.precision=fp8",
    "step --no-peer --workload ragged --workload long",
    "commands train.precision=fp8",
]


def main() -> None:
    if sys.argv[1:2] == ["gpu"]:
        gpu.main(sys.argv[2:])
        return
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(EVERYWHERE))
    names, failed = parser.parse_args().names or EVERYWHERE, []
    if unknown := set(names) - set(EVERYWHERE):
        parser.error(f"{min(unknown)!r} is not one of {', '.join(EVERYWHERE)}")
    commands = EVERYWHERE + (ON_A_GPU if torch.cuda.is_available() else [])
    for command in (each for name in names for each in commands if each.split()[0] == name):
        print(f"\n## python -m benchmarks.{command}\n", flush=True)
        if subprocess.run([sys.executable, "-m", *f"benchmarks.{command}".split()]).returncode:
            failed.append(command)
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
