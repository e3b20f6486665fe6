from itertools import groupby

import numpy as np
import pytest
import torch

from draftsmith.errors import Interrupted
from draftsmith.models.rounds import Tiling
from draftsmith.run import train
from draftsmith.train import loop
from draftsmith.train.ramp import default_ramp, narrow_rows, stage_at
from draftsmith.train.trainer import Trainer
from tests.models import cases
from tests.train.helpers import masters_of, metrics_of, recipe_with


def test_stages_deepen_and_end_with_the_whole_draft():
    stages = [stage_at(step, 70, 15) for step in range(80)]
    lengths = [(tuple(stage), len(list(steps))) for stage, steps in groupby(stages)]
    assert lengths == [((2, True), 30), ((4, True), 30), ((8, False), 10), ((15, False), 10)]
    assert stage_at(0, 0, 15) == stage_at(0, 0.9, 15) == (15, False)


def test_only_a_new_draft_on_a_cache_with_steps_to_spare_ramps_and_never_for_long():
    usual = {"steps": 1000, "tokens_per_step": 4096, "is_warm_start": False, "is_cached": True}
    assert default_ramp(**usual) == 0.875
    for change in ({"is_warm_start": True}, {"is_cached": False}, {"steps": 99}):
        assert default_ramp(**usual | change) == 0
    assert default_ramp(**usual | {"steps": 100_000, "tokens_per_step": 64_000}) == 0.01


def test_shallow_tiles_hold_more_rounds_in_no_more_slots():
    full = Tiling(depth=15, anchors=512, tile_rows=1500, chunk_rows=300)
    assert full.at_depth(15) == full
    for depth in (1, 2, 4, 8):
        rounds = full.at_depth(depth).tile_rows // depth
        assert rounds > 100 and rounds * (depth + 1) <= 100 * 16
        assert full.at_depth(depth).anchors > 512


def test_the_narrow_head_holds_the_frequent_tokens_of_a_frozen_plain_head():
    shape = {"vocab_size": 512, "draft_vocab_size": 512}
    counts = np.zeros(512, np.int64)
    counts[400:480] = 1
    draft = cases.make_draft("dflash", **shape)
    assert narrow_rows(draft, lambda: counts).tolist() == list(range(400, 480))
    assert narrow_rows(draft, lambda: counts + 1) is None  # it would be nearly the whole head
    assert narrow_rows(cases.make_draft("dflash", own_head=True, **shape), lambda: counts) is None
    assert narrow_rows(cases.make_draft("dspark", **shape), lambda: counts) is None


@pytest.mark.parametrize("algorithm", ["eagle3", "dflash"])
def test_a_run_stopped_within_its_ramp_resumes_exactly(algorithm, recipe_file, tmp_path, monkeypatch):
    options = [f"draft.algorithm={algorithm}", "draft.layers=1", "draft.depth=7", "train.ramp=0.7"]
    options += ["train.save_every=2", "train.validate_every=4"]
    monkeypatch.setattr(loop, "narrow_rows", lambda draft, counts: np.flatnonzero(counts()))
    straight = train(recipe_with(recipe_file, *options, f"output_dir={tmp_path / 'straight'}")).parent
    lines = metrics_of(straight)[1:]
    assert [line["depth"] for line in lines] == [1, 1, 1, 2, 2, 2, 4, 7, 7, 7]
    assert lines[3]["validation"]["acceptance_per_position"][2:] == [0] * 5

    real_step, calls = Trainer.step, iter(range(100))

    def step(*arguments):
        if next(calls) == 5:
            raise Interrupted("stopped", 15)
        real_step(*arguments)

    monkeypatch.setattr(Trainer, "step", step)
    with pytest.raises(Interrupted):
        train(recipe_with(recipe_file, *options))
    resumed = train(recipe_with(recipe_file, *options)).parent
    torch.testing.assert_close(masters_of(resumed), masters_of(straight), rtol=0, atol=0)
