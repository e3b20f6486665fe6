"""Samples laid end to end with no padding."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from draftsmith.transport.record import record_name


@dataclass(frozen=True)
class Pack:
    samples: np.ndarray  # [documents] index of each in the corpus
    names: np.ndarray  # [documents] what each one's hidden states are stored under
    lengths: np.ndarray  # [documents]
    tokens: np.ndarray  # [rows] int64
    positions: np.ndarray  # [rows] within the document
    mask: np.ndarray  # [rows] bool: the token is itself the assistant's output

    @classmethod
    def of(cls, samples: Sequence[int], tokens: Sequence[np.ndarray], masks: Sequence[np.ndarray]) -> "Pack":
        return cls(
            samples=np.asarray(samples),
            names=np.array([record_name(document) for document in tokens], np.uint64),
            lengths=np.array([len(document) for document in tokens]),
            tokens=np.concatenate(tokens).astype(np.int64),
            positions=np.concatenate([np.arange(len(document)) for document in tokens]),
            mask=np.concatenate(masks) != 0,
        )

    def select(self, is_chosen: np.ndarray) -> "Pack":
        """Some of its documents."""
        by_document = (each[is_chosen] for each in (self.samples, self.names, self.lengths))
        by_row = (each[is_chosen[self.documents]] for each in (self.tokens, self.positions, self.mask))
        return Pack(*by_document, *by_row)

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
