"""Lossless speculative decoding of one prompt. Without a draft, the same loop is plain decoding."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from draftsmith.errors import UserError
from draftsmith.models.draft import Draft
from draftsmith.ops.device import argmax
from draftsmith.target.model import Target
from draftsmith.target.sampling import Sampling, sample


@dataclass
class Decoded:
    tokens: list[int]
    target_passes: int = 1  # the prefill included
    # Per round. As in vLLM's counters, the last round counts in full even if the answer ends within it.
    drafted: list[int] = field(default_factory=list)
    accepted: list[int] = field(default_factory=list)


class Verifier:
    """Draws a round's draft tokens, remembers what they were drawn from, and judges them."""

    def __init__(self, sampling: Sampling, sample_drafts: bool, generator: torch.Generator) -> None:
        self.sampling, self.generator = sampling, generator
        self.sample_drafts = sample_drafts and not sampling.is_greedy
        self.drawn_from: list[Tensor] = []

    def _uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self.generator, device=self.generator.device, dtype=torch.float64)

    def draw(self, logits: Tensor) -> Tensor:
        if not self.sample_drafts:
            return argmax(logits)
        self.drawn_from.append(self.sampling.probabilities(logits))
        return sample(self.drawn_from[-1], self._uniform())

    def verify(self, logits: Tensor, proposed: Tensor) -> Tensor:
        """The accepted draft tokens, then one token of the target's. Row s of `logits` judges token s."""
        drawn_from, self.drawn_from = self.drawn_from[: len(proposed)], []
        if self.sampling.is_greedy:
            best = argmax(logits)
            return best[: int((best[:-1] == proposed).cumprod(0).sum()) + 1]
        rows = torch.arange(len(proposed), device=proposed.device)
        p = self.sampling.probabilities(logits)
        q = torch.zeros_like(p)  # the last row stays zero, so that its residual is p
        if drawn_from:
            q[:-1] = torch.stack(drawn_from)
        else:
            q[rows, proposed] = 1
        count = int((self._uniform(len(proposed)) * q[rows, proposed] < p[rows, proposed]).cumprod(0).sum())
        residual = (p[count] - q[count]).clamp_min(0)
        extra = sample(torch.where(residual.any(), residual, p[count]), self._uniform())
        return torch.cat([proposed[:count], extra[None]])


@torch.no_grad()
def decode(
    target: Target,
    draft: Draft | None,
    prompt: Sequence[int],
    verifier: Verifier,
    max_new_tokens: int,
    stop_ids: Collection[int],
    min_confidence: float = 0.0,
) -> Decoded:
    if draft is not None and not target.can_extend_by_many:
        raise UserError(
            f"transformers cannot verify several tokens at once for '{target.info.name}': its recurrent "
            "layers forget their state. Measure this draft in a serving engine."
        )
    max_new_tokens = min(max_new_tokens, target.max_positions - len(prompt))
    aux_layers = draft.config.aux_layers if draft is not None else ()
    cache = target.new_cache()
    context = None
    tokens = torch.tensor(prompt, device=target.device)
    proposed = tokens[:0]
    aux, final = target.run(tokens[None], aux_layers, cache=cache)
    decided = verifier.verify(target.logits(final[0, -1:]), proposed)
    following = torch.cat([tokens[1:], decided])  # the token after each row that the draft has yet to see
    length = len(prompt)  # of the cache; the last decided token sits at this position, not yet run
    result = Decoded([])
    while True:
        for token in decided.tolist():
            result.tokens.append(token)
            if token in stop_ids or len(result.tokens) >= max_new_tokens:
                return result
        if draft is not None:
            context = draft.extend(context, (aux if aux_layers else final)[0, : len(following)], following)
            proposed = draft.propose(context, decided[-1], verifier.draw, min_confidence)
            proposed = proposed[: target.max_positions - length - 1]
        tokens = torch.cat([decided[-1:], proposed])[None]
        states = cache.save_states() if len(proposed) else {}
        aux, final = target.run(tokens, aux_layers, cache=cache, position_ids=_positions(tokens, length))
        following = decided = verifier.verify(target.logits(final[0]), proposed)
        result.target_passes += 1
        result.drafted.append(len(proposed))
        result.accepted.append(len(decided) - 1)
        if len(decided) <= len(proposed):
            cache.rewind(length if states else length + len(decided), states)
            if states:  # a recurrent state cannot drop the rejected tokens, so the kept ones run again
                kept = tokens[:, : len(decided)]
                target.run(kept, cache=cache, position_ids=_positions(kept, length))
                result.target_passes += 1
        length += len(decided)


def _positions(tokens: Tensor, start: int) -> Tensor:
    return torch.arange(start, start + tokens.shape[1], device=tokens.device)[None]
