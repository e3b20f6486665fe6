"""Time every attention kernel that this machine has, on one pack.

python -m benchmarks.kernels [--workload agent] [--shape qwen3-8b]

The target's prefill is a forward pass. A draft's is forward and backward, through the log-sum-exp too.
"""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks import workloads
from benchmarks.measuring import IS_GPU, make_parser, median_seconds, print_row, start_table
from draftsmith.data.pack import Pack
from draftsmith.ops import flash, kernels
from draftsmith.ops.backend import Backend, KernelChoice
from draftsmith.ops.device import default_device
from draftsmith.ops.key_rows import KeyRows
from draftsmith.ops.plain import Chunked
from draftsmith.target.info import TargetInfo
from draftsmith.train.micro_batch import choose_anchors

REPEATS, BLOCK_SLOTS = 20 if IS_GPU else 5, 16
BACKEND = Backend(KernelChoice(compile=IS_GPU))
Works = Iterator[tuple[str, Callable[[], object]]]


def random_heads(queries: int, keys: int, info: TargetInfo) -> list[Tensor]:
    config = info.config
    shapes = [(queries, config.num_attention_heads), *[(keys, config.num_key_value_heads)] * 2]
    return [torch.randn(*s, config.head_dim, dtype=info.dtype, device=default_device()) for s in shapes]


def flash_kernels(heads: list[Tensor]) -> dict[str, flash.Flash]:
    if not (best := flash.find_flash(BACKEND, heads[0], heads[2])):
        return {}
    present = {"torch's flash": partial(flash.torch_flash, BACKEND)}
    return present | ({"flash-attn": best} if best.func is flash.flash_attn else {})


def prefills(pack: Pack, info: TargetInfo) -> Works:
    heads, lengths = random_heads(len(pack.tokens), len(pack.tokens), info), pack.lengths.tolist()

    def by_document(backend: SDPBackend) -> None:
        with sdpa_kernel(backend):
            for parts in zip(*(each.transpose(0, 1)[None].split(lengths, 2) for each in heads), strict=True):
                F.scaled_dot_product_attention(*parts, is_causal=True, enable_gqa=True)

    yield "SDPA, by document", partial(by_document, SDPBackend.FLASH_ATTENTION)
    if IS_GPU:  # its time to build a kernel for each new length is not counted
        yield "cuDNN, by document", partial(by_document, SDPBackend.CUDNN_ATTENTION)
    for name, kernel in flash_kernels(heads).items():
        yield name, partial(kernel, *heads, flash.Segments.of(lengths, lengths, default_device()), None)


def drafts(pack: Pack, info: TargetInfo, anchors: int | None, slots: int) -> Works:
    stops = choose_anchors(pack, anchors, [0]).repeat(slots)
    starts, keys, device = (
        pack.starts[pack.documents_of(stops)],
        KeyRows(pack.paths, pack.ends),
        default_device(),
    )
    heads = [each.requires_grad_() for each in random_heads(len(stops), keys, info)]
    grads = (torch.randn_like(heads[0]), torch.randn(heads[0].shape[:2], device=device))

    def train(kernel: kernels.Kernel) -> None:
        torch.autograd.grad(kernel(*heads), heads, grads)

    if IS_GPU:
        yield "FlexAttention", partial(train, kernels.Flex(BACKEND, starts, stops, keys, device))
    else:
        yield "Blockwise", partial(train, kernels.Blockwise(BACKEND, starts, stops, keys))
    yield "Plain", partial(train, Chunked(starts, stops, keys))
    if kernels.Runs.suit(starts, stops, keys):
        for name, kernel in flash_kernels(heads).items():
            yield name, partial(train, kernels.Runs(starts, stops, keys, device, kernel))


def main() -> None:
    arguments = make_parser(__doc__).parse_args()
    info = workloads.target_info(arguments.shape)
    start_table(arguments.shape, "Workload", "Attention of", "Kernel", "ms")
    for name in arguments.workload or (["chat", "ragged", "agent"] if IS_GPU else ["small"]):
        workload = workloads.WORKLOADS[name]
        pack = workloads.make_pack(workload, np.random.default_rng(0))
        uses = {
            "a target's layer": prefills(pack, info),
            "an Eagle3 step": drafts(pack, info, None, 1),
            "a DFlash layer": drafts(pack, info, workload.anchors, BLOCK_SLOTS),
        }
        for use, works in uses.items():
            for kernel, work in works:
                print_row(name, use, kernel, f"{1000 * median_seconds(work, REPEATS):.2f}")


if __name__ == "__main__":
    main()
