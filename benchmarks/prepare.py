"""Time `prepare` beside the bare template-and-tokenise call, on generated chats.

    python benchmarks/prepare.py --chats 100000

CPU time includes worker processes, and is the figure to trust on a busy machine.
"""

import argparse
import json
import random
import resource
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from draftsmith.data.corpus import prepare
from draftsmith.recipe.schema import Recipe
from draftsmith.target.info import load_tokenizer


def write_chats(path: Path, count: int, most_turns: int, tokenizer: Any) -> None:
    """No message repeats, so that nothing is saved by remembering one."""
    rng = random.Random(0)
    pieces = tokenizer.batch_decode([[token] for token in range(min(len(tokenizer), 20_000))])
    words = [piece.strip() for piece in pieces if piece.startswith(" ") and piece.strip().isalpha()] or pieces
    with path.open("w", encoding="utf-8") as file:
        for _ in range(count):
            messages = [
                {"role": role, "content": " ".join(rng.choices(words, k=rng.randint(*length)))}
                for _ in range(rng.randint(1, most_turns))
                for role, length in (("user", (10, 80)), ("assistant", (20, 300)))
            ]
            file.write(json.dumps({"messages": messages}) + "\n")


def measure(name: str, work: Callable[[], Any]) -> float:
    def cpu_seconds() -> float:
        children = resource.getrusage(resource.RUSAGE_CHILDREN)
        return time.process_time() + children.ru_utime + children.ru_stime

    def peak_mib() -> float:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024

    cpu, wall, peak = cpu_seconds(), time.perf_counter(), peak_mib()
    work()
    cpu, wall = cpu_seconds() - cpu, time.perf_counter() - wall
    print(f"{name:16}{cpu:8.2f} s CPU{wall:8.2f} s wall{peak_mib():8.0f} MiB peak (+{peak_mib() - peak:.0f})")
    return cpu


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--chats", type=int, default=100_000)
    parser.add_argument("--turns", type=int, default=4, help="most answers in a chat")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "chats.jsonl")
        recipe = Recipe(target={"model": args.target}, data={"train": str(path)}, output_dir=folder)
        write_chats(path, args.chats, args.turns, load_tokenizer(recipe.target))

        def bare() -> None:
            tokenizer = load_tokenizer(recipe.target)
            with path.open(encoding="utf-8") as file:
                for line in file:
                    tokenizer.apply_chat_template(json.loads(line)["messages"], tokenize=True)

        baseline = measure("bare", bare)
        ours = measure("prepare", lambda: prepare(recipe))
        measure("prepare, cached", lambda: prepare(recipe))
        print(f"prepare takes {ours / baseline:.2f} times the bare CPU time")


if __name__ == "__main__":
    main()
