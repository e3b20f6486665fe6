"""Trees of tokens, against a set of every prefix."""

import json

import numpy as np
import pytest

from draftsmith import prefixes
from draftsmith.data.forest import ChatForest
from draftsmith.data.schedule import Schedule, into_packs, share_out
from draftsmith.engines.transformers.server import MAX_REQUEST_BYTES
from draftsmith.plan.workload import Workload
from draftsmith.prefixes import find_forest
from draftsmith.token_tree import lay_out
from tests.models.cases import random_tree


def distinct_rows(documents):
    """A row is a prefix with its next token. Each document's last row is its own."""
    return len({tuple(each[:stop]) for each in documents for stop in range(2, len(each) + 1)}) + len(
        documents
    )


@pytest.mark.parametrize("seed", range(30))
def test_a_tree_holds_each_prefix_once_in_depth_first_order(seed):
    random = np.random.default_rng(seed)
    documents = [random.integers(2, size=random.integers(1, 9)) for _ in range(1 + seed)]
    tree, order = lay_out(documents, min_shared=1)
    assert sorted(order) == list(range(len(documents))) and len(tree.tokens) == distinct_rows(documents)
    for path, index in zip(tree.split(tree.paths), order, strict=True):
        assert tree.tokens[path].tolist() == documents[index].tolist()
        assert tree.positions[path].tolist() == list(range(len(path)))
        assert tree.tokens[path[:-1] + 1].tolist() == documents[index][1:].tolist()
        for count, row in enumerate(path, 1):
            assert np.flatnonzero(tree.ends[: row + 1] > row).tolist() == path[:count].tolist()

    is_chosen = np.append(True, random.random(seed) < 0.5)
    part, chosen = tree.subtree(is_chosen), [documents[index] for index in order[is_chosen]]
    assert [each.tolist() for each in part.documents()] == [each.tolist() for each in chosen]
    assert len(part.tokens) == distinct_rows(chosen) == find_forest(documents, 1).count_rows(order[is_chosen])


def test_a_short_common_start_is_not_shared_and_the_order_stays():
    documents = [np.append(np.arange(64), np.full(length, length)) for length in (3, 9, 1)]
    tree, order = lay_out(documents)
    assert order.tolist() == [0, 1, 2] and tree.paths.tolist() == list(range(len(tree.tokens)))


def test_an_index_that_has_forgotten_a_branch_still_gives_the_right_tokens(monkeypatch):
    documents = random_tree(np.random.default_rng(0), 60)[0]
    remembering = find_forest(documents)
    monkeypatch.setattr(prefixes, "MAX_BRANCHES", 3)
    forest = find_forest(documents)
    assert remembering.own.sum() < forest.own.sum() < forest.lengths.sum()
    for index, tokens in enumerate(documents):
        assert (
            forest.join(index, lambda owner: documents[owner][forest.shared[owner] :]).tolist()
            == tokens.tolist()
        )


@pytest.mark.parametrize("seed", range(8))
def test_steps_keep_a_chats_turns_together_and_packs_keep_to_their_rows(seed):
    random = np.random.default_rng(seed)
    documents, masks = random_tree(random, 120, 40)
    plain, samples = find_forest(documents), np.arange(120)
    forest = ChatForest(plain.lengths, plain.parents, plain.shared, plain.own, samples // 4)
    schedule, pack_tokens = Schedule(samples, forest, 500, seed), int(random.integers(50, 400))
    workload, seen = Workload(forest, samples, samples[:0], masks.__getitem__), []
    for step in map(schedule.__getitem__, range(schedule.steps_per_epoch)):
        for share in share_out(step, forest, forest.sizes[step, None], 1 + seed % 3):
            assert np.isin(forest.groups, forest.groups[share]).sum() == len(share)
            for pack in into_packs(share, forest, pack_tokens):
                rows = len(lay_out([documents[sample] for sample in pack])[0].tokens)
                assert rows == len(workload.pack(pack).tokens) <= max(pack_tokens, forest.widest)
                seen += pack
    assert sorted(seen) == samples.tolist() and 30 <= forest.groups[-1] < 80
    assert (
        schedule.steps_per_epoch > 1 and schedule[0].tolist() != schedule[schedule.steps_per_epoch].tolist()
    )


def test_the_transformers_engine_takes_the_request_for_any_pack():
    opening = np.full(2000, 250_000)
    documents = [np.append(opening, 250_001 + last) for last in range(1572)]
    plain, samples = find_forest(documents), np.arange(len(documents))
    forest = ChatForest(plain.lengths, plain.parents, plain.shared, plain.own, samples)
    largest = max(into_packs(samples.tolist(), forest, 8192), key=len)
    assert len(json.dumps([documents[sample].tolist() for sample in largest])) < 0.95 * MAX_REQUEST_BYTES


def test_ranks_are_even_when_chats_borrow_from_those_of_other_steps():
    """Eight questions on each of 200 passages, after one system prompt."""
    random = np.random.default_rng(0)
    passages = [
        np.append(np.arange(300), np.full(random.integers(2000, 6000), 300 + each)) for each in range(200)
    ]
    documents = [np.append(passage, np.full(200, each)) for passage in passages for each in range(8)]
    plain, samples = find_forest(documents), np.arange(len(documents))
    forest = ChatForest(plain.lengths, plain.parents, plain.shared, plain.own, samples)
    schedule, rows = Schedule(samples, forest, 65536, seed=0), []
    for step in map(schedule.__getitem__, range(schedule.steps_per_epoch)):
        shares = share_out(step, forest, forest.expected_rows(step, 8)[:, None], 8)
        rows.append([sum(map(forest.count_rows, into_packs(share, forest, 8192))) for share in shares])
    assert np.max(rows, 1).sum() / np.mean(rows, 1).sum() <= 1.05
