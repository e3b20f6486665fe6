"""Count the graphs that training compiles while every pack has new lengths. The counts should level off.

python -m benchmarks.compiles [--algorithm eagle3] [train.key=value ...]

A CPU traces a GPU's regions without generating code, and has no FlexAttention to count.
"""

from dataclasses import replace

import torch

from benchmarks import workloads
from benchmarks.measuring import IS_GPU, compiled_graphs, make_parser, print_row, start_table
from benchmarks.step import default_job, our_step, train_options
from benchmarks.workloads import SEPARATE_ALGORITHMS

STEPS = (1, 2, 4, 8, 16, 32) if IS_GPU else (1, 2, 4, 8)


def main() -> None:
    parser = make_parser(__doc__, cpu_shape="tiny")
    parser.add_argument("options", nargs="*", metavar="train.key=value")
    parser.add_argument("--algorithm", action="append", choices=SEPARATE_ALGORITHMS)
    arguments = parser.parse_args()
    info, options = (
        workloads.target_info(arguments.shape),
        train_options(arguments.options) | {"compile": True},
    )
    start_table(arguments.shape, "Algorithm", "Workload", *(f"After step {step}" for step in STEPS))
    for algorithm in arguments.algorithm or SEPARATE_ALGORITHMS:
        for name in arguments.workload or ["ragged" if IS_GPU else "small"]:
            torch.compiler.reset()
            workload, before = replace(workloads.WORKLOADS[name], is_ragged=True), compiled_graphs()
            step, counts = our_step(default_job(algorithm, info, **options), workload), []
            with torch.compiler.set_stance(force_backend=None if IS_GPU else "eager"):
                for _ in range(STEPS[-1]):
                    step()
                    counts.append(compiled_graphs() - before)
            print_row(algorithm, name, *(counts[number - 1] for number in STEPS))


if __name__ == "__main__":
    main()
