"""Per-token losses and their gradient on the logits, in closed form and in one pass.

q is the draft's distribution and p the target's. Their overlap, the sum of min(p, q), is the chance
that a sampled draft token is accepted. Every term's gradient is a mix of q, p, the label, and the overlap's.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map

from draftsmith.ops.backend import Backend
from draftsmith.ops.device import argmax, upcast_dtype
from draftsmith.recipe.schema import LossTerm

LK_SHARPNESS = 3.0  # the hybrid is KL with weight exp(-3 * overlap), and TV for the rest
MIN_OVERLAP = 1e-5
CPU_LOGITS = 1 << 19


@dataclass(frozen=True)
class Objective:
    terms: dict[LossTerm, float]
    decay: float
    dpace_floor: float | None = None  # D-PACE weights in place of the decay
    extra_weight: float = 1.0

    @property
    def needs_teacher(self) -> bool:
        return set(self.terms) != {"ce"}

    @property
    def needs_overlap(self) -> bool:
        return bool(set(self.terms) - {"ce", "kl"})


class TeacherDistribution(NamedTuple):
    """The target's distribution at some rows. Compiled code keeps the logits, since their bf16 is exact and
    half the size of float32 probabilities. Uncompiled code keeps the probabilities, to make them once."""

    table: Tensor  # [rows, draft vocabulary]
    lse: Tensor | None  # [rows] if the table holds logits
    entropy: Tensor  # [rows]
    mass: Tensor | None  # [rows] the share of the whole distribution that the draft's vocabulary holds

    def probabilities(self, rows: Tensor) -> Tensor:
        found = F.embedding(rows, self.table)
        return found if self.lse is None else (found - self.lse[rows][..., None]).exp()


class Scores(NamedTuple):
    """Each is [rounds, depth]. Tokens are draft ids, and -1 outside the draft's vocabulary."""

    loss: Tensor
    weights: Tensor
    labels: Tensor
    guesses: Tensor
    overlap: Tensor | None
    extra_loss: Tensor | None = None  # still attached to the graph


def teacher_distribution(backend: Backend, logits: Tensor, whole_lse: Tensor | None) -> TeacherDistribution:
    probabilities, lse, entropy, mass = backend.fused(_teach, logits, whole_lse, not backend.kernels.compile)
    if probabilities is None:
        return TeacherDistribution(logits, lse, entropy, mass)
    return TeacherDistribution(probabilities, None, entropy, mass)


def _teach(
    logits: Tensor, whole_lse: Tensor | None, with_probabilities: bool
) -> tuple[Tensor | None, Tensor, Tensor, Tensor | None]:
    log_p, lse = _log_softmax(logits)
    mass = None if whole_lse is None else (lse - whole_lse).exp().clamp(max=1)
    p = log_p.exp()
    return p if with_probabilities else None, lse, -(log_p.mul_(p)).sum(-1), mass


def _log_softmax(logits: Tensor) -> tuple[Tensor, Tensor]:
    """With the log-sum-exp, at no further pass."""
    log_probabilities = logits.log_softmax(-1, dtype=upcast_dtype(logits))
    return log_probabilities, logits[..., 0] - log_probabilities[..., 0]


def score_logits(
    backend: Backend, logits: Tensor, labels: Tensor, alive: Tensor, row_of: Tensor, *rest: Any
) -> tuple[Scores, Tensor]:
    """Scores of [rounds, depth, vocabulary] logits, and the gradient of their weighted sum."""
    if backend.is_gpu(logits):
        return backend.fused(_score, logits, labels, alive, row_of, *rest)
    # Uncompiled, each operation is a pass over the logits, so take as many as stay in the cache.
    rounds = max(1, CPU_LOGITS // logits[0].numel())
    gradient, scores = torch.empty_like(logits), []
    for out, *part in zip(*(t.split(rounds) for t in (gradient, logits, labels, alive, row_of)), strict=True):
        part_scores, out[:] = backend.fused(_score, *part, *rest)
        scores.append(part_scores)
    return tree_map(lambda *parts: None if parts[0] is None else torch.cat(parts), *scores), gradient


def _score(
    logits: Tensor,
    labels: Tensor,
    alive: Tensor,
    row_of: Tensor,
    distribution: TeacherDistribution | None,
    objective: Objective,
    with_overlap: bool,
) -> tuple[Scores, Tensor]:
    terms = objective.terms
    log_q, lse = _log_softmax(logits)
    has_label, label_index = labels >= 0, labels.clamp(min=0)[..., None]
    label_log_q = logits.gather(-1, label_index)[..., 0] - lse
    weights = _position_weights(label_log_q.exp() * has_label, alive, objective)
    q, overlap = log_q.exp_(), None

    # The gradient is ce (q - label) + kl (q - p) - gain * (the overlap's gradient), for each draft token.
    ce = has_label.to(q.dtype) * terms.get("ce", 0.0)
    kl = torch.full_like(ce, terms.get("kl", 0.0))
    loss, q_factor = -ce * label_log_q, None
    if distribution is not None:
        p = distribution.probabilities(row_of)
        if with_overlap:
            true_p = p if distribution.mass is None else p * distribution.mass[row_of][..., None]
            overlap = torch.minimum(q, true_p).sum(-1)
        if objective.needs_overlap:
            assert overlap is not None
            kl_share = (-LK_SHARPNESS * overlap).exp()
            hybrid, log_form = terms.get("lk_hybrid", 0.0), terms.get("lk_log", 0.0)
            kl = kl + hybrid * kl_share
            tv = terms.get("tv", 0.0) + 2 * terms.get("l1", 0.0) + hybrid * (1 - kl_share)
            floored = overlap.clamp(min=MIN_OVERLAP)
            loss = loss + tv * (1 - overlap) - log_form * floored.log()
            gain = ((tv + log_form * (overlap > MIN_OVERLAP) / floored) * weights)[..., None]
            q_below = torch.where(q < true_p, q, 0)
            q_factor = gain * q_below.sum(-1, keepdim=True)
        has_kl = "kl" in terms or "lk_hybrid" in terms
        if has_kl:
            # Over the logits, not log q, so that a compiled sum shares the pass that finds the log-sum-exp.
            cross_entropy = lse - (p * logits).sum(-1)
            loss = loss + kl * (cross_entropy - distribution.entropy[row_of])

    from_q = ((ce + kl) * weights)[..., None]
    gradient = q.mul_(from_q if q_factor is None else from_q + q_factor)
    if q_factor is not None:
        gradient.addcmul_(q_below, -gain)
    if distribution is not None and has_kl:
        gradient.addcmul_(p, -(kl * weights)[..., None])
    if "ce" in terms:
        gradient = _add_at(gradient, label_index, -(ce * weights)[..., None])
    return Scores(loss, weights, labels, argmax(logits), overlap), gradient.to(logits.dtype)


def _position_weights(label_q: Tensor, alive: Tensor, objective: Objective) -> Tensor:
    if objective.dpace_floor is None:
        positions = torch.arange(alive.shape[1], device=alive.device, dtype=label_q.dtype)
        return alive * objective.decay**positions
    # D-PACE: a draft token weighs as much as the expected number of accepted ones that depend on it.
    survival = (objective.dpace_floor + (1 - objective.dpace_floor) * label_q).cumprod(-1)
    return (survival * alive).flip(-1).cumsum(-1).flip(-1)


def _add_at(values: Tensor, index: Tensor, amount: Tensor) -> Tensor:
    if torch.compiler.is_compiling():  # a scatter would end the fused kernel
        return values + (torch.arange(values.shape[-1], device=values.device) == index) * amount
    return values.scatter_add_(-1, index, amount)
