"""The two ends of the target that a draft borrows: its embedding and its head."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class Teacher:
    embedding: Tensor  # [vocab, width], the raw table, as the engines share it
    head: Tensor  # [vocab, width]
    bias: Tensor | None = None
    scale: float = 1.0
    softcap: float | None = None

    def logits(self, final: Tensor) -> Tensor:
        """The target's logits from its post-norm final states. Row t predicts token t + 1."""
        return self.rescale(F.linear(final.to(self.head.dtype), self.head, self.bias))

    def rescale(self, logits: Tensor) -> Tensor:
        if self.scale != 1:
            logits = logits * self.scale
        return logits if self.softcap is None else torch.tanh(logits / self.softcap) * self.softcap
