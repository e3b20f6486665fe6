"""The fast path of training: the context once, then tiles of rounds, then chunks of the head.

Each level runs forward and backward before the next piece starts, so activations follow the tile and
logits follow the chunk, whatever the length of the pack. Nothing is computed twice.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from draftsmith.data.pack import Features, Pack, to_device
from draftsmith.models.attention import Places
from draftsmith.models.compiler import compiled, wide_dtype, widen
from draftsmith.models.draft import Draft
from draftsmith.models.losses import Lesson, Objective, first_argmax, make_lesson, score_logits
from draftsmith.models.rounds import Chunk, Tile

Tree = TypeVar("Tree")


class Totals:
    """Sums and counts, as views of one vector that stays on the device."""

    def __init__(self, values: Tensor) -> None:
        self.values, self.accepted = values, values[6:]  # rounds that got as far as each position
        self.loss, self.weight, self.tokens, self.rounds, self.agreed, self.skipped = values[:6]

    @classmethod
    def zeros(cls, depth: int, device: torch.device) -> "Totals":
        return cls(torch.zeros(6 + depth, dtype=torch.float64, device=device))


class Scorer:
    """With gradients enabled, adds the gradient of the summed loss to the draft's. Without, it validates:
    drafts are then judged by the target's own choice rather than by the data's token."""

    def __init__(self, draft: Draft, objective: Objective) -> None:
        self.draft, self.objective, self.kept = draft, objective, draft.kept_ids
        self.with_overlap = objective.needs_overlap or draft.needs_overlap
        self.needs_teacher = objective.needs_teacher or self.with_overlap
        teacher, device = draft.teacher, draft.teacher.head.device
        self.draft_ids = torch.arange(draft.config.vocab_size, device=device)
        if self.kept is not None:
            bias = None if teacher.bias is None else teacher.bias[self.kept]
            self.kept_teacher = replace(teacher, head=teacher.head[self.kept], bias=bias)
            self.draft_ids.fill_(-1)[self.kept] = torch.arange(len(self.kept), device=device)

    def score(self, pack: Pack, features: Features, tiles: list[Tile], totals: Totals) -> None:
        device, dtype = features.aux.device, self.draft.norm.weight.dtype
        features, is_sound = _blank_unsound_samples(pack, features, totals)
        rows = len(pack.tokens)
        totals.tokens += rows
        places = Places(pack.starts.repeat(pack.lengths), np.arange(rows) + 1, rows, device)
        next_tokens = to_device(np.roll(pack.tokens, -1), device)  # no round sees a document's last row
        with _cut(self.draft.encode(features.aux.to(dtype), next_tokens, places, None)) as context:
            for tile in tiles:
                tile = replace(tile, alive=tile.alive & is_sound[tile.places.last_rows, None])
                parts = self.draft.hidden(context, tile).split(
                    [c.rounds.stop - c.rounds.start for c in tile.chunks]
                )
                with _cut(parts, is_shared=False) as hiddens:
                    for chunk, hidden in zip(tile.chunks, hiddens, strict=True):
                        self._score_chunk(hidden, tile, chunk, features.final, totals)

    def _score_chunk(
        self, hidden: Tensor, tile: Tile, chunk: Chunk, final: Tensor | None, totals: Totals
    ) -> None:
        labels, alive = tile.labels[chunk.rounds], tile.alive[chunk.rounds]
        previous = tile.tokens[tile.row_of[chunk.rounds]]
        row_of = tile.row_of[chunk.rounds] - chunk.rows.start
        is_training, lesson, expected = torch.is_grad_enabled(), None, labels
        if self.needs_teacher or not is_training:
            assert final is not None
            lesson, choices = self._teach(final[tile.rows[chunk.rows]], is_training)
            if choices is not None:
                expected = choices[row_of]
                totals.agreed += ((expected == labels) & alive)[:, 0].sum()

        logits = self.draft.logits(hidden, previous)
        scores, gradient = score_logits(
            logits.detach(), self.draft_ids[labels], alive, lesson, row_of, self.objective, self.with_overlap
        )
        scores = self.draft.refine(hidden, previous, logits.detach(), scores)
        loss, outputs, gradients = scores.loss, [logits], [gradient]
        if scores.extra_loss is not None:
            loss = loss + self.objective.extra_weight * scores.extra_loss.detach()
            outputs.append(scores.extra_loss)
            gradients.append(self.objective.extra_weight * scores.weights)
        if is_training:
            torch.autograd.backward(outputs, gradients)

        totals.loss += (loss * scores.weights).sum()
        totals.weight += scores.weights.sum()
        totals.rounds += alive[:, 0].sum()
        totals.accepted += ((scores.guesses == self.draft_ids[expected]) & alive).cumprod(-1).sum(0)

    def _teach(self, final: Tensor, is_training: bool) -> tuple[Lesson | None, Tensor | None]:
        """The target's distribution, and in validation its choices. Rows pruned from the draft's
        vocabulary are computed only when something depends on them."""
        if self.kept is not None and is_training and not self.with_overlap:
            return make_lesson(self.kept_teacher.logits(final), None), None
        logits = self.draft.teacher.logits(final)
        choices = None if is_training else first_argmax(logits)
        if not self.needs_teacher:
            return None, choices
        if self.kept is None:
            return make_lesson(logits, None), choices
        return make_lesson(logits.index_select(1, self.kept), _logsumexp(logits)), choices


@compiled
def _logsumexp(logits: Tensor) -> Tensor:
    return widen(logits).logsumexp(-1)


@contextmanager
def _cut(tree: Tree, is_shared: bool = True) -> Iterator[Tree]:
    """Stand-ins that gather gradients from many backward passes, then send them on in one."""
    tensors, structure = tree_flatten(tree)
    leaves = [tensor.detach().requires_grad_(tensor.requires_grad) for tensor in tensors]
    for leaf in leaves if is_shared else ():
        leaf.grad_dtype = wide_dtype(leaf)
    yield tree_unflatten(leaves, structure)
    reached = [
        (tensor, leaf.grad) for tensor, leaf in zip(tensors, leaves, strict=True) if leaf.grad is not None
    ]
    if reached:
        torch.autograd.backward(*zip(*reached, strict=True))


def _blank_unsound_samples(pack: Pack, features: Features, totals: Totals) -> tuple[Features, Tensor]:
    """Zero the states of samples that hold a NaN or an infinity, and say which rows are sound."""
    device = features.aux.device
    documents = to_device(np.arange(len(pack.lengths)).repeat(pack.lengths), device)
    present = [states for states in (features.aux, features.final) if states is not None]
    is_faulty = ~torch.stack([states.sum(-1, dtype=wide_dtype(states)) for states in present]).isfinite().all(
        0
    )
    faults = documents.new_zeros(len(pack.lengths)).index_add_(0, documents, is_faulty.long())
    totals.skipped += (faults > 0).sum()
    is_sound = (faults == 0)[documents]
    aux, *final = (torch.where(is_sound[:, None], states, 0) for states in present)
    return Features(aux, final[0] if final else None), is_sound
