"""The device, and dtypes and copies on it."""

import os
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from draftsmith.errors import UserError

DEVICE_FILES = Path("/dev")


def default_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    _refuse_unusable_gpus()
    return torch.device("cpu")


def _refuse_unusable_gpus() -> None:
    """With a driver that is too old, torch only warns, and the job would crawl on the CPU."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None and not visible.strip().startswith((*"0123456789", "GPU-", "MIG-")):
        return
    # The count comes from NVML, which works with any driver. A build without CUDA counts none.
    if not (torch.cuda.device_count() or any(DEVICE_FILES.glob("nvidia[0-9]*"))):
        return
    try:
        torch.cuda.init()
        cause = ""
    except (RuntimeError, AssertionError) as error:
        cause = f"\n{error}"
    raise UserError(
        f"This machine has an NVIDIA GPU, but torch {torch.__version__} cannot use it. Update the driver, or "
        "install a torch that is built for the driver's CUDA version, which `nvidia-smi` shows. To run on "
        f"the CPU, set CUDA_VISIBLE_DEVICES=''.{cause}"
    )


def has_fast_bf16() -> bool:
    if torch.cuda.is_available():
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy without making the host wait for the GPU."""
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def upcast(tensor: Tensor) -> Tensor:
    return tensor.to(upcast_dtype(tensor))


def upcast_dtype(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def argmax(logits: Tensor) -> Tensor:
    if logits.device.type != "cpu" or torch.compiler.is_compiling():
        return logits.argmax(-1)
    return torch.as_tensor(logits.float().numpy().argmax(-1))  # numpy's is vectorised, and torch's is not


def take_rows(tensor: Tensor, rows: np.ndarray) -> Tensor:
    """A view if the rows are consecutive."""
    if len(rows) and (np.diff(rows) == 1).all():
        return tensor[rows[0] : rows[-1] + 1]
    return tensor.index_select(0, to_device(rows, tensor.device))
