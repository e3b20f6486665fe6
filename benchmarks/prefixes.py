"""Time a step of `train`, with the target in the process, on data with and without shared prefixes.

python -m benchmarks.prefixes [--against CHECKOUT] [--algorithm eagle3] [--shape smollm2]

A step holds all of a data set's samples. CHECKOUT is another version of Draftsmith, to time on the same data.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks import workloads
from benchmarks.measuring import IS_GPU, make_parser, print_row, start_table
from draftsmith.prefixes import find_forest

ROOT = Path(__file__).parents[1]
Exchange = tuple[np.ndarray, np.ndarray]  # a prompt and its answer
# It uses only what every version has. On a CPU, the process's own time is safe from other work.
TIMED_TRAIN = """
import sys, time, torch
from draftsmith.cli import main
from draftsmith.train.trainer import Trainer

def timed(self, *arguments, step=Trainer.step, **options):
    clock = time.perf_counter if torch.cuda.is_available() else time.process_time
    start = clock()
    step(self, *arguments, **options)
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    print("seconds", clock() - start)

Trainer.step = timed
main(sys.argv[1:])
"""


def text(random: np.random.Generator, tokens: int) -> np.ndarray:
    return random.integers(workloads.DRAFT_VOCAB, size=tokens)


def rewritten_chat(random: np.random.Generator) -> Iterator[Exchange]:
    """40 turns, whose answers open with four tokens that history drops, as with an empty think block."""
    history = text(random, 0)
    for _ in range(40):
        history, answer = np.append(history, text(random, 25)), text(random, 25)
        yield history, np.append(text(random, 4), answer)
        history = np.append(history, answer)


def system_prompt(random: np.random.Generator) -> Iterator[Exchange]:
    opening = text(random, 2000)
    for _ in range(16):
        yield np.append(opening, text(random, 64)), text(random, 64)


def nothing_shared(random: np.random.Generator) -> Iterator[Exchange]:
    for _ in range(16):
        yield text(random, 128), text(random, 128)


DATA = {"A 40-turn chat": rewritten_chat, "A system prompt": system_prompt, "Nothing shared": nothing_shared}


def write_rows(path: Path, exchanges: list[Exchange]) -> None:
    with path.open("w") as file:
        for prompt, answer in exchanges:
            mask = [0] * len(prompt) + [1] * len(answer)
            print(json.dumps({"input_ids": np.append(prompt, answer).tolist(), "loss_mask": mask}), file=file)


def step_seconds(checkout: Path, folder: Path, algorithm: str) -> float:
    with tempfile.TemporaryDirectory() as run:
        recipe = {
            "target": {"model": str(folder / "target")},
            "draft": {"algorithm": algorithm} | ({} if algorithm == "eagle3" else {"mask_token_id": 1}),
            "data": {"train": str(folder / "train.jsonl"), "validation": str(folder / "validation.jsonl")},
            "train": {"max_steps": 3 if IS_GPU else 1, "tokens_per_step": 1 << 20, "ramp": 0},
            "cache": {"memory_gib": 0},
            "output_dir": f"{run}/run",
        }
        (folder / "recipe.yaml").write_text(json.dumps(recipe))
        command = [sys.executable, "-c", TIMED_TRAIN, "train", str(folder / "recipe.yaml")]
        environment = os.environ | {"PYTHONPATH": str(checkout)}
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return [float(line.split()[1]) for line in done.stdout.splitlines() if line.startswith("seconds")][-1]


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--against", type=Path, metavar="CHECKOUT")
    parser.add_argument("--algorithm", default="eagle3")
    arguments = parser.parse_args()
    checkouts = [ROOT, arguments.against.resolve()] if arguments.against else [ROOT]
    start_table(arguments.shape, "Data", "Tokens", "Distinct", *["Seconds", "The other's"][: len(checkouts)])
    with tempfile.TemporaryDirectory() as name:
        folder, random = Path(name), np.random.default_rng(0)
        workloads.save_target(folder / "target", arguments.shape)
        write_rows(folder / "validation.jsonl", [(text(random, 8), text(random, 8))])
        for title, make in DATA.items():
            write_rows(folder / "train.jsonl", exchanges := list(make(random)))
            forest = find_forest([np.append(*each) for each in exchanges])
            times = [f"{step_seconds(checkout, folder, arguments.algorithm):.1f}" for checkout in checkouts]
            print_row(title, f"{forest.lengths.sum():,}", f"{forest.own.sum():,}", *times)


if __name__ == "__main__":
    main()
