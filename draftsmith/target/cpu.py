"""What makes a frozen model fast on a CPU."""

import ctypes
import os
import platform
from functools import partial

import torch
from torch import Tensor, nn

from draftsmith.ops.device import has_fast_bf16

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


def tune_for_cpu(model: nn.Module) -> None:
    if torch.backends.mkldnn.is_available() and not torch.cuda.is_available() and has_fast_bf16():
        for module in model.modules():
            if type(module) is nn.Linear and module.weight.dtype == torch.bfloat16:
                # oneDNN would otherwise copy the weight into its blocked layout on every call.
                blocked = torch.ops.mkldnn._reorder_linear_weight(module.weight, 128)
                module.forward = partial(_blocked_linear, blocked, module.bias)  # type: ignore[method-assign]


def _blocked_linear(weight: Tensor, bias: Tensor | None, states: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(states, weight, bias, "none", [], "")


def keep_freed_memory() -> None:
    """glibc hands large blocks back to the kernel, and every new tensor then faults its pages in again."""
    # Ragged packs never repeat a shape, and oneDNN's 1,024 stale kernels would pin gigabytes of the heap.
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, "96")  # read at the first matmul
    if platform.libc_ver()[0] == "glibc":
        for setting in (M_TRIM_THRESHOLD, M_MMAP_THRESHOLD):
            ctypes.CDLL(None).mallopt(setting, 1 << 30)
