"""Compare `draftsmith eval` with real vLLM on the CPU, in float32. Needs `make test-engines` first.

python -m benchmarks.served --target MODEL --prompts FILE DRAFT [DRAFT ...]
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from draftsmith.data.template import load_template
from draftsmith.evaluate.evaluation import EvalOptions, run_trials, summarise
from draftsmith.evaluate.prompts import read_prompts
from draftsmith.formats import load_draft, read_draft
from draftsmith.recipe.schema import TargetSection
from draftsmith.target.model import load_target

ROOT = Path(__file__).parent.parent


def serve(target: str, drafts: list[str], prompts: list[list[int]], max_tokens: int) -> dict:
    with TemporaryDirectory() as folder:
        ids, result = Path(folder, "ids.json"), Path(folder, "result.json")
        ids.write_text(json.dumps(prompts))
        script = [ROOT / ".venv-vllm/bin/python", ROOT / "tests/engines/vllm_decode.py"]
        options = [f"--target={target}", f"--prompts={ids}", f"--out={result}", f"--max-tokens={max_tokens}"]
        subprocess.run([*script, *options, *drafts], check=True, stdout=sys.stderr)
        return json.loads(result.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("drafts", nargs="+")
    parser.add_argument("--target", required=True)
    parser.add_argument("--prompts", required=True)
    parser.add_argument("--limit", type=int, default=8)
    parser.add_argument("--max-new-tokens", type=int, default=64)
    arguments = parser.parse_args()
    section = TargetSection(model=arguments.target, dtype="float32")
    target, template = load_target(section, "cpu"), load_template(section)
    chats = read_prompts([arguments.prompts], arguments.limit)

    trials = {}
    for source in arguments.drafts:
        options = EvalOptions(max_new_tokens=arguments.max_new_tokens, baseline=not trials)
        draft = load_draft(read_draft(source, target.info), target.teacher)
        trials[source] = list(run_trials(target, draft, template, chats, options))
    first = trials[arguments.drafts[0]]
    served = serve(
        arguments.target, arguments.drafts, [trial.prompt for trial in first], options.max_new_tokens
    )

    print(
        "| Draft | Here | vLLM | Rounds, here and in vLLM | vLLM's text is the target's |\n"
        + "|---" * 5
        + "|"
    )
    for source, theirs in served.items():
        ours = summarise(trials[source], 1, options)
        same = sum(
            tokens == trial.plain.tokens for tokens, trial in zip(theirs["tokens"], first, strict=True)
        )
        lengths = f"{ours['acceptance_length']:.3f} | {theirs['acceptance_length']:.3f}"
        print(f"| {source} | {lengths} | {ours['rounds']}, {theirs['drafts']} | {same} of {len(first)} |")


if __name__ == "__main__":
    main()
