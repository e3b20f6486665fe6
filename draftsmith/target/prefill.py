"""Running the target on a pack's documents: in one pass and compiled, where a probe shows that is exact."""

import logging
from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor
from torch._dynamo.exc import TorchDynamoException

from draftsmith.target.compiled_layers import CompiledLayers
from draftsmith.target.model import Target
from draftsmith.target.packed_attention import packing
from draftsmith.target.teacher import states_agree

CPU_ROWS = 1024  # per pass; a CPU is fastest while activations stay in its cache
PROBE_LENGTHS = [5, 11]
COMPILED_ROWS = 2048  # kernels are tuned for the first pass that they see
MIN_COMPILED_WIDTH = 256  # a toy model would never repay the compiler

logger = logging.getLogger(__name__)


class Prefill:
    def __init__(self, target: Target, compile_: Literal["auto"] | bool = "auto") -> None:
        self.target = target
        self._layers = CompiledLayers([])
        self.can_pack = True  # for the probe
        self.can_pack = target.has_our_attention and self._packing_is_exact()
        if compile_ == "auto":
            compile_ = target.device.type == "cuda"
        if not self.can_pack:
            logger.info("This target's documents cannot share a pass, so they are captured one at a time.")
        elif compile_ and target.info.hidden_size >= MIN_COMPILED_WIDTH:
            self.compile()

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

    def run(
        self,
        tokens: Tensor,
        positions: Tensor,
        lengths: list[int],
        aux_layers: Sequence[int] = (),
        with_final: bool = True,
    ) -> tuple[Tensor, Tensor]:
        """As `Target.run`, for one of the `passes`. Tokens and positions are [1, rows]."""
        if not self.can_pack:
            return self.target.run(tokens, aux_layers, with_final)
        # Given no mask, transformers would read the positions back from the GPU to find the documents.
        mask = torch.ones_like(tokens, dtype=torch.bool)
        with packing(self.target.decoder.config, lengths, tokens.device), self._layers.in_use(sum(lengths)):
            return self.target.run(
                tokens, aux_layers, with_final, position_ids=positions, attention_mask=mask
            )

    def final_states(self, tokens: Tensor, lengths: list[int]) -> Tensor:
        """[rows, hidden size], for one pass over whole documents whose tokens [rows] lie end to end."""
        positions = torch.cat([torch.arange(length) for length in lengths]).to(tokens.device)
        return self.run(tokens[None], positions[None], lengths)[1][0]

    def compile(self) -> None:
        """Compile the layers now, and keep them if they agree with the model's own on a probe."""
        lengths = PROBE_LENGTHS * (COMPILED_ROWS // sum(PROBE_LENGTHS))
        tokens = self.target.probe_tokens(sum(lengths))
        expected = self.final_states(tokens, lengths)
        self._layers = CompiledLayers(self.target.layers)
        try:
            if states_agree(self.final_states(tokens, lengths), expected, self.target.info.dtype):
                return
            problem = "their hidden states differ"
        except TorchDynamoException as error:
            problem = str(error).strip().partition("\n")[0]
        logger.warning("The target's layers run uncompiled, which is slower: %s", problem)
        self._layers = CompiledLayers([])

    def _packing_is_exact(self) -> bool:
        """A packed document must not depend on the one before it, and must match itself run alone."""
        # Chunked attention would be run as a sliding window, and no short probe could tell them apart.
        if getattr(self.target.info.config, "attention_chunk_size", None):
            return False
        first, other, second = self.target.probe_tokens(21).split([PROBE_LENGTHS[0], *PROBE_LENGTHS])
        try:
            runs = [self.final_states(torch.cat([each, second]), PROBE_LENGTHS) for each in (first, other)]
        except (TypeError, AttributeError, ValueError) as error:  # the model's own code reads the mask
            logger.debug("The packed pass failed: %r", error)
            return False
        packed, after_other = (final[len(first) :] for final in runs)
        alone = self.target.run(second[None])[1][0]
        # Shapes are equal, so without a leak these two are nearly always the same to the bit.
        is_independent = torch.allclose(packed, after_other, rtol=1e-4, atol=1e-4)
        return is_independent and states_agree(packed, alone, self.target.info.dtype)
