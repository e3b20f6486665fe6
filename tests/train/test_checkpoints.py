"""Checkpoints by themselves: written by any number of ranks, read by any other, and cleared up by all."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from draftsmith.distributed.group import Group
from draftsmith.distributed.world import World, join_world
from draftsmith.errors import UserError
from draftsmith.recipe.schema import ParallelSection
from draftsmith.run_directory import RunDirectory
from draftsmith.train.checkpoints import Checkpoints
from tests.features.helpers import Child, as_rank

SMALL = {"weight": torch.arange(5.0)}


def rank_of(folder, whole, rank, size, keep=1):
    """Its checkpoints, and what they need of an optimiser that holds its rows of these tensors."""
    group = Group(rank, size)
    state = {key: (group.own(tensor) if tensor.dim() else tensor).clone() for key, tensor in whole.items()}
    holder = SimpleNamespace(
        state=state.copy, own_rows=lambda key: group.own_rows(len(whole[key])), publish=int
    )
    return Checkpoints(RunDirectory(folder), keep, World(shards=group)), holder


def save(folder, step, ranks, size, whole=SMALL, keep=1):
    for rank in ranks:
        checkpoints, holder = rank_of(folder, whole, rank, size, keep)
        checkpoints.save(step, holder)
        checkpoints.remove_older(step)
        checkpoints.wait()


def steps_in(folder):
    return sorted(int(path.name[5:]) for path in (folder / "checkpoints").iterdir())


@pytest.mark.parametrize("seed", range(12))
def test_any_number_of_ranks_reads_what_any_other_wrote(seed, tmp_path):
    random = np.random.default_rng(seed)
    writers, readers = random.integers(1, 13, size=2).tolist()
    shapes = [(), (1, 3), *(random.integers(1, 30, size=random.integers(1, 4)) for _ in range(5))]
    whole = {f"tensor {n}": torch.tensor(random.normal(size=shape)).float() for n, shape in enumerate(shapes)}
    save(tmp_path, 7, random.permutation(writers).tolist(), writers, whole)
    for rank in range(readers):
        checkpoints, holder = rank_of(
            tmp_path, {key: 0 * tensor for key, tensor in whole.items()}, rank, readers
        )
        checkpoints.restore(checkpoints.latest(), holder)
        torch.testing.assert_close(
            holder.state(), rank_of(tmp_path, whole, rank, readers)[1].state(), rtol=0, atol=0
        )


def test_a_folder_may_go_while_another_rank_lists_it(tmp_path, monkeypatch):
    save(tmp_path, 1, [0, 1], 2)
    save(tmp_path, 2, [0], 2)
    old, iterdir = tmp_path / "checkpoints/step-00000001", Path.iterdir

    def removed_first(path):
        if path == old:
            shutil.rmtree(old)
        return iterdir(path)

    monkeypatch.setattr(Path, "iterdir", removed_first)
    save(tmp_path, 2, [1], 2)
    assert steps_in(tmp_path) == [2]


def test_kills_in_a_save_and_in_a_removal_leave_the_whole_checkpoint(tmp_path, caplog):
    for step in (1, 2):
        save(tmp_path, step, [0, 1], 2, keep=2)
    next(tmp_path.glob("checkpoints/*1/shard-*")).unlink()
    for step in (3, 4):  # one rank is ahead, and must not take the only whole checkpoint for an old one
        save(tmp_path, step, [0], 2)
    checkpoints = rank_of(tmp_path, SMALL, 0, 1)[0]
    checkpoints.begin(start := checkpoints.latest(), {})
    assert start == 2 and steps_in(tmp_path) == [2]
    assert "step-00000003 was never finished" in caplog.text and "step-00000001" not in caplog.text


def resume_in_a_folder_of_its_own(rank, folder):
    with as_rank(rank, 2, folder / "rendezvous"), join_world(ParallelSection()) as world:
        with pytest.raises(UserError, match="shared storage"):
            Checkpoints(RunDirectory(folder / str(rank)), 1, world).latest()
        world.barrier()


def test_nodes_without_shared_storage_are_refused_and_keep_their_shards(tmp_path):
    for rank in range(2):
        save(tmp_path / str(rank), 1, [rank], 2)
    with (
        Child(resume_in_a_folder_of_its_own, 0, tmp_path) as one,
        Child(resume_in_a_folder_of_its_own, 1, tmp_path) as two,
    ):
        one.result(), two.result()
    assert len(list(tmp_path.glob("*/checkpoints/*/shard-*"))) == 2
