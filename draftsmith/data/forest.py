"""What the samples of a corpus share, as the schedule sees it."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from draftsmith.prefixes import Forest

BRANCH_ROOM = 1.25  # times its longest sample: a pack may always hold that, or long chats could share nothing
GROUP_SIZE = 2  # times a chat's longest sample: more would mix steps badly, and less would repeat its history


@dataclass(frozen=True)
class ChatForest(Forest):
    sizes: np.ndarray  # what a sample adds to a step: its tokens, less the part of its prompt that it borrows
    chats: np.ndarray  # ascending

    @staticmethod
    def unshared(lengths: np.ndarray) -> "ChatForest":
        nothing = np.zeros_like(lengths)
        return ChatForest(lengths, nothing - 1, nothing, lengths, nothing)

    @cached_property
    def groups(self) -> np.ndarray:
        """Ascending. Turns of a chat that share their history go to the same step and rank."""
        is_first = (np.diff(self.chats, prepend=-1) != 0) | (self.shared == 0)
        firsts, chat = np.flatnonzero(is_first), np.cumsum(is_first) - 1
        before = np.cumsum(self.sizes) - self.sizes
        limits = GROUP_SIZE * np.maximum.reduceat(self.lengths, firsts)
        parts = (before - before[firsts][chat]) // limits[chat]
        return np.cumsum(is_first | (np.diff(parts, prepend=0) != 0))

    @cached_property
    def widest(self) -> int:
        """The most rows that a pack can have beyond `train.pack_tokens`."""
        return int(self.lengths.max() * (BRANCH_ROOM if self.shared.any() else 1))

    def group_starts(self, samples: np.ndarray) -> np.ndarray:
        """For samples that lie group by group, the index of each group's first."""
        return np.flatnonzero(np.diff(self.groups[samples], prepend=-1))

    def expected_rows(self, samples: np.ndarray, parts: int) -> np.ndarray:
        """What each of a step's samples adds to the one of `parts` that gets it. A part runs a borrowed
        prefix itself, and the more groups have that prefix, the less each pays for it."""
        rows, starts = self.sizes[samples].astype(float), self.group_starts(samples)
        borrowers = starts[self.shared[samples[starts]] > 0]
        borrowed = [self.pieces(sample)[:-1] for sample in samples[borrowers].tolist()]
        users = Counter(owner for pieces in borrowed for owner, _ in pieces)
        for index, pieces in zip(borrowers, borrowed, strict=True):
            paid = sum(count * min(parts / users[owner], 1) for owner, count in pieces)
            rows[index] = self.own[samples[index]] + paid
        return rows
