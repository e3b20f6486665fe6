"""Compare the planned peak with that of real runs on ragged data, target included. Nothing is timed.

python -m benchmarks.memory [--algorithm eagle3] [--shape wide]

A GPU's figure is its allocator's peak. A CPU's is summed from the profiler's allocation events.
Runs stop before their first checkpoint, whose copy the plan counts as host memory.
"""

import argparse
import gc
import json
import os
import tempfile
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.workloads import SEPARATE_ALGORITHMS
from draftsmith.data.corpus import prepare
from draftsmith.plan.machine import Machine
from draftsmith.plan.memory import Setting
from draftsmith.plan.workload import Workload
from draftsmith.recipe.schema import Recipe
from draftsmith.run.pipeline import train
from draftsmith.train.checkpoints import Checkpoints
from draftsmith.train.job import describe_shapes
from tests import tiny

MIB = 2**20
EXPERTS = {"model_type": "qwen3_moe", "num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
# name: (width, vocabulary, longest sample, what else the target has, keys of `train`)
SHAPES = {
    "narrow": (64, 2048, 256, {}, {"pack_tokens": 768, "tile_rows": 840, "chunk_rows": 420}),
    "wide": (384, 1024, 128, {}, {"pack_tokens": 256, "tile_rows": 420}),
    "vocabulary": (64, 24576, 128, {"tie_word_embeddings": True}, {"pack_tokens": 256, "chunk_rows": 210}),
    "long": (64, 1024, 1536, {}, {"pack_tokens": 1536, "tile_rows": 1680, "anchors": 300}),
    "experts": (128, 2048, 256, EXPERTS, {"pack_tokens": 512, "tile_rows": 630, "precision": "fp32"}),
    "adamw": (192, 4096, 192, {}, {"pack_tokens": 384, "tile_rows": 525, "optimizer": "adamw"}),
    "untiled": (96, 3072, 160, {}, {"pack_tokens": 480, "precision": "fp32"}),
    "short": (160, 6144, 48, {}, {"pack_tokens": 700, "tokens_per_step": 200, "precision": "fp32"}),
    "fp8": (
        128,
        3072,
        320,
        {},
        {"pack_tokens": 640, "tile_rows": 735, "chunk_rows": 300, "precision": "fp8"},
    ),
}


def make_recipe(folder: Path, algorithm: str, shape: str) -> Recipe:
    width, vocabulary, longest, extras, section = SHAPES[shape]
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "head_dim": width // 4}
    keys = {"model_type": "llama", **tiny.SHAPE, "vocab_size": vocabulary, "initializer_range": 0.02}
    config = AutoConfig.for_model(**keys | sizes | extras)
    # Loading then converts the weights, so they are allocated where the profiler sees them, and not mapped.
    AutoModelForCausalLM.from_config(config, dtype=torch.float16).save_pretrained(folder / "target")
    tiny.make_tokenizer().save_pretrained(folder / "target")
    random = np.random.default_rng(1)
    with (folder / "rows.jsonl").open("w") as file:
        tokens = 0
        while tokens < 4 * section["pack_tokens"]:
            length = int(longest * random.uniform(0.3, 1)) if tokens else longest
            mask = np.arange(length) >= length * random.uniform(0.2, 0.4)
            row = {"input_ids": random.integers(256, size=length).tolist(), "loss_mask": (1 * mask).tolist()}
            tokens += length
            print(json.dumps(row), file=file)
    return Recipe(
        target={
            "model": str(folder / "target"),
            "dtype": "float32" if section.get("precision") == "fp32" else "bfloat16",
        },
        draft={"algorithm": algorithm}
        | ({"vocab_size": vocabulary // 2} if algorithm == "eagle3" else {"layers": 2}),
        data={"train": str(folder / "rows.jsonl"), "validation_fraction": 0.2},
        train={"epochs": 1, "tokens_per_step": tokens // 2, "precision": "bf16"} | section,
        output_dir=folder / "run",
    )


class Finished(Exception):
    pass


def measure(recipe: Recipe) -> int:
    def run() -> None:
        stop = patch.object(Checkpoints, "save", side_effect=Finished)
        with stop, patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"), suppress(Finished):
            train(recipe)

    gc.collect()
    if torch.cuda.is_available():
        torch.cuda.reset_peak_memory_stats()
        run()
        return torch.cuda.max_memory_allocated()
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profiler:
        torch.autograd._enable_record_function(False)  # operators' events would take most of the time
        try:
            run()
        finally:
            torch.autograd._enable_record_function(True)
    events = [event for event in profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


def compare(folder: Path, algorithm: str, shape: str) -> tuple[int, int]:
    recipe = make_recipe(folder, algorithm, shape)
    setting = Setting.of(describe_shapes(recipe), Machine.here(), 1, Workload.of(prepare(recipe)))
    return setting.fitted().peak, measure(recipe)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--algorithm", action="append", choices=SEPARATE_ALGORITHMS)
    parser.add_argument("--shape", action="append", choices=SHAPES)
    arguments = parser.parse_args()
    algorithms = arguments.algorithm or list(SEPARATE_ALGORITHMS)
    print("The estimate's error, and the measured peak in MiB:\n")
    print("| Shape |", " | ".join(algorithms), "|\n|" + "---|" * (len(algorithms) + 1))
    for shape in arguments.shape or SHAPES:
        cells = []
        for algorithm in algorithms:
            with tempfile.TemporaryDirectory() as folder:
                estimated, measured = compare(Path(folder), algorithm, shape)
            cells.append(f"{estimated / measured - 1:+.1%} ({measured / MIB:.0f})")
        print(f"| {shape} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
