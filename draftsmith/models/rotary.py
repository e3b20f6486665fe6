"""Rotary position embedding, with transformers' scaling variants."""

import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from draftsmith.errors import UserError
from draftsmith.models.config import DraftConfig
from draftsmith.ops.device import upcast

# The other variants change with the length of the input, and each engine does that its own way.
ROPE_TYPES = ("default", "linear", "yarn", "llama3")


class Rotary:
    """Not a module, so that casting a draft or building it on the meta device leaves it exact."""

    def __init__(self, config: DraftConfig) -> None:
        kind = config.rope.get("rope_type", "default")
        if kind not in ROPE_TYPES:
            raise UserError(f"The draft's rope_type '{kind}' is not one of {', '.join(ROPE_TYPES)}.")
        settings = PreTrainedConfig()
        settings.update({"head_dim": config.head_dim, "max_position_embeddings": config.max_positions})
        settings.update({"hidden_size": config.hidden_size, "num_attention_heads": config.heads})
        unscaled = {"rope_type": "linear", "factor": 1.0} if kind == "default" else {}
        settings.rope_parameters = config.rope | unscaled
        with torch.device("cpu"):
            self.frequencies, self.gain = ROPE_INIT_FUNCTIONS[settings.rope_parameters["rope_type"]](settings)

    def __call__(self, positions: Tensor) -> Tensor:
        """[rows] -> cosines and sines, [rows, 2, rotated pairs]."""
        self.frequencies = self.frequencies.to(positions.device)
        angles = positions[:, None] * self.frequencies
        return torch.stack([angles.cos(), angles.sin()], dim=1) * self.gain


def rotate(heads: Tensor, rotation: Tensor, interleaved: bool) -> Tensor:
    """`heads` is [rows, heads, head_dim]. Channels past the rotated pairs pass through."""
    cos, sin = rotation[:, None].unbind(2)
    size = 2 * cos.shape[-1]
    is_whole = size == heads.shape[-1]
    pairs = upcast(heads if is_whole else heads[..., :size])
    axis = -1 if interleaved else -2
    first, second = pairs.unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(axis)
    turned = torch.stack([first * cos - second * sin, second * cos + first * sin], axis)
    turned = turned.flatten(-2).to(heads.dtype)
    return turned if is_whole else torch.cat([turned, heads[..., size:]], -1)
