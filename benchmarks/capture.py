"""Time in-process capture beside transformers as loaded, on a target with random weights.

python -m benchmarks.capture [--workload ragged] [--shape qwen3-8b]

transformers takes documents of one length as a batch, and ragged ones one at a time. It runs no head.
"""

import statistics
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from transformers import PreTrainedModel

from benchmarks import workloads
from benchmarks.measuring import IS_GPU, compiled_graphs, make_parser, print_row, seconds, start_table
from benchmarks.step import default_job
from draftsmith.data.pack import Pack
from draftsmith.features.local import LocalSource
from draftsmith.features.source import StatesRequest
from draftsmith.target.cpu import keep_freed_memory
from draftsmith.target.info import CaptureSpec
from draftsmith.target.model import Target

TIMED_PACKS = 12 if IS_GPU else 3


@torch.no_grad()
def as_loaded(model: PreTrainedModel, pack: Pack) -> None:
    documents = pack.documents()
    for batch in [documents] if len(set(pack.lengths)) == 1 else [[each] for each in documents]:
        tokens = torch.from_numpy(np.stack(batch)).to(model.device)
        model.model(input_ids=tokens, use_cache=False, output_hidden_states=True)


def capture(source: LocalSource, with_final: bool, pack: Pack) -> None:
    whole = StatesRequest.whole(pack)
    source.request(whole if with_final else replace(whole, final_rows=whole.final_rows[:0]))()


def main() -> None:
    arguments = make_parser(__doc__).parse_args()
    info = workloads.target_info(arguments.shape)
    model = workloads.random_target(info)
    keep_freed_memory()  # as loading a target does; here transformers gains from it too
    start_table(arguments.shape, "Capture", "Workload", "Tokens/s", "Graphs compiled so far")

    def measure(label: str, run: Callable[[Pack], None]) -> None:
        for name in arguments.workload or (["chat", "ragged"] if IS_GPU else ["small"]):
            random = np.random.default_rng(0)
            packs = [workloads.make_pack(workloads.WORKLOADS[name], random) for _ in range(1 + TIMED_PACKS)]
            rates = [len(pack.tokens) / seconds(partial(run, pack)) for pack in packs]
            print_row(label, name, f"{statistics.median(rates[1:]):,.0f}", compiled_graphs())

    torch.backends.cuda.enable_cudnn_sdp(True)  # torch's default, which Draftsmith turns off
    measure("transformers", partial(as_loaded, model))
    torch.backends.cuda.enable_cudnn_sdp(False)
    spec = CaptureSpec(info, default_job("eagle3", info).config.aux_layers)
    source = LocalSource(Target(info, model), spec)
    measure("Draftsmith", partial(capture, source, True))
    measure("Draftsmith, to the last aux layer", partial(capture, source, False))


if __name__ == "__main__":
    main()
