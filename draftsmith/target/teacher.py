"""The target's embedding and head, which a draft shares, and the logits that it learns from."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from draftsmith.errors import UserError
from draftsmith.target.info import TargetInfo

SCALE_KEYS = (
    "logit_scale",
    "logits_scaling",
    "lm_head_multiplier",
    "output_multiplier",
    "logits_mup_width_multiplier",
)
NEVER = -1e4  # a logit that float16 holds


@dataclass(frozen=True)
class Teacher:
    embedding: Tensor  # [vocab, hidden size], the raw table, as the engines share it
    head: Tensor  # [vocab, hidden size]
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


def fit_teacher(info: TargetInfo, model: Any, final: Tensor, own_logits: Tensor) -> Teacher:
    """The teacher that turns these final states into the logits that the model itself made of them."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    softcap, tokens = info.setting("final_logit_softcapping"), own_logits.shape[-1]
    plain = Teacher(embedding.weight.data, head.weight.data, getattr(head, "bias", None), softcap=softcap)
    # Families differ in whether they multiply or divide by their factor.
    factors = [value for key in SCALE_KEYS if (value := info.setting(key))]
    teachers = [replace(plain, scale=scale) for scale in (1.0, *factors, *(1 / f for f in factors))]
    if final.shape[-1] == plain.head.shape[1] and tokens <= len(plain.head):
        teacher = min(
            teachers, key=lambda t: float((t.logits(final)[..., :tokens] - own_logits.float()).norm())
        )
        if states_agree(teacher.logits(final)[..., :tokens], own_logits, info.dtype):
            return teacher if tokens >= info.vocab_size else _padded(teacher, tokens, info.vocab_size)
    raise UserError(
        f"The logits of '{info.name}' cannot be rebuilt from its final hidden states and head, so a draft "
        "would learn from a wrong teacher. If it overflows in float16, set target.dtype=bfloat16; "
        "otherwise this architecture is not supported."
    )


def _padded(teacher: Teacher, tokens: int, vocab_size: int) -> Teacher:
    """For a model that gives no logits for the spare rows of its vocabulary. A draft has those rows."""
    missing = vocab_size - len(teacher.head)
    bias = teacher.head.new_full([vocab_size], NEVER)
    bias[:tokens] = 0 if teacher.bias is None else teacher.bias[:tokens]
    return replace(
        teacher, head=F.pad(teacher.head, (0, 0, 0, missing)) if missing else teacher.head, bias=bias
    )


def states_agree(ours: Tensor, theirs: Tensor, dtype: torch.dtype) -> bool:
    return median_error(ours, theirs) < (1e-3 if dtype == torch.float32 else 0.1)


def median_error(ours: Tensor, theirs: Tensor) -> float:
    """The median row's relative error, since rounding alone may send a token to another expert."""
    ours, theirs = ours.float(), theirs.float()
    return float(((ours - theirs).norm(dim=-1) / theirs.norm(dim=-1).clamp_min(1e-12)).median())


def is_quantised(weight: Tensor) -> bool:
    return not weight.is_floating_point() or weight.element_size() < 2


def shape_error(info: TargetInfo, name: str, stored: Sequence[int], expected: Sequence[int]) -> UserError:
    return UserError(f"{name} of '{info.name}' is {list(stored)}, but its config says {list(expected)}.")


def quantised_error(info: TargetInfo, part: str) -> UserError:
    return UserError(
        f"The target '{info.name}' has a quantised embedding or head ({part}). "
        "Use a checkpoint that keeps these two in 16 or 32 bits."
    )
