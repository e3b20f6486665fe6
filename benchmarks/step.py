"""Time a training step through the real trainer, with its metrics on, beside speculators if installed.

python -m benchmarks.step [--algorithm eagle3] [--workload chat] [--shape qwen3-8b] [train.key=value ...]
"""

import gc
import importlib.util
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from benchmarks import workloads
from benchmarks.measuring import IS_GPU, make_parser, print_row, seconds, start_table
from benchmarks.speculators_step import speculators_step
from draftsmith.data.pack import Features
from draftsmith.engines.cpu import keep_freed_memory
from draftsmith.models.algorithms import ALGORITHMS
from draftsmith.models.config import DraftConfig
from draftsmith.models.resolve import resolve_config, resolve_objective
from draftsmith.models.rounds import choose_anchors, plan_pack
from draftsmith.models.start import start_draft
from draftsmith.recipe import DraftSection, LossSection, TrainSection
from draftsmith.spec import TargetInfo, default_device
from draftsmith.teacher import Teacher
from draftsmith.train.feed import Batch
from draftsmith.train.trainer import Trainer
from draftsmith.train.world import World

WARM_UP_STEPS, TIMED_STEPS = 2, 4
Step = Callable[[], int]  # trains once, and returns the tokens it took
# The peers' losses, whatever our defaults are: a teacher's distribution costs more than a label.
TERMS = {
    "eagle3": {"kl": 1.0},
    "dflash": {"ce": 1.0},
    "dflash2": {"ce": 1.0},
    "dspark": {"ce": 0.1, "l1": 0.9},
}


def draft_config(algorithm: str, info: TargetInfo) -> DraftConfig:
    options = {"fc_norm": False} if algorithm == "eagle3" else {"mask_token_id": 1}
    return resolve_config(DraftSection(algorithm=algorithm, **options), info, None)


def train_options(arguments: list[str]) -> dict[str, str]:
    return dict(argument.removeprefix("train.").split("=", 1) for argument in arguments)


def make_trainer(config: DraftConfig, info: TargetInfo, section: TrainSection) -> Trainer:
    tables = torch.randn(2, info.vocab_size, info.width, dtype=info.dtype, device=default_device()).mul_(0.02)
    draft = start_draft(config, Teacher(*tables), lambda: np.zeros(info.vocab_size), None, seed=0)
    objective = resolve_objective(LossSection(terms=TERMS[config.algorithm]), config.algorithm)
    return Trainer(draft, objective, section, World())


def our_step(config: DraftConfig, info: TargetInfo, workload: workloads.Workload, options: dict) -> Step:
    anchors = None if config.algorithm == "eagle3" else workload.anchors
    section = TrainSection(**{"anchors": anchors, "precision": "bf16", "optimizer": "adamw"} | options)
    trainer = make_trainer(config, info, section)
    world, random = trainer.world, np.random.default_rng(0)
    most_rows = workload.documents * int(np.sum(workload.turns)) * (2 if workload.is_ragged else 1)
    states = workloads.make_features(most_rows, len(config.aux_layers), info, world.device)

    def batch(pack: workloads.Pack, is_last: bool) -> Batch:
        anchors = choose_anchors(pack, trainer.tiling.anchors, [0])
        plan = plan_pack(pack, anchors, trainer.tiling, world.device, world.sequence)
        final = states.final[: len(plan.final_rows)] if trainer.scorer.needs_teacher else None
        return Batch(plan, lambda: Features(states.aux[: len(plan.aux_rows)], final), is_last)

    def step() -> int:
        packs = [workloads.make_pack(workload, random) for _ in range(workload.packs_per_step)]
        trainer.step((batch(pack, pack is packs[-1]) for pack in packs), lr=1e-5)
        assert trainer.metrics()["skipped_steps"] == 0
        return sum(len(pack.tokens) for pack in packs)

    return step


def measure(make_step: Callable[[], Step]) -> tuple[str, str, str]:
    gc.collect()
    if IS_GPU:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    tokens, started = [], time.perf_counter()
    try:
        step, setup = make_step(), time.perf_counter() - started
        times = [seconds(lambda: tokens.append(step())) for _ in range(WARM_UP_STEPS + TIMED_STEPS)]
    except torch.OutOfMemoryError:
        return "out of memory", "", ""
    peak = f"{torch.cuda.max_memory_allocated() / 2**30:.1f}" if IS_GPU else ""
    return f"{np.median(np.divide(tokens, times)[WARM_UP_STEPS:]):,.0f}", peak, f"{setup + times[0]:.0f}"


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("options", nargs="*", metavar="train.key=value")
    parser.add_argument("--algorithm", action="append", choices=ALGORITHMS)
    parser.add_argument("--no-peer", action="store_true")
    arguments = parser.parse_args()
    info, has_peer = workloads.target_info(arguments.shape), importlib.util.find_spec("speculators")
    keep_freed_memory()  # as loading a target does; here the peer gains from it too

    start_table(arguments.shape, "Algorithm", "Workload", "Trainer", "Tokens/s", "Peak GiB", "First step, s")
    for algorithm in arguments.algorithm or ALGORITHMS:
        for name in arguments.workload or (["chat", "agent"] if IS_GPU else ["small"]):
            config, workload = draft_config(algorithm, info), workloads.WORKLOADS[name]
            steps = {
                "Draftsmith": partial(our_step, config, info, workload, train_options(arguments.options))
            }
            if has_peer and not arguments.no_peer:
                steps["speculators"] = partial(speculators_step, config, info, workload, default_device())
            for trainer, make_step in steps.items():
                print_row(algorithm, name, trainer, *measure(make_step))


if __name__ == "__main__":
    main()
