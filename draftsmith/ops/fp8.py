"""FP8 matrix products, with one scale per tensor.

Inputs and weights are e4m3. Gradients are e5m2: the head's holds probabilities far below the largest,
which e4m3 would round to zero. A CPU makes the same casts, and multiplies in bf16.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from draftsmith.ops.compiler import compiled, device_type

ALIGNMENT = 16  # of every dimension that a GPU's kernel sums over or writes


class Quantised(NamedTuple):
    rows: Tensor
    columns: Tensor  # its transpose, padded with zeros: the kernel sums only along contiguous memory
    scale: Tensor


def quantise(matrix: Tensor, dtype: torch.dtype = torch.float8_e4m3fn) -> Quantised:
    rows, columns, scale = _quantise(matrix, dtype)
    return Quantised(rows[: len(matrix)], columns, scale)


@compiled
def _quantise(matrix: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    largest = torch.finfo(dtype).max
    scale = matrix.abs().amax(1).amax().float().clamp(min=1e-20) / largest
    # Written so that the compiler can tell that the rows are aligned, and moves many codes at a time.
    rows = ((matrix.shape[0] - 1) // ALIGNMENT + 1) * ALIGNMENT
    matrix = F.pad(matrix, (0, 0, 0, rows - matrix.shape[0]))
    codes = (matrix.float() / scale).clamp(-largest, largest).to(dtype)
    if device_type(matrix.device) == "cpu":
        codes = codes.to(matrix.dtype)
        return codes, codes.t(), scale
    return codes, codes.t().contiguous(), scale


def product(
    left: Tensor, left_scale: Tensor, right: Tensor, right_scale: Tensor, is_forward: bool = False
) -> Tensor:
    """`left @ right.T` in bf16. A forward pass adds up in the tensor cores' own, shorter precision."""
    if device_type(left.device) == "cpu":
        return (left @ right.t()).mul_(left_scale * right_scale)
    return torch._scaled_mm(
        left, right.t(), left_scale, right_scale, out_dtype=torch.bfloat16, use_fast_accum=is_forward
    )


class Fp8Weight:
    """The FP8 copies of a weight's column ranges, made once per update."""

    def __init__(self, weight: Tensor) -> None:
        self.weight = weight
        self._copies: dict[tuple, Quantised] = {}

    def __getitem__(self, columns: slice) -> Quantised:
        key = (columns.start, columns.stop)
        if key not in self._copies:
            self._copies[key] = quantise(self.weight.detach()[:, columns])
        return self._copies[key]

    def forget(self) -> None:
        self._copies.clear()
