"""FP8 matmuls, with one scale per tensor.

Inputs and weights are e4m3. Gradients are e5m2: the head's holds probabilities far below the largest,
which e4m3 would round to zero. A CPU makes the same casts, and multiplies in bf16.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from draftsmith.ops.backend import Backend

ALIGNMENT = 16  # of every dimension that a GPU's kernel sums over or writes


class Quantised(NamedTuple):
    rows: Tensor
    columns: Tensor  # its transpose, padded with zeros: the kernel sums only along contiguous memory
    scale: Tensor


def quantise(
    backend: Backend, matrix: Tensor, dtype: torch.dtype = torch.float8_e4m3fn, with_columns: bool = True
) -> Quantised:
    """Without `with_columns`, the transpose is not copied: only a trained weight's gradient needs that."""
    rows, columns, scale = backend.fused(_quantise, matrix, dtype, backend.is_gpu(matrix), with_columns)
    return Quantised(rows[: len(matrix)], rows.t() if columns is None else columns, scale)


def quantised_weight(backend: Backend, weight: Tensor, columns: slice) -> Quantised:
    """Made once per update."""
    copies, key = backend.fp8_copies[weight], (columns.start, columns.stop)
    if key not in copies:
        copies[key] = quantise(backend, weight.detach()[:, columns])
    return copies[key]


def _quantise(
    matrix: Tensor, dtype: torch.dtype, is_gpu: bool, with_columns: bool
) -> tuple[Tensor, Tensor | None, Tensor]:
    largest = torch.finfo(dtype).max
    scale = matrix.abs().amax(1).amax().float().clamp(min=1e-20) / largest
    # Written so that the compiler can tell that the rows are aligned, and moves many codes at a time.
    rows = ((matrix.shape[0] - 1) // ALIGNMENT + 1) * ALIGNMENT
    matrix = F.pad(matrix, (0, 0, 0, rows - matrix.shape[0]))
    codes = (matrix.float() / scale).clamp(-largest, largest).to(dtype)
    if not is_gpu:
        return codes.to(matrix.dtype), None, scale
    return codes, codes.t().contiguous() if with_columns else None, scale


def matmul(
    left: Tensor, left_scale: Tensor, right: Tensor, right_scale: Tensor, is_forward: bool = False
) -> Tensor:
    """`left @ right.T` in bf16. A forward pass adds up in the tensor cores' own, shorter precision."""
    if left.element_size() > 1:  # a CPU's codes
        return (left @ right.t()).mul_(left_scale * right_scale)
    return torch._scaled_mm(
        left, right.t(), left_scale, right_scale, out_dtype=torch.bfloat16, use_fast_accum=is_forward
    )
