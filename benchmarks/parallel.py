"""Count what each rank reads, computes and sends in a step, at Qwen3-8B's shape. Nothing is timed.

python -m benchmarks.parallel [--algorithm eagle3] [--workload agent]

The real scorer and optimiser run on the meta device, once per rank, with collectives that only count.
"""

import argparse
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch

from benchmarks import workloads
from benchmarks.measuring import print_row
from benchmarks.step import PEER_TERMS, default_job
from benchmarks.workloads import SEPARATE_ALGORITHMS
from draftsmith.distributed.group import Group, SequenceGroup
from draftsmith.distributed.world import World
from draftsmith.features.source import HiddenStates
from draftsmith.models.registry import build_empty
from draftsmith.ops.losses import Objective
from draftsmith.plan.tracing import Ledger
from draftsmith.recipe.schema import TrainSection
from draftsmith.train.micro_batch import Tiling, choose_anchors, make_micro_batch
from draftsmith.train.optimizer import Optimizer
from draftsmith.train.scoring import Scorer, Totals

META, MIB = torch.device("meta"), 2**20
LAYOUTS = [(1, 1), (1, 4), (4, 1), (2, 2)]  # ring, Ulysses


@contextmanager
def counting(sent: Counter) -> Iterator[None]:
    """Bytes that leave one rank. A group's handle is its rank and size."""
    done = SimpleNamespace(wait=lambda: None)

    def all_to_all_single(result, rows, received, counts, handle):
        sent["ulysses"] += rows.nbytes - counts[handle[0]] * rows[0].nbytes

    def transfer(operation, tensor, **_):
        sent["ring"] += tensor.nbytes * (operation == "send")

    def collective(passes, argument):
        def call(*tensors, group, **_):
            sent["weights"] += passes * tensors[argument].nbytes * (group[1] - 1) // group[1]
            return done

        return call

    dist = SimpleNamespace(
        all_to_all_single=all_to_all_single,
        P2POp=transfer,
        isend="send",
        irecv="receive",
        batch_isend_irecv=lambda operations: [],
        all_reduce=collective(2, 0),
        broadcast=collective(1, 0),
    )
    sharded = {"_reduce_scatter": collective(1, 1), "_all_gather": collective(1, 0)}
    with patch.multiple("draftsmith.distributed.group", dist=dist, **sharded):
        yield


def group(rank: int, size: int) -> Group:
    return Group(rank, size, (rank, size))


def count_pack(algorithm: str, workload: workloads.Workload, ring: int, ulysses: int, rank: int) -> Counter:
    config = default_job(algorithm, workloads.target_info("qwen3-8b")).config
    draft, counts = build_empty(config).bfloat16(), Counter()
    for weight in draft.parameters():
        weight.grad_dtype = torch.float32
    sequence = SequenceGroup(
        group(rank, ring * ulysses), group(rank // ulysses, ring), group(rank % ulysses, ulysses)
    )
    pack = workloads.make_pack(workload, np.random.default_rng(0))
    anchors = choose_anchors(pack, None if algorithm == "eagle3" else workload.anchors, [0])
    micro_batch = make_micro_batch(
        pack, anchors, Tiling(config.depth, None, 1 << 20, 1 << 20), META, sequence
    )
    scorer = Scorer(draft, Objective(PEER_TERMS[algorithm], 0.8), sequence.all)
    aux = torch.empty(len(micro_batch.aux_rows), draft.fc.in_features, dtype=torch.bfloat16, device=META)
    final = aux.new_empty(
        len(micro_batch.final_rows) if scorer.needs_teacher else 0, config.target_hidden_size
    )
    with counting(counts):
        scorer.score(
            micro_batch, HiddenStates(aux, final if len(final) else None), Totals.zeros(config.depth, META)
        )
    return counts + Counter(features=aux.nbytes + final.nbytes, work=draft.backend.flops)


def count_update(algorithm: str, ranks: int, optimizer: str) -> int:
    """What a rank sends on average: the gradients, Muon's updates, and the new weights."""
    draft, counts = build_empty(default_job(algorithm, workloads.target_info("qwen3-8b")).config), Counter()
    world = World(shards=group(0, ranks), device=META)
    updater = Optimizer(draft, torch.bfloat16, TrainSection(optimizer=optimizer), world)
    with counting(counts), Ledger():  # fused AdamW has no meta kernel, and the ledger skips it
        updater.reducer.finish()
        updater.step(torch.ones((), device=META), lr=1.0)
    return counts["weights"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--algorithm", action="append", choices=SEPARATE_ALGORITHMS)
    parser.add_argument("--workload", choices=workloads.WORKLOADS, default="agent")
    arguments = parser.parse_args()
    algorithms = arguments.algorithm or ["eagle3", "dflash"]
    workload = workloads.WORKLOADS[arguments.workload]

    print("For one pack, on the rank that has most of each:\n")
    print_row(
        "Algorithm",
        "Ring x Ulysses",
        "Hidden states, MiB",
        "Of one rank's",
        "Work over the mean",
        "Ulysses, MiB",
        "Ring, MiB",
    )
    print_row(*["---"] * 7)
    for algorithm in algorithms:
        for ring, ulysses in LAYOUTS:
            ranks = [count_pack(algorithm, workload, ring, ulysses, rank) for rank in range(ring * ulysses)]
            most = {key: max(rank[key] for rank in ranks) for key in ("features", "work", "ulysses", "ring")}
            if len(ranks) == 1:
                alone = most["features"]
            balance = most["work"] / np.mean([rank["work"] for rank in ranks])
            features = (round(most["features"] / MIB), f"{most['features'] / alone:.3f}")
            sent = (round(most[kind] / MIB) for kind in ("ulysses", "ring"))
            print_row(algorithm, f"{ring} x {ulysses}", *features, f"{balance:.3f}", *sent)
    print("\nGradients, updates and weights that each rank sends once a step, MiB:\n")
    print_row("Algorithm", "Optimiser", "8 ranks", "64 ranks")
    print_row(*["---"] * 4)
    for algorithm in algorithms:
        for optimizer in ("muon", "adamw"):
            sent = (round(count_update(algorithm, ranks, optimizer) / MIB) for ranks in (8, 64))
            print_row(algorithm, optimizer, *sent)


if __name__ == "__main__":
    main()
