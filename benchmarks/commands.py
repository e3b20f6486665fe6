"""Time whole commands on a target with random weights: online training, its start, saving and resuming,
`regenerate` and `eval`.

python -m benchmarks.commands [--workload ragged] [--shape qwen3-8b] [recipe.key=value ...]

`train` runs as a process of its own, from tokenised chats, first with empty compile caches. At Qwen3-8B's
shape the temporary folder needs about 30 GiB for Eagle3.
"""

import gc
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM
from transformers.utils.logging import disable_progress_bar

from benchmarks import workloads
from benchmarks.measuring import IS_GPU, make_parser, print_row, seconds, start_table
from benchmarks.step import make_trainer
from draftsmith.evaluate.evaluation import EvalOptions
from draftsmith.evaluate.loading import evaluate_files
from draftsmith.evaluate.subject import Subject
from draftsmith.ops.device import default_device
from draftsmith.recipe.schema import Recipe
from draftsmith.recipe.yaml_file import load_recipe
from draftsmith.regenerate.regeneration import regenerate
from draftsmith.run_directory import RunDirectory
from draftsmith.target.model import load_target
from draftsmith.train.checkpoints import Checkpoints
from draftsmith.train.job import describe
from tests import tiny

STEPS, PROMPTS, EVAL_PROMPTS, NEW_TOKENS = (16, 128, 4, 256) if IS_GPU else (6, 32, 2, 32)


def write_job(folder: Path, shape: str, workload: workloads.Workload) -> Path:
    workloads.save_target(folder / "target", shape)
    random = np.random.default_rng(0)
    workloads.write_chats(folder / "chats.jsonl", workload, (STEPS + 1) * workload.packs_per_step)
    with (folder / "prompts.jsonl").open("w") as file:
        for length in random.integers(NEW_TOKENS // 2, NEW_TOKENS * 2, PROMPTS):
            message = {"role": "user", "content": "".join(random.choice(list("abcdefgh"), length))}
            print(json.dumps({"messages": [message]}), file=file)
    length = int(np.sum(workload.turns))
    step_tokens = workload.pack_tokens * workload.packs_per_step
    recipe = {
        "target": {"model": str(folder / "target")},
        "data": {"train": str(folder / "chats.jsonl"), "max_length": 2 * length},
        "train": {"tokens_per_step": step_tokens, "log_every": 1, "keep_checkpoints": 1},
        "regenerate": {"max_new_tokens": NEW_TOKENS},
        "output_dir": str(folder / "run"),
    }
    (folder / "recipe.yaml").write_text(json.dumps(recipe))
    return folder / "recipe.yaml"


def train(path: Path, overrides: list[str], first: int, last: int) -> tuple[float, list[dict]]:
    """Seconds from the start of the process until step `first` is logged, and every step's metrics."""
    metrics, log = path.parent / "run/metrics.jsonl", path.parent / "train.log"
    command = [sys.executable, "-m", "draftsmith", "train", path, *overrides, f"train.max_steps={last}"]
    caches = {name: str(path.parent / name) for name in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")}
    start = time.perf_counter()
    with (
        log.open("w") as out,
        subprocess.Popen(command, env=os.environ | caches, stdout=out, stderr=out) as run,
    ):
        while run.poll() is None and not (metrics.exists() and f'"step": {first},' in metrics.read_text()):
            time.sleep(0.05)
        waited = time.perf_counter() - start
    if run.returncode:
        sys.exit(log.read_text())
    return waited, [json.loads(line) for line in metrics.read_text().splitlines()]


def time_training(path: Path, overrides: list[str]) -> None:
    cold, lines = train(path, overrides, 1, STEPS)
    steady = [line for line in lines if line["step"] > STEPS // 3]
    print_row(
        "Online training", f"{statistics.median(line['tokens_per_s'] for line in steady):,.0f} tokens/s"
    )
    for part in steady[0]["seconds_per_step"]:
        each = statistics.median(line["seconds_per_step"][part] for line in steady)
        print_row(f"Of a step: {part}", f"{each:.3f} s")
    print_row("Cold start to the first step", f"{cold:.1f} s")
    shutil.rmtree(path.parent / "run")
    print_row("Warm start to the first step", f"{train(path, overrides, 1, 1)[0]:.1f} s")
    print_row("Resume to the next step", f"{train(path, overrides, 2, 2)[0]:.1f} s")
    shutil.rmtree(path.parent / "run/checkpoints")


def time_saving(recipe: Recipe) -> None:
    job = describe(recipe)
    trainer = make_trainer(job)
    checkpoints = Checkpoints(RunDirectory.of(recipe), 1, trainer.world)
    pause, write = seconds(partial(checkpoints.save, 1, trainer.optimizer)), seconds(checkpoints.wait)
    size = sum(file.stat().st_size for file in checkpoints.run.checkpoints.glob("*/*")) / 2**30
    print_row(f"Save {size:.2f} GiB", f"{pause:.2f} s of waiting, and {write:.2f} s in the background")
    print_row("Restore it", f"{seconds(partial(checkpoints.restore, 1, trainer.optimizer)):.2f} s")


def time_regenerating(recipe: Recipe) -> None:
    target, counts = load_target(recipe.target, default_device()), {}
    elapsed = seconds(lambda: counts.update(regenerate(recipe, target)))
    print_row(f"`regenerate`, {PROMPTS} prompts", f"{counts['tokens'] / elapsed:,.0f} tokens/s")
    model = AutoModelForCausalLM.from_pretrained(recipe.target.model, dtype=target.info.dtype)
    tokenizer = tiny.make_tokenizer()
    tokenizer.pad_token, tokenizer.padding_side = tokenizer.eos_token, "left"
    chats = [json.loads(line)["messages"] for line in Path(recipe.data.train[0]).read_text().splitlines()]
    batch = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    options = {"max_new_tokens": NEW_TOKENS, "do_sample": False, **batch.to(target.device)}
    elapsed = seconds(partial(model.to(target.device).generate, **options))
    print_row("transformers' `generate`, the same", f"{PROMPTS * NEW_TOKENS / elapsed:,.0f} tokens/s")


def time_evaluating(recipe: Recipe) -> None:
    draft, options = str(recipe.output_dir / "draft"), EvalOptions(max_new_tokens=NEW_TOKENS)
    result = evaluate_files(Subject(recipe.target, draft, recipe.data.train), options, EVAL_PROMPTS)
    print_row("`eval`, with no draft", f"{result['baseline_tokens_per_s']:.1f} tokens/s")
    print_row("`eval`, a round", f"as long as {result['acceptance_length'] / result['speedup']:.2f} tokens")


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("overrides", nargs="*", metavar="recipe.key=value")
    arguments = parser.parse_args()
    disable_progress_bar()
    for name in arguments.workload or ["ragged" if IS_GPU else "small"]:
        with tempfile.TemporaryDirectory() as folder:
            path = write_job(Path(folder), arguments.shape, workloads.WORKLOADS[name])
            recipe = load_recipe(path, [*arguments.overrides, f"data.train={folder}/prompts.jsonl"])
            start_table(f"{arguments.shape}, {name}", "", "Result")
            gc.collect()
            torch.cuda.empty_cache()  # for the other process
            time_training(path, arguments.overrides)
            for measure in (time_regenerating, time_evaluating, time_saving):
                measure(recipe)
                gc.collect()


if __name__ == "__main__":
    main()
