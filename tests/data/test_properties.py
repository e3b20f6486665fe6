"""Rules that hold for any lengths and masks, on seeded random ones."""

import random

import numpy as np
import pytest
import torch

from draftsmith.data.corpus import prepare
from draftsmith.data.forest import ChatForest
from draftsmith.data.pack import Pack
from draftsmith.data.schedule import Schedule, into_packs, share_out
from draftsmith.distributed.group import SequenceGroup
from draftsmith.recipe.schema import Recipe
from draftsmith.train.micro_batch import Tiling, choose_anchors, make_micro_batch
from draftsmith.train.sequence_shards import deal, zigzag
from tests import tiny
from tests.data.chats import assistant, user, write_lines

SEEDS = range(12)


def random_pack(seed, longest_run):
    """Each token's id is its row. The first document always has an anchor."""
    rng = np.random.default_rng(seed)
    runs = [rng.integers(1, longest_run, rng.integers(1, 6)) for _ in range(rng.integers(1, 6))]
    masks = [np.ones(3), *((np.arange(len(run)) + rng.integers(2)).repeat(run) % 2 for run in runs)]
    edges = np.cumsum([len(mask) for mask in masks])
    return Pack.of(rng.permutation(len(masks)), np.split(np.arange(edges[-1]), edges[:-1]), masks), masks


@pytest.mark.parametrize("limit", [24, 41, 97, 4096])
def test_stored_masks_are_the_answers_up_to_the_limit(limit, tiny_target, tmp_path):
    rng, tokenizer, rows, expected = random.Random(limit), tiny.make_tokenizer(), [], []
    for number in range(60):
        speakers = [user, assistant] * rng.randint(1, 4)
        rows.append([speak("".join(rng.choices("ab é漢", k=rng.randint(0, 6))) + ".") for speak in speakers])
        rows[-1][0]["content"] += chr(48 + number)  # so that no chat continues another
        tokens, mask = [], []
        for message in rows[-1]:
            parts = f"<|im_start|>{message['role']}\n", message["content"] + "<|im_end|>", "\n"
            for part, is_answer in zip(parts, (False, message["role"] == "assistant", False), strict=True):
                tokens += tokenizer.encode(part)
                mask += [is_answer] * (len(tokens) - len(mask))
        supervised = np.flatnonzero(mask[:limit])
        if 1 in np.diff(supervised):
            expected.append((tokens[: supervised[-1] + 1], mask[: supervised[-1] + 1]))

    data = {
        "train": write_lines(tmp_path / "a.jsonl", [{"messages": row} for row in rows]),
        "max_length": limit,
    }
    corpus = prepare(Recipe(target={"model": tiny_target}, data=data, output_dir=tmp_path))
    assert [
        (corpus.tokens(n).tolist(), corpus.mask(n).tolist()) for n in range(len(corpus.lengths))
    ] == expected
    assert corpus.summary["dropped"] == len(rows) - len(expected)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_pack_keeps_its_documents_and_no_label_crosses_a_seam(seed):
    (pack, masks), depth = random_pack(seed, 7), 1 + seed % 6
    assert pack.positions.tolist() == [position for mask in masks for position in range(len(mask))]
    assert pack.owners.tolist() == [number for number, mask in enumerate(masks) for _ in mask]
    expected = []
    for rows, mask in zip(pack.documents(), masks, strict=True):
        for anchor in np.flatnonzero(mask[1:]) + 1:
            answer_end = [*mask, 0].index(0, anchor)
            if labels := rows[anchor + 1 : answer_end][:depth].tolist():
                expected.append((rows[0], rows[anchor], labels))

    tiling = Tiling(depth, None, tile_rows=20, chunk_rows=8)
    plan = make_micro_batch(
        pack, choose_anchors(pack, None, [0]), tiling, torch.device("cpu"), SequenceGroup()
    )
    assert expected == [
        (start, stop, labels[alive].tolist())
        for tile in plan.tiles
        for start, stop, labels, alive in zip(
            tile.ranges.starts, tile.ranges.stops, tile.labels, tile.alive, strict=True
        )
    ]


@pytest.mark.parametrize("seed", SEEDS)
def test_a_step_has_the_same_samples_on_any_number_of_ranks_and_from_any_start(seed):
    rng = np.random.default_rng(seed)
    lengths, pack_tokens = rng.integers(3, 300, 400), int(rng.integers(200, 2000))
    samples = np.flatnonzero(rng.random(400) < 0.9)
    forest = ChatForest.unshared(lengths)
    straight, resumed = (Schedule(samples, forest, 6000, seed) for _ in range(2))
    steps = [straight[step] for step in range(3 * straight.steps_per_epoch)]
    for step in rng.permutation(len(steps))[:6].tolist():
        even = straight.tokens / straight.steps_per_epoch
        assert abs(lengths[steps[step]].sum() - even) <= lengths.max()
        shares = share_out(resumed[step], forest, lengths[resumed[step], None], int(rng.integers(1, 60)))
        packs = [into_packs(share, forest, pack_tokens) for share in shares]
        assert sorted(sample for own in packs for pack in own for sample in pack) == sorted(steps[step])
        for share, own in zip(shares, packs, strict=True):
            assert len(own) <= 1 + 2 * lengths[share].sum() / pack_tokens


@pytest.mark.parametrize("ranks", [1, 2, 3, 4, 8])
def test_zigzag_evens_out_rows_and_the_cost_of_causal_attention(ranks):
    for count in [*range(40), 501, 4097, 30_000]:
        owners = zigzag(count, ranks)
        rows, cost = (np.bincount(owners, weights, ranks) for weights in (None, np.arange(count)))
        assert len(rows) == ranks and rows.sum() == count
        assert np.ptp(rows) <= 2 + 0.01 * count / ranks
        assert count < 500 or np.ptp(cost) < 0.05 * cost.mean()


@pytest.mark.parametrize("seed", SEEDS)
def test_each_row_has_one_owner_and_an_anchors_owner_holds_the_row_before_it(seed):
    (pack, _), ranks = random_pack(seed, [5, 600][seed % 2]), 1 + seed % 5
    anchors = choose_anchors(pack, [None, 1, 30][seed % 3], [seed])
    anchor_owners, row_owners = deal(pack, anchors, ranks)
    assert len(row_owners) == len(pack.tokens) and set(row_owners) <= set(range(ranks))
    assert row_owners[anchors - 1].tolist() == anchor_owners.tolist()
    assert np.ptp(np.bincount(anchor_owners, minlength=ranks)) <= 2 + 0.01 * len(anchors)
