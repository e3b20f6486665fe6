"""Matmuls whose weight gradients accumulate in float32, in place, over tiles and micro-batches."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from draftsmith.ops import fp8
from draftsmith.ops.backend import Backend
from draftsmith.ops.device import upcast_dtype

ALL = slice(None)


def gradient_buffer(weight: Tensor) -> Tensor:
    if weight.grad is None:
        weight.grad_dtype = upcast_dtype(weight)
        weight.grad = torch.zeros_like(weight, dtype=upcast_dtype(weight))
    return weight.grad


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, backend: Backend, columns: slice, *weights: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.backend, ctx.columns, ctx.weights = backend, columns, weights
        ctx.save_for_backward(inputs)
        return tuple(inputs @ weight[:, columns].t() for weight in weights)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (inputs,) = ctx.saved_tensors
        inputs_grad = None
        for weight, grad in zip(ctx.weights, grads, strict=True):
            if weight.requires_grad:
                ctx.backend.add_matmul(gradient_buffer(weight)[:, ctx.columns], grad.t(), inputs)
                _close_use(ctx.backend, weight)
            if ctx.needs_input_grad[0]:
                part = weight[:, ctx.columns]
                inputs_grad = grad @ part if inputs_grad is None else inputs_grad.addmm_(grad, part)
        return inputs_grad, None, None, *[None] * len(grads)


class _ProjectInFp8(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, backend: Backend, columns: slice, *weights: Any
    ) -> tuple[Tensor, ...]:
        ctx.backend, ctx.columns, ctx.weights = backend, columns, weights
        codes = fp8.quantise(backend, inputs)
        ctx.save_for_backward(codes.columns, codes.scale)
        parts = [fp8.quantised_weight(backend, weight, columns) for weight in weights]
        return tuple(
            fp8.matmul(codes.rows, codes.scale, part.rows, part.scale, is_forward=True) for part in parts
        )

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        inputs_grad = None
        for weight, grad in zip(ctx.weights, grads, strict=True):
            codes = fp8.quantise(ctx.backend, grad, torch.float8_e5m2, with_columns=weight.requires_grad)
            if weight.requires_grad:
                weight_grad = gradient_buffer(weight)[:, ctx.columns]
                weight_grad += fp8.matmul(codes.columns, codes.scale, *ctx.saved_tensors)
                _close_use(ctx.backend, weight)
            if ctx.needs_input_grad[0]:
                part = fp8.quantised_weight(ctx.backend, weight, ctx.columns)
                share = fp8.matmul(codes.rows, codes.scale, part.columns, part.scale)
                inputs_grad = share if inputs_grad is None else inputs_grad.add_(share)
        return inputs_grad, None, None, *[None] * len(grads)


class _ProjectByExpert(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, backend: Backend, weight: Tensor, ends: Tensor) -> Tensor:
        ctx.backend, ctx.weight = backend, weight
        ctx.save_for_backward(inputs, ends)
        return backend.grouped_matmul(inputs, weight.mT, ends)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, ends), grad = ctx.saved_tensors, grad.contiguous()
        gradient_buffer(ctx.weight).add_(ctx.backend.grouped_matmul(grad.t(), inputs, ends))
        _close_use(ctx.backend, ctx.weight)
        return ctx.backend.grouped_matmul(grad, ctx.weight, ends), None, None, None


def _close_use(backend: Backend, weight: Tensor) -> None:
    if backend.watcher:
        backend.watcher.close_use(weight)


def project(
    backend: Backend, inputs: Tensor, weights: Sequence[Tensor], columns: slice = ALL
) -> list[Tensor]:
    """`inputs @ weight[:, columns].T` for each weight."""
    is_training = torch.is_grad_enabled()
    if is_training:
        for weight in weights:
            matmuls = 1 + int(weight.requires_grad) + int(inputs.requires_grad)  # forward, then gradients
            backend.flops += 2 * inputs.numel() * len(weight) * matmuls
            if backend.watcher and weight.requires_grad:
                backend.watcher.open_use(weight)
    is_fp8 = is_training and all(weight in backend.fp8_copies for weight in weights)
    outputs = (_ProjectInFp8 if is_fp8 else _Project).apply(inputs.flatten(0, -2), backend, columns, *weights)
    return [output.unflatten(0, inputs.shape[:-1]) for output in outputs]


def project_by_expert(backend: Backend, inputs: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    """`rows @ weight[e].T`, where expert e's rows of `inputs` stop at `ends[e]`."""
    if torch.is_grad_enabled():
        backend.flops += 6 * inputs.numel() * weight.shape[1]
        if backend.watcher:
            backend.watcher.open_use(weight)
    return _ProjectByExpert.apply(inputs, backend, weight, ends)
