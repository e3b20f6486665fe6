import numpy as np
import pytest

from draftsmith.data.forest import ChatForest
from draftsmith.data.pack import Pack
from draftsmith.data.schedule import Schedule, into_packs, share_out
from draftsmith.train.micro_batch import choose_anchors


def random_lengths(seed):
    random = np.random.default_rng(seed)
    return (3 + random.pareto(1.0, random.integers(1, 300)) * 40).astype(int)


@pytest.mark.parametrize("seed", range(20))
def test_each_epoch_uses_each_sample_once_and_no_step_is_empty(seed):
    lengths = random_lengths(seed)
    samples = np.arange(len(lengths))[::2]
    schedule = Schedule(samples, ChatForest.unshared(lengths), [1, 100, 1000, 10**9][seed % 4], seed)
    for epoch in range(2):
        steps = [
            schedule[epoch * schedule.steps_per_epoch + step] for step in range(schedule.steps_per_epoch)
        ]
        assert all(len(step) for step in steps)
        assert sorted(np.concatenate(steps)) == samples.tolist()


def test_steps_are_even_and_depend_only_on_the_seed_and_the_step():
    lengths = np.random.default_rng(0).integers(10, 100, 2000)
    first, second, other = (
        Schedule(np.arange(2000), ChatForest.unshared(lengths), 1000, seed) for seed in (1, 1, 2)
    )
    steps = [first[step].tolist() for step in range(250)]
    assert all(890 < lengths[step].sum() < 1110 for step in steps)
    assert [second[step].tolist() for step in (249, 3)] == [steps[249], steps[3]]
    assert other[0].tolist() != steps[0] != steps[first.steps_per_epoch]


@pytest.mark.parametrize("seed", range(20))
def test_shares_and_packs_lose_nothing_and_keep_to_their_limits(seed):
    lengths = random_lengths(seed)
    forest = ChatForest.unshared(lengths)
    shares = share_out(np.arange(len(lengths)), forest, lengths[:, None], 1 + seed % 5)
    loads = [lengths[share].sum() for share in shares]
    assert max(loads) - min(loads) <= lengths.max()
    packs = [pack for share in shares for pack in into_packs(share, forest, 200)]
    assert sorted(np.concatenate(packs)) == list(range(len(lengths)))
    assert all(len(pack) == 1 or 0 < lengths[pack].sum() <= 200 for pack in packs)


def test_a_samples_anchors_change_with_the_epoch_and_not_with_its_neighbours():
    mask = np.arange(100) >= 20
    alone = Pack.of([7], [np.zeros(100)], [mask])
    packed = Pack.of([3, 7], [np.zeros(100)] * 2, [mask] * 2)
    anchors = choose_anchors(alone, 10, (0, 0))
    assert len(set(anchors)) == 10 and anchors.min() >= 20 and anchors.max() <= 98
    assert (choose_anchors(packed, 10, (0, 0))[10:] - 100).tolist() == anchors.tolist()
    assert choose_anchors(alone, 10, (0, 1)).tolist() != anchors.tolist()
