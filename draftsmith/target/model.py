"""The target as a transformers model in this process."""

import inspect
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from draftsmith.recipe.schema import TargetSection
from draftsmith.target.aux_states import tapping
from draftsmith.target.cpu import keep_freed_memory, tune_for_cpu
from draftsmith.target.hub_kernels import avoid_hub_kernels
from draftsmith.target.info import TargetInfo, find_decoder, model_loader, read_target
from draftsmith.target.kv_cache import KVCache
from draftsmith.target.loading import load_checkpoint
from draftsmith.target.merge import merged
from draftsmith.target.packed_attention import MASKED, without_cudnn
from draftsmith.target.shortcuts import has_indexer, shareable_length
from draftsmith.target.teacher import fit_teacher, is_quantised, median_error, quantised_error

CACHE_ARGUMENTS = ("cache", "cache_params", "past_key_values")

logger = logging.getLogger(__name__)


class _Captured(Exception):
    """Leaves the forward pass once the last wanted hidden state has been captured."""


class Target:
    def __init__(self, info: TargetInfo, model: Any) -> None:
        self.info = info
        self.model = model.eval().requires_grad_(False)
        self.decoder, self.layers = find_decoder(model, info)
        self.device: torch.device = model.get_input_embeddings().weight.device
        if self.device.type == "cpu":
            keep_freed_memory()
        self.max_positions = info.max_positions
        arguments = inspect.signature(self.decoder.forward).parameters
        self._cache_argument = next((name for name in CACHE_ARGUMENTS if name in arguments), "cache")

        tokens = self.probe_tokens(16)[None]
        with _attention(self.decoder, "eager"):  # the default, SDPA, may leave out soft-capping
            own_logits = model(input_ids=tokens, use_cache=False).logits
        self.choose_attention()
        tables = {"embedding": model.get_input_embeddings(), "head": model.get_output_embeddings()}
        for name, module in tables.items():
            weight = getattr(module, "weight", None)
            if type(weight) is not nn.Parameter or is_quantised(weight):
                raise quantised_error(info, name)
        self.teacher = fit_teacher(info, model, self.run(tokens)[1], own_logits)
        if self.device.type == "cpu":
            tune_for_cpu(model)

    def choose_attention(self) -> None:
        """Ours, unless the model gives its attention more than a plain mask."""
        if not self.decoder.is_backend_compatible() or has_indexer(self.decoder):
            return
        try:
            with _attention(self.decoder, MASKED):
                self.run(self.probe_tokens(4)[None])
        except (TypeError, AttributeError, ValueError) as error:
            logger.debug("The target keeps its own attention: %r", error)
        else:
            self.decoder.config._attn_implementation = MASKED

    @cached_property
    def shareable_length(self) -> int:
        return shareable_length(self.info, self.decoder)

    def probe_tokens(self, length: int) -> Tensor:
        generator = torch.Generator().manual_seed(0)
        return torch.randint(min(self.info.vocab_size, 1000), (length,), generator=generator).to(self.device)

    @property
    def has_our_attention(self) -> bool:
        return self.decoder.config._attn_implementation == MASKED

    @cached_property
    def can_extend_by_many(self) -> bool:
        """Some recurrent layers start afresh whenever they are given more than one token."""
        if not self.new_cache().recurrent_layers:
            return True
        tokens = self.probe_tokens(12)[None]

        def error(pieces: list[int]) -> float:
            cache = self.new_cache()
            final = torch.cat([self.run(piece, cache=cache)[1] for piece in tokens.split(pieces, 1)], 1)
            return median_error(final[:, 8:], self.run(tokens)[1][:, 8:])

        rounding = max(error([8, 1, 1, 1, 1]), torch.finfo(self.info.dtype).eps, 1e-5)
        return error([8, 4]) < 4 * rounding

    def new_cache(self, shows_spare: bool = False) -> KVCache:
        return KVCache(self.decoder.config, shows_spare)

    @torch.no_grad()
    def run(
        self,
        tokens: Tensor,
        aux_layers: Sequence[int] = (),
        with_final: bool = True,
        cache: KVCache | None = None,
        **inputs: Any,
    ) -> tuple[Tensor, Any]:
        """For tokens [batch, rows]: the aux layers' hidden states, joined, and the post-norm final ones."""
        shape = (*tokens.shape, len(aux_layers), self.info.hidden_size)
        aux = torch.empty(shape, dtype=self.info.dtype, device=self.device)

        def capture(slot: int, states: Tensor) -> None:
            aux[:, :, slot] = states
            if slot == len(aux_layers) - 1 and not with_final:
                raise _Captured

        if cache is not None:
            inputs[self._cache_argument] = cache
        final = None
        with without_cudnn(), tapping(self.layers, aux_layers, capture), suppress(_Captured):
            final = self.decoder(input_ids=tokens, use_cache=cache is not None, **inputs).last_hidden_state
        return aux.flatten(2), final

    def logits(self, final: Tensor) -> Tensor:
        """As `teacher.logits`, in float32, through the head's faster layout where it has one."""
        head = self.model.get_output_embeddings()
        if self.teacher.bias is not getattr(head, "bias", None):  # it hides the vocabulary's padding
            return self.teacher.logits(final).float()
        return self.teacher.rescale(head(final)).float()


@contextmanager
def _attention(decoder: Any, implementation: str) -> Iterator[None]:
    before = decoder.config._attn_implementation
    if decoder.is_backend_compatible():
        decoder.config._attn_implementation = implementation
    try:
        yield
    finally:
        decoder.config._attn_implementation = before


def load_target(section: TargetSection, device: torch.device | str) -> Target:
    info = read_target(section)
    return Target(info, load_model(section, info, device_map={"": device}))


def load_model(section: TargetSection, info: TargetInfo, **placement: Any) -> Any:
    section = merged(section)
    loader, config = model_loader(section)
    avoid_hub_kernels(section, config)
    return load_checkpoint(section, info, loader, config, dtype=info.dtype, **placement)
