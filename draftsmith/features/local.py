"""Hidden states from the target in the training process."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Literal

import numpy as np
import torch
from torch import Tensor
from torch._dynamo.exc import TorchDynamoException

from draftsmith.features.source import HiddenStates, StatesRequest
from draftsmith.ops.device import to_device
from draftsmith.target.compiled_layers import CompiledLayers
from draftsmith.target.info import CaptureSpec
from draftsmith.target.model import Target
from draftsmith.target.packed_attention import packing
from draftsmith.target.teacher import states_agree

CPU_ROWS = 1024  # per pass; a processor is fastest while activations stay in its cache
PROBE_LENGTHS = [5, 11]
COMPILED_ROWS = 2048  # kernels are tuned for the first pass that they see
MIN_COMPILED_WIDTH = 256  # a toy model would never repay the compiler

logger = logging.getLogger(__name__)


class LocalSource:
    def __init__(self, target: Target, spec: CaptureSpec, compile_: Literal["auto"] | bool = "auto") -> None:
        self.target, self.teacher, self.aux_layers = target, target.teacher, spec.aux_layers
        self._layers = CompiledLayers([])
        self.can_pack = self._packing_is_exact()
        if compile_ == "auto":
            compile_ = target.device.type == "cuda"
        if not self.can_pack:
            logger.info("This target's documents cannot share a pass, so they are captured one at a time.")
        elif compile_ and target.info.hidden_size >= MIN_COMPILED_WIDTH:
            self.compile()

    def request(self, request: StatesRequest) -> Callable[[], HiddenStates]:
        return partial(self._capture, request)

    def _capture(self, request: StatesRequest) -> HiddenStates:
        pack, with_final = request.pack, len(request.final_rows) > 0
        inputs = to_device(np.stack([pack.tokens, pack.positions]), self.target.device)
        passes = self.passes(pack.lengths.tolist())
        parts = inputs.split([sum(lengths) for lengths in passes], 1)
        outputs = [
            self._run_packed(part[:1], part[1:], lengths, with_final)
            if self.can_pack
            else self.target.run(part[:1], self.aux_layers, with_final)
            for part, lengths in zip(parts, passes, strict=True)
        ]
        aux, final = zip(*outputs, strict=True)
        return HiddenStates(
            _take(aux, request.aux_rows), _take(final, request.final_rows) if with_final else None
        )

    def passes(self, lengths: list[int]) -> list[list[int]]:
        """The lengths of the documents that go through the target together."""
        if self.can_pack and self.target.device.type != "cpu":
            return [lengths]
        passes = [lengths[:1]]
        for length in lengths[1:]:
            if self.can_pack and sum(passes[-1]) + length <= CPU_ROWS:
                passes[-1].append(length)
            else:
                passes.append([length])
        return passes

    def _run_packed(
        self, tokens: Tensor, positions: Tensor, lengths: list[int], with_final: bool = True
    ) -> tuple[Tensor, Tensor]:
        # Given no mask, transformers would read the positions back from the GPU to look for seams.
        mask = torch.ones_like(tokens, dtype=torch.bool)
        with packing(self.target.decoder.config, lengths, tokens.device), self._layers.in_use(sum(lengths)):
            return self.target.run(
                tokens, self.aux_layers, with_final, position_ids=positions, attention_mask=mask
            )

    def compile(self) -> None:
        """Compile the layers now, and keep them if they agree with the model's own on a probe."""
        lengths = PROBE_LENGTHS * (COMPILED_ROWS // sum(PROBE_LENGTHS))
        probe = (self.target.probe_tokens(sum(lengths))[None], self._positions(lengths), lengths)
        expected = self._run_packed(*probe)[1]
        self._layers = CompiledLayers(self.target.layers)
        try:
            if states_agree(self._run_packed(*probe)[1], expected, self.target.info.dtype):
                return
            problem = "their states differ"
        except TorchDynamoException as error:
            problem = str(error).strip().partition("\n")[0]
        logger.warning("The target's layers run uncompiled, which is slower: %s", problem)
        self._layers = CompiledLayers([])

    def _positions(self, lengths: list[int]) -> Tensor:
        return torch.cat([torch.arange(length) for length in lengths])[None].to(self.target.device)

    def _packing_is_exact(self) -> bool:
        """Try it: nothing may cross a seam, and a packed document must match itself run alone."""
        # Chunks reach PACKED as if they were windows, which no short probe could tell.
        if not self.target.has_our_attention or getattr(
            self.target.info.config, "attention_chunk_size", None
        ):
            return False
        lengths, positions = PROBE_LENGTHS, self._positions(PROBE_LENGTHS)
        first, other, second = self.target.probe_tokens(21)[None].split([5, *lengths], 1)
        try:
            runs = [self._run_packed(torch.cat([x, second], 1), positions, lengths) for x in (first, other)]
        except (TypeError, AttributeError, ValueError) as error:  # it reads the mask
            logger.debug("The packed pass failed: %r", error)
            return False
        packed, after_other = (final[0, lengths[0] :] for _, final in runs)
        alone = self.target.run(second)[1][0]
        # Shapes are equal, so without a leak these two are nearly always the same to the bit.
        is_sealed = torch.allclose(packed, after_other, rtol=1e-4, atol=1e-4)
        return is_sealed and states_agree(packed, alone, self.target.info.dtype)


def _take(parts: tuple[Tensor, ...], rows: np.ndarray) -> Tensor:
    states = (parts[0] if len(parts) == 1 else torch.cat(parts, 1))[0]
    return states if len(rows) == len(states) else states.index_select(0, to_device(rows, states.device))
