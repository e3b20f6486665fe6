"""Running real code on the meta device, where tensors have sizes and no data, and counting live bytes."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from draftsmith.distributed.group import Group
from draftsmith.ops.backend import CPU_ROWS, Backend
from draftsmith.ops.kernels import flex_region

META = torch.device("meta")
_layouts: dict[tuple, tuple] = {}  # meta kernels are slow, and a trace repeats few of them many times


class Ledger(TorchDispatchMode):
    """The bytes of the tensors made under it that are still alive, and the most there have been."""

    def __init__(self) -> None:
        super().__init__()
        self.live = self.peak = 0
        self._held: dict[int, weakref.ref] = {}

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operation is torch.ops.aten._local_scalar_dense.default and args[0].is_meta:
            return True  # transformers asks whether its masks are all ones
        if operation.is_view:
            return operation(*args, **kwargs or {})
        is_in_place = operation._schema.name.endswith("_") and torch.Tag.inplace_view not in operation.tags
        if is_in_place and getattr(args[0], "is_meta", True):  # the optimiser passes lists
            return args[0] if operation._schema.returns else None
        if kwargs and "out" in kwargs:
            return kwargs["out"]
        key = (operation, _layout(args), _layout(list((kwargs or {}).items())))
        if key in _layouts:
            shape, strides, dtype, _ = _layouts[key]
            result = torch.empty_strided(shape, strides, dtype=dtype, device=META)
        else:
            result = operation(*args, **kwargs or {})
        for tensor in result if isinstance(result, list | tuple) else [result]:
            if isinstance(tensor, Tensor) and tensor.is_meta:
                is_new = self._hold(tensor.untyped_storage())
                if is_new and tensor is result:
                    _layouts[key] = _layout(tensor)
        return result

    def _hold(self, storage: torch.UntypedStorage) -> bool:
        key, size = id(storage), storage.nbytes()
        if key in self._held:
            return False
        self._held[key] = weakref.ref(storage, partial(self._release, key, size))
        self.live += size
        self.peak = max(self.peak, self.live)
        return True

    def _release(self, key: int, size: int, _: weakref.ref) -> None:
        del self._held[key]
        self.live -= size


def _layout(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.is_meta
    return tuple(map(_layout, value)) if isinstance(value, list | tuple) else (type(value), value)


class SilentGroup(Group):
    """Allocates what arrives from other ranks, and sends nothing."""

    def _skip(self, *args: Any, **kwargs: Any) -> Any:
        return []

    broadcast = start_reduce_scatter = all_gather = start_send_recv = _skip

    def all_reduce(self, tensor: Tensor) -> Tensor:
        return tensor

    def all_to_all(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        return rows[:1].expand(sum(received), *rows.shape[1:]).clone() if self.size > 1 else rows


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: Callable[[], Any], *inputs: Tensor) -> Any:
        ctx.save_for_backward(*inputs)
        return run()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, *(torch.empty_like(each) if each.requires_grad else None for each in ctx.saved_tensors)


@dataclass(eq=False, kw_only=True)
class Rehearsal(Backend):
    """Sends meta tensors down the paths that they would take on a GPU, or on a CPU."""

    as_gpu: bool
    ledger: Ledger

    def is_gpu(self, tensor: Tensor) -> bool:
        return self.as_gpu

    def fused(self, region: Callable[..., Any], *args: Any, rows_vary: bool = True) -> Any:
        """A compiled region is taken to keep its inputs for the backward pass, and to need no temporaries."""
        if not self.kernels.compile:
            return region(*args)
        if region is flex_region:
            return _flex(*args)
        peak, tensors = self.ledger.peak, [each for each in tree_leaves(args) if isinstance(each, Tensor)]
        has_backward = torch.is_grad_enabled() and any(each.requires_grad for each in tensors)
        result = _Fused.apply(lambda: region(*args), *tensors) if has_backward else region(*args)
        self.ledger.peak = max(peak, self.ledger.live)
        return result

    def grouped_matmul(self, left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
        """torch's meta kernel takes only bf16."""
        stack = [len(ends)] if right.dim() == 2 else []
        return left.new_empty(*stack, len(left), right.shape[-1])

    def add_matmul(self, total: Tensor, left: Tensor, right: Tensor) -> None:
        """All of a CPU's pieces take the same memory, and a draft that is far too large has millions."""
        super().add_matmul(total[:CPU_ROWS], left[:CPU_ROWS], right)


def _flex(inputs: list[Tensor], mask: Any) -> tuple[Tensor, Tensor]:
    queries = inputs[0]
    output, lse = torch.empty_like(queries), queries.new_empty(queries.shape[:2], dtype=torch.float32)
    return _Fused.apply(lambda: (output.detach(), lse.detach()), *inputs, output, lse)
