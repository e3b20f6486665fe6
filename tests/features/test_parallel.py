"""Sequence parallelism and resuming under torchrun, from a cache and over Mooncake."""

import pytest
import torch

from draftsmith.run.capture import capture
from draftsmith.run.pipeline import train
from draftsmith.train import __main__ as entry
from tests.distributed import launch
from tests.features.helpers import using
from tests.runs import masters_of, metrics_of, recipe_with

# A flat learning rate, so that a short run is the start of a long one.
OPTIONS = ["train.precision=fp32", "train.lr_decay=wsd", "train.warmup=0", "train.lr=1e-3"]
RING = ["parallel.ring=2"]


@pytest.fixture(params=["cache", "stream"])
def source(request, recipe_file):
    if request.param == "stream":
        return using(request.getfixturevalue("master"), request.getfixturevalue("engine"))
    options = [f"cache.dir={recipe_file.parent / 'features'}"]
    capture(recipe_with(recipe_file, *options))
    return [*options, "engine.backend=cache"]


def run_on(ranks, recipe_file, name, *options):
    run = recipe_file.with_name(name)
    launch.run(
        ranks,
        entry.__file__,
        recipe_file,
        *OPTIONS,
        f"output_dir={run}",
        *options,
        log=run.with_suffix(".log"),
    )
    return run


def test_shards_of_a_source_give_the_local_run_and_resume_on_any_layout(source, recipe_file):
    alone = train(recipe_with(recipe_file, *OPTIONS)).parent
    straight = run_on(2, recipe_file, "straight", *source, *RING)
    for ours, theirs in zip(metrics_of(straight)[1:], metrics_of(alone)[1:], strict=True):
        assert ours["loss"] == pytest.approx(theirs["loss"], rel=1e-5)
        assert ours["grad_norm"] == pytest.approx(theirs["grad_norm"], rel=1e-5)

    for stop in (3, 5, 10):  # mid-epoch, then an epoch's edge
        same = run_on(2, recipe_file, "same", *source, *RING, f"train.max_steps={stop}")
    torch.testing.assert_close(masters_of(same), masters_of(straight), rtol=0, atol=0)

    for ranks, layout, stop in [(2, RING, 3), (4, [*RING, "parallel.ulysses=2"], 5), (1, [], 10)]:
        moved = run_on(ranks, recipe_file, "moved", *source, *layout, f"train.max_steps={stop}")
    torch.testing.assert_close(masters_of(moved), masters_of(straight), rtol=0, atol=5e-5)
