"""Time `prepare` on a generated log with a line for each request.

    python -m benchmarks.logs --lines 1000000

Messages are short, so that the figures are those of reading and joining. All the first turns come first, then
all the second: no chat ends before every chat has begun.
"""

import argparse
import json
import tempfile
from pathlib import Path

from benchmarks.prepare import measure
from draftsmith.data import tokenise
from draftsmith.data.corpus import prepare
from draftsmith.recipe.schema import Recipe


def write_log(path: Path, chats: int, turns: int) -> None:
    with path.open("w", encoding="utf-8") as file:
        for turn in range(1, turns + 1):
            for chat in range(chats):
                *history, answer = (
                    {"role": role, "content": f"{word} {chat}.{number}"}
                    for number in range(turn)
                    for role, word in (("user", "Question"), ("assistant", "Answer"))
                )
                response = {"choices": [{"index": 0, "message": answer, "finish_reason": "stop"}]}
                file.write(json.dumps({"request": {"messages": history}, "response": response}) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--lines", type=int, default=100_000)
    parser.add_argument("--turns", type=int, default=4, help="lines of each chat")
    args = parser.parse_args()

    tokenise.MAX_WORKERS = 1  # so that one process holds all the memory
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "log.jsonl")
        recipe = Recipe(target={"model": args.target}, data={"train": str(path)}, output_dir=folder)
        write_log(path, 10, args.turns)
        measure("warm-up", lambda: prepare(recipe))
        write_log(path, args.lines // args.turns, args.turns)
        measure("prepare", lambda: prepare(recipe))
        summary = prepare(recipe).summary
        print(f"{summary['rows']:,} chats, {summary['joined']:,} lines joined")


if __name__ == "__main__":
    main()
