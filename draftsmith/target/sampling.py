"""From logits to tokens."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from draftsmith.ops.device import argmax


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0
    top_k: int | None = None
    top_p: float = 1.0

    @classmethod
    def of(cls, options: Any) -> "Sampling":
        return cls(options.temperature, options.top_k, options.top_p)

    @property
    def is_greedy(self) -> bool:
        return self.temperature < 1e-5

    def probabilities(self, logits: Tensor) -> Tensor:
        """Temperature, then top-k, then top-p, in the order of vLLM and transformers."""
        logits = logits.float() / self.temperature
        if self.top_k is None and self.top_p == 1:
            return logits.softmax(-1)
        best, tokens = logits.topk(min(self.top_k or logits.shape[-1], logits.shape[-1]))
        kept = best.softmax(-1)
        if self.top_p < 1:
            kept = kept * (kept.cumsum(-1) - kept < self.top_p)
        return torch.zeros_like(logits).scatter_(-1, tokens, kept / kept.sum(-1, keepdim=True))

    def choose(self, logits: Tensor, uniform: Tensor) -> Tensor:
        return argmax(logits) if self.is_greedy else sample(self.probabilities(logits), uniform)


def sample(weights: Tensor, uniform: Tensor) -> Tensor:
    """One token per row of unnormalised weights, given one number in [0, 1) per row."""
    totals = weights.cumsum(-1, dtype=torch.float64)
    return torch.searchsorted(totals, (1 - uniform.to(totals))[..., None] * totals[..., -1:])[..., 0]
