"""Every layout against one process."""

import json
from functools import cache

import numpy as np
import pytest
import torch

from draftsmith.distributed.group import Group, SequenceGroup
from draftsmith.distributed.world import World, check_layout
from draftsmith.errors import UserError
from draftsmith.recipe.schema import ParallelSection
from tests.distributed import launch, one_step
from tests.models import cases

LAYOUTS = {
    2: {
        "data 2": {},
        "data 2, replicated": {"shards": 1},
        "Ulysses 2": {"ulysses": 2},
        "ring 2": {"ring": 2},
    },
    3: {"ring 3": {"ring": 3}},
    4: {
        "ring 2 x Ulysses 2": {"ring": 2, "ulysses": 2},
        "data 2 x ring 2, hybrid": {"ring": 2, "shards": 2},
        "Ulysses 4 over 2 key heads": {"ulysses": 4},
    },
}


@pytest.fixture(scope="module")
def results_of(tmp_path_factory):
    folder = tmp_path_factory.mktemp("layouts")

    @cache
    def results(ranks):
        arguments = (one_step.__file__, folder, json.dumps(LAYOUTS[ranks]))
        launch.run(ranks, *arguments, log=folder / "log", nodes=2 if ranks == 4 else 1)
        return {name: torch.load(folder / f"{name}.pt", weights_only=True) for name in LAYOUTS[ranks]}

    return results


@cache
def alone(variant, step):
    return one_step.one_step(variant, one_step.STEPS[step], World())


@pytest.mark.parametrize("variant", one_step.VARIANTS)
@pytest.mark.parametrize(("ranks", "layout"), [(ranks, name) for ranks in LAYOUTS for name in LAYOUTS[ranks]])
def test_loss_metrics_gradients_and_update_equal_one_process(ranks, layout, variant, results_of):
    for step in one_step.STEPS:
        result, expected = results_of(ranks)[layout][variant, step], alone(variant, step)
        for key in ("loss", "grad_norm", "acceptance_per_position", "skipped_samples", "skipped_steps"):
            assert result["metrics"][key] == pytest.approx(expected["metrics"][key], rel=1e-5)
        assert result["metrics"]["skipped_samples"] == (step == "all")
        for key, value in expected["validation"].items():
            assert result["validation"][key] == pytest.approx(value, rel=1e-5)
        for name, gradient in expected["gradients"].items():
            # Eagle3's only query sees one key in three tokens, which leaves some gradients at rounding level.
            slack = 1e-6 * (step == "three tokens")
            assert (result["gradients"][name] - gradient).norm() <= 1e-5 * gradient.norm() + slack, name
        if step == "all":
            torch.testing.assert_close(result["weights"], expected["weights"], rtol=0, atol=1e-4)


@pytest.mark.parametrize("seed", range(10))
def test_ranks_take_each_row_and_round_once_at_its_true_position(seed):
    random, ranks = np.random.default_rng(seed), 2 + seed % 4
    masks = ["".join(str(n % 2) * random.integers(2, 400) for n in range(4)) for _ in range(1 + seed % 3)]
    draft = cases.make_draft("eagle3")
    pack, _ = cases.make_pack(draft.config, masks)
    groups = [SequenceGroup(Group(rank, ranks), Group(rank, ranks)) for rank in range(ranks)]
    plans, whole = [cases.plan_of(draft, pack, group=group) for group in groups], cases.plan_of(draft, pack)
    assert sorted(np.concatenate([plan.aux_rows for plan in plans])) == list(range(len(pack.tokens)))
    anchors = [np.concatenate([tile.ranges.stops for tile in plan.tiles]) for plan in (whole, *plans)]
    assert sorted(np.concatenate(anchors[1:])) == anchors[0].tolist()
    for plan in plans:
        assert (plan.ranges.positions - 1).tolist() == pack.positions[plan.aux_rows].tolist()
        for tile in plan.tiles:
            assert plan.aux_rows[tile.ranges.last_rows].tolist() == (tile.ranges.stops - 1).tolist()


@pytest.mark.parametrize(
    ("layout", "message"),
    [({"ring": 4}, "6 processes"), ({"ulysses": 3}, "4 heads"), ({"shards": 4}, "parallel.shards")],
)
def test_a_layout_that_cannot_work_is_refused(layout, message):
    with pytest.raises(UserError, match=message):
        check_layout(ParallelSection(**layout), size=6, heads=4)
