"""How often a run validates, and which of a validation's rounds real decoding would have run."""

import math

import numpy as np
import torch
from torch import Tensor

from draftsmith.distributed.group import Group
from draftsmith.ops.device import to_device
from draftsmith.train.micro_batch import MicroBatch

TIME_SHARE = 0.04
TOKEN_COST = 0.5  # of a trained token's: the target's pass and the draft's, but no backward pass or update
MIN_VALIDATIONS, MAX_VALIDATIONS = 4, 40  # after step 0
MIN_INTERVAL = 5


def default_interval(steps: int, step_tokens: float, held_out_tokens: int) -> int:
    """In steps. It comes from counts and not from a clock, so every rank and every resume agrees."""
    affordable = int(TIME_SHARE * steps * step_tokens / (TOKEN_COST * max(held_out_tokens, 1)))
    return max(math.ceil(steps / min(max(affordable, MIN_VALIDATIONS), MAX_VALIDATIONS)), MIN_INTERVAL)


def decoded_rounds(micro_batch: MicroBatch, advances: list[Tensor], group: Group) -> np.ndarray:
    """The tokens that each round adds, when each starts where the one before ended.

    `advances` gives that number for each tile's rounds, or 0 for one that does not count. A pack's rounds lie
    in many tiles and on all ranks of the group, so they are first put together by their anchors.
    """
    own = torch.cat(advances)
    anchors = to_device(np.concatenate([tile.ranges.stops for tile in micro_batch.tiles]), own.device)
    by_place = own.new_zeros(len(micro_batch.pack.mask)).index_add_(0, anchors, own)
    advance = group.all_reduce(by_place).cpu().numpy()
    chosen, reached = [], 0
    for anchor in np.flatnonzero(advance).tolist():
        if anchor >= reached:  # no round reaches past its answer, so each answer starts anew
            chosen.append(anchor)
            reached = anchor + advance[anchor]
    return advance[chosen]
