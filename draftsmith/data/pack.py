"""Samples laid end to end with no padding, and the target's states for them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class Pack:
    samples: np.ndarray  # [documents] index of each in the corpus
    lengths: np.ndarray  # [documents]
    tokens: np.ndarray  # [rows] int64
    mask: np.ndarray  # [rows] bool: the token is itself the assistant's output

    @classmethod
    def of(cls, samples: Sequence[int], tokens: Sequence[np.ndarray], masks: Sequence[np.ndarray]) -> "Pack":
        lengths = np.array([len(document) for document in tokens])
        return cls(
            np.asarray(samples), lengths, np.concatenate(tokens).astype(np.int64), np.concatenate(masks) != 0
        )

    @cached_property
    def documents(self) -> np.ndarray:
        """The document of each row."""
        return np.arange(len(self.lengths)).repeat(self.lengths)

    @cached_property
    def starts(self) -> np.ndarray:
        return np.cumsum(self.lengths) - self.lengths

    def split(self) -> list[np.ndarray]:
        """Each document's tokens."""
        return np.split(self.tokens, self.starts[1:])

    @property
    def positions(self) -> np.ndarray:
        return np.arange(len(self.tokens)) - np.repeat(self.starts, self.lengths)


@dataclass(frozen=True)
class HiddenStates:
    """The target's states at the rows asked for. Row t belongs to token t: nothing is shifted."""

    aux: Tensor  # [rows, aux layers * width], shallowest first
    final: Tensor | None  # [rows, width], after the final norm; None if no row was asked for


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy without making the host wait for the GPU."""
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)
