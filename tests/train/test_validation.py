"""Validation runs the rounds that `eval` would, and comes often enough to give a curve."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import draftsmith
from draftsmith.data.pack import Pack
from draftsmith.distributed.group import Group
from draftsmith.evaluate.decode import Verifier, decode
from draftsmith.run.pipeline import train
from draftsmith.run_directory import RunDirectory
from draftsmith.target.sampling import Sampling
from draftsmith.train.micro_batch import Tiling, choose_anchors
from draftsmith.train.validation import decoded_rounds, default_interval
from tests.runs import metrics_of, recipe_with

PROMPTS, ANSWER, DEPTH = 6, 24, 3


def write_rows(path, prompts, answers):
    rows = [
        {"input_ids": prompt + answer, "loss_mask": [0] * len(prompt) + [1] * len(answer)}
        for prompt, answer in zip(prompts, answers, strict=True)
    ]
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


@pytest.mark.parametrize("algorithm", ["eagle3", "dflash"])
def test_on_the_targets_greedy_text_it_counts_the_rounds_of_eval(
    algorithm, recipe_file, tiny_target, tmp_path
):
    options = [f"draft.algorithm={algorithm}", "draft.layers=1", "train.precision=fp32", "loss.terms={ce: 1}"]
    untrained = train(recipe_with(recipe_file, *options, "train.max_steps=0", f"output_dir={tmp_path / 'a'}"))
    target = draftsmith.load_draft(untrained, tiny_target).target
    verifier = Verifier(Sampling(), False, torch.Generator())
    prompts = np.random.default_rng(0).integers(97, 123, (PROMPTS, 8)).tolist()
    answers = [decode(target, None, prompt, verifier, ANSWER, ()).tokens for prompt in prompts]
    # It trains on their beginnings, so that some rounds go well and others badly.
    beginnings = write_rows(tmp_path / "train.jsonl", prompts, [answer[:12] for answer in answers])
    held_out = write_rows(tmp_path / "held.jsonl", prompts, answers)
    fitted = [f"data.train={beginnings}", "data.validation_fraction=0", "train.max_steps=60", "train.lr=0.01"]
    draft = train(recipe_with(recipe_file, *options, *fitted))

    measuring = [f"draft.init_from={draft}", "train.max_steps=0", f"output_dir={tmp_path / 'b'}"]
    measuring += [
        f"data.validation={held_out}",
        "train.anchors=4",
        "train.tile_rows=15",
        "train.pack_tokens=70",
    ]
    [line] = metrics_of(train(recipe_with(recipe_file, *options, *measuring)).parent)

    drafter, accepted = draftsmith.load_draft(draft, tiny_target).draft, []
    for prompt in prompts:
        *earlier, last = decode(target, drafter, prompt, verifier, ANSWER, ()).accepted
        accepted += [*earlier, min(last, ANSWER - 1 - sum(earlier) - len(earlier))]  # within the answer
    validation = line["validation"]
    assert set(accepted) >= {0, DEPTH} and validation["target_agreement"] == 1
    assert validation["acceptance_length"] == pytest.approx(1 + np.mean(accepted))
    assert validation["acceptance_per_position"] == pytest.approx(
        [np.mean(np.array(accepted) > at) for at in range(DEPTH)]
    )
    assert validation["anchor_acceptance_length"] != pytest.approx(validation["acceptance_length"], abs=0.02)


def test_rounds_follow_each_other_across_tiles_and_ranks():
    """Two answers have anchors 2 to 6 and 10 to 12. The last tile is a filler."""
    tiles = [SimpleNamespace(ranges=SimpleNamespace(stops=np.array(each))) for each in ([2, 3], [6, 12], [2])]
    micro_batch = SimpleNamespace(tiles=tiles, pack=SimpleNamespace(mask=np.zeros(14)))
    advances = [torch.tensor(each) for each in ([3, 4], [2, 1], [0])]
    other_rank = torch.zeros(14, dtype=torch.long)
    other_rank[[4, 5, 10, 11]] = torch.tensor([4, 1, 2, 3])
    group = SimpleNamespace(all_reduce=other_rank.add)
    assert decoded_rounds(micro_batch, advances, group).tolist() == [3, 1, 2, 2, 1]
    assert not len(decoded_rounds(micro_batch, [0 * each for each in advances], Group()))


def test_a_long_answer_is_validated_on_one_stretch():
    pack = Pack.of([0], [np.arange(3000)], [np.arange(3000) >= 10])
    tiling = Tiling(DEPTH, 8, 100, 100).for_validation()
    anchors = choose_anchors(pack, tiling.anchors, [0], tiling.is_consecutive)
    assert anchors.tolist() == list(range(anchors[0], anchors[0] + 512))


@pytest.mark.parametrize(
    ("steps", "held_out_steps", "interval"),
    [(14, 0.3, 5), (400, 8, 100), (2000, 8, 100), (100_000, 8, 2500), (400, 1000, 100), (0, 0, 5)],
)
def test_the_default_interval_follows_the_cost(steps, held_out_steps, interval):
    assert default_interval(steps, 1000, int(1000 * held_out_steps)) == interval


def test_a_short_run_gets_a_curve_and_records_its_interval(recipe_file):
    run = train(recipe_with(recipe_file, "train.max_steps=16", "train.log_every=10")).parent
    assert [line["step"] for line in metrics_of(run) if "validation" in line] == [0, 5, 10, 15, 16]
    assert RunDirectory(run).read_recipe().train.validate_every == 5
