"""The samples that go through the target and the draft together."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from draftsmith.token_tree import TokenTree, lay_out
from draftsmith.transport.record import record_name


@dataclass(frozen=True)
class Pack(TokenTree):
    samples: np.ndarray  # [documents] index of each in the corpus
    names: np.ndarray  # [documents] what each one's hidden states are stored under
    mask: np.ndarray  # [places] bool: the token is itself the assistant's output

    @classmethod
    def of(cls, samples: Sequence[int], tokens: Sequence[np.ndarray], masks: Sequence[np.ndarray]) -> "Pack":
        tree, order = lay_out(tokens)
        names = np.array([record_name(tokens[index]) for index in order], np.uint64)
        mask = np.concatenate([masks[index] for index in order]) != 0
        return cls(
            tree.lengths, tree.tokens, tree.positions, tree.paths, np.asarray(samples)[order], names, mask
        )

    def select(self, is_chosen: np.ndarray) -> "Pack":
        """Some of its documents."""
        tree, mask = self.subtree(is_chosen), self.mask[is_chosen.repeat(self.lengths)]
        samples, names = self.samples[is_chosen], self.names[is_chosen]
        return Pack(tree.lengths, tree.tokens, tree.positions, tree.paths, samples, names, mask)
