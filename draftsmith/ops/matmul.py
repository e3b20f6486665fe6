"""Matrix products whose weight gradients add up in float32, in place, over tiles and steps."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from draftsmith.ops import fp8, meter
from draftsmith.ops.compiler import device_type
from draftsmith.ops.device import upcast_dtype

ALL = slice(None)
CPU_ROWS = 2048  # of a weight's gradient at a time, so that the product is still in cache when it is added


def gradient_buffer(weight: Tensor) -> Tensor:
    if weight.grad is None:
        weight.grad_dtype = upcast_dtype(weight)
        weight.grad = torch.zeros_like(weight, dtype=upcast_dtype(weight))
    return weight.grad


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, columns: slice, *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.columns, ctx.weights = columns, weights
        ctx.save_for_backward(inputs)
        return tuple(inputs @ weight[:, columns].t() for weight in weights)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (inputs,) = ctx.saved_tensors
        inputs_grad = None
        for weight, grad in zip(ctx.weights, grads, strict=True):
            if weight.requires_grad:
                _add_product(gradient_buffer(weight)[:, ctx.columns], grad.t(), inputs)
                _close_use(weight)
            if ctx.needs_input_grad[0]:
                part = weight[:, ctx.columns]
                inputs_grad = grad @ part if inputs_grad is None else inputs_grad.addmm_(grad, part)
        return inputs_grad, None, *[None] * len(grads)


class _ProjectInFp8(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, columns: slice, *weights: Any) -> tuple[Tensor, ...]:
        ctx.columns, ctx.weights = columns, weights
        codes = fp8.quantise(inputs)
        ctx.save_for_backward(codes.columns, codes.scale)
        parts = [weight.fp8[columns] for weight in weights]
        return tuple(
            fp8.product(codes.rows, codes.scale, part.rows, part.scale, is_forward=True) for part in parts
        )

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        inputs_grad = None
        for weight, grad in zip(ctx.weights, grads, strict=True):
            codes, part = fp8.quantise(grad, torch.float8_e5m2), weight.fp8[ctx.columns]
            if weight.requires_grad:
                gradient_buffer(weight)[:, ctx.columns] += fp8.product(
                    codes.columns, codes.scale, *ctx.saved_tensors
                )
                _close_use(weight)
            if ctx.needs_input_grad[0]:
                share = fp8.product(codes.rows, codes.scale, part.columns, part.scale)
                inputs_grad = share if inputs_grad is None else inputs_grad.add_(share)
        return inputs_grad, None, *[None] * len(grads)


def _close_use(weight: Tensor) -> None:
    if watcher := getattr(weight, "watcher", None):
        watcher.close_use(weight)


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if total.dtype == left.dtype:
        total.addmm_(left, right)
    elif device_type(total.device) == "cuda":
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    else:
        # To the planner all pieces are alike, and a draft that is far too large has millions.
        for first in range(0, 1 if total.is_meta else len(total), CPU_ROWS):
            total[first : first + CPU_ROWS].add_(left[first : first + CPU_ROWS] @ right)


def project(inputs: Tensor, weights: Sequence[Tensor], columns: slice = ALL) -> list[Tensor]:
    """`inputs @ weight[:, columns].T` for each weight.

    A trainer may hang two things on a weight: `fp8`, its FP8 copies, which training then multiplies by,
    and a `watcher`, which hears of each use and of that use's backward pass.
    """
    is_training = torch.is_grad_enabled()
    for weight in weights if is_training else ():
        meter.count(2 * inputs.numel() * len(weight) * (1 + weight.requires_grad + inputs.requires_grad))
        if watcher := getattr(weight, "watcher", None):
            watcher.open_use(weight)
    is_fp8 = is_training and all(hasattr(weight, "fp8") for weight in weights)
    outputs = (_ProjectInFp8 if is_fp8 else _Project).apply(inputs.flatten(0, -2), columns, *weights)
    return [output.unflatten(0, inputs.shape[:-1]) for output in outputs]


class Linear(nn.Linear):
    def __init__(self, inputs: int, outputs: int, bias: bool = False) -> None:
        super().__init__(inputs, outputs, bias)

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=0.5 * self.in_features**-0.5)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, inputs: Tensor) -> Tensor:
        (output,) = project(inputs, [self.weight])
        return output if self.bias is None else output + self.bias
