"""Which rank of a sequence-parallel group takes each anchor and each row of a pack."""

import numpy as np

from draftsmith.data.pack import Pack

CHUNK = 128  # roughly; longer chunks balance worse, and shorter ones fragment reads and attention blocks


def zigzag(count: int, ranks: int) -> np.ndarray:
    """Owners of even chunks, dealt 0 1 2 2 1 0 and so on, so that late and early ones pair up."""
    chunks = 2 * ranks * max(1, count // (2 * ranks * CHUNK))
    turn = np.arange(count) * chunks // max(count, 1) % (2 * ranks)
    return np.minimum(turn, 2 * ranks - 1 - turn)


def deal(pack: Pack, anchors: np.ndarray, ranks: int) -> tuple[np.ndarray, np.ndarray]:
    """The owner of each anchor and of each row. Anchors, which cost most, are dealt first. An answer's
    rows go with the anchor after them, since a round may start from that row; the rest are dealt apart."""
    last_rows, of_anchor = np.unique(pack.paths[anchors - 1], return_inverse=True)
    anchor_owners = zigzag(len(last_rows), ranks)
    leads_answer = np.zeros(len(pack.tokens), bool)
    leads_answer[pack.paths[np.roll(pack.mask, -1)]] = True
    following = np.searchsorted(last_rows, np.flatnonzero(leads_answer)).clip(max=len(last_rows) - 1)
    row_owners = np.empty(len(pack.tokens), np.int64)
    row_owners[leads_answer] = anchor_owners[following]
    row_owners[~leads_answer] = zigzag(int((~leads_answer).sum()), ranks)
    return anchor_owners[of_anchor], row_owners
