"""The target as a transformers model in this process."""

import inspect
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedModel,
)

from draftsmith.engines.attention import MASKED
from draftsmith.engines.cpu import tune_for_cpu
from draftsmith.engines.kv_cache import KVCache
from draftsmith.errors import UserError
from draftsmith.recipe import TargetSection
from draftsmith.spec import TargetInfo, read_target
from draftsmith.teacher import Teacher

SCALE_KEYS = ("logit_scale", "logits_scaling", "lm_head_multiplier", "output_multiplier")
CACHE_ARGUMENTS = ("cache", "cache_params", "past_key_values")


class _Captured(Exception):
    """Leaves the forward pass once the last wanted state is in hand."""


class Target:
    def __init__(self, info: TargetInfo, model: Any) -> None:
        self.info = info
        self.model = model.eval().requires_grad_(False)
        self.decoder, self.layers = _find_decoder(model, info)
        self.device: torch.device = model.get_input_embeddings().weight.device
        self.max_positions = max_positions(info)
        arguments = inspect.signature(self.decoder.forward).parameters
        self._cache_argument = next((name for name in CACHE_ARGUMENTS if name in arguments), "cache")

        tokens = self.probe_tokens(16)[None]
        is_swappable = self.decoder.is_backend_compatible()
        if is_swappable:  # the default, SDPA, may leave out soft-capping
            self.decoder.config._attn_implementation = "eager"
        own_logits = model(input_ids=tokens, use_cache=False).logits
        if is_swappable:
            self.decoder.config._attn_implementation = MASKED
        self.teacher = _find_teacher(self, self.run(tokens)[1], own_logits)
        if self.device.type == "cpu":
            tune_for_cpu(model)

    def probe_tokens(self, count: int) -> Tensor:
        generator = torch.Generator().manual_seed(0)
        return torch.randint(min(self.info.vocab_size, 1000), (count,), generator=generator).to(self.device)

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
            return _median_error(final[:, 8:], self.run(tokens)[1][:, 8:])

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
        """For tokens [batch, rows]: the states at these boundaries, joined, and the post-norm final state."""
        shape = (*tokens.shape, len(aux_layers), self.info.width)
        aux = torch.empty(shape, dtype=self.info.dtype, device=self.device)

        def capture(slot: int, layer: nn.Module, args: tuple, kwargs: dict) -> None:
            aux[:, :, slot] = args[0] if args else kwargs["hidden_states"]
            if slot == len(aux_layers) - 1 and not with_final:
                raise _Captured

        if cache is not None:
            inputs[self._cache_argument] = cache
        final = None
        with ExitStack() as hooks, suppress(_Captured):
            for slot, boundary in enumerate(aux_layers):
                layer = self.layers[boundary]
                hooks.enter_context(layer.register_forward_pre_hook(partial(capture, slot), with_kwargs=True))
            final = self.decoder(input_ids=tokens, use_cache=cache is not None, **inputs).last_hidden_state
        return aux.flatten(2), final

    def logits(self, final: Tensor) -> Tensor:
        """As `teacher.logits`, in float32, through the head's faster layout where it has one."""
        return self.teacher.rescale(self.model.get_output_embeddings()(final)).float()


def load_target(section: TargetSection, device: torch.device | str) -> Target:
    info = read_target(section)
    trust = {"trust_remote_code": section.trust_remote_code}
    kind = type(AutoConfig.from_pretrained(section.model, **trust))
    only_wrapped = kind not in MODEL_FOR_CAUSAL_LM_MAPPING and kind in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    loader = AutoModelForImageTextToText if only_wrapped else AutoModelForCausalLM
    try:
        model, report = loader.from_pretrained(
            section.model, dtype=info.dtype, device_map={"": device}, output_loading_info=True, **trust
        )
    except (OSError, ValueError, ImportError) as error:
        raise UserError(f"Cannot load '{section.model}' as a causal language model.\n{error}") from None
    if missing := sorted(report["missing_keys"]):
        raise UserError(
            f"The target '{section.model}' lacks {len(missing)} weights, such as {missing[0]}. "
            "Give a complete checkpoint of a causal language model."
        )
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    prefixes = tuple(f"{name}." for name, module in model.named_modules() if module in ends)
    # Scales that transformers left unread mean that it has cast quantised codes as plain numbers.
    if unread := [key for key in report["unexpected_keys"] if key.startswith(prefixes) and "scale" in key]:
        raise _quantised(info, unread[0])
    return Target(info, model)


def max_positions(info: TargetInfo) -> int:
    limit = getattr(info.config, "max_position_embeddings", None) or 1 << 30
    # YaRN is often switched on without raising the stated limit.
    rope = getattr(info.config, "rope_parameters", None) or {}
    return max(limit, int((rope.get("factor") or 1) * (rope.get("original_max_position_embeddings") or 0)))


def states_agree(ours: Tensor, theirs: Tensor, dtype: torch.dtype) -> bool:
    return _median_error(ours, theirs) < (1e-3 if dtype == torch.float32 else 0.1)


def _median_error(ours: Tensor, theirs: Tensor) -> float:
    """Relative, of the median row, since rounding alone may send a token to another expert."""
    ours, theirs = ours.float(), theirs.float()
    return float(((ours - theirs).norm(dim=-1) / theirs.norm(dim=-1).clamp_min(1e-12)).median())


def _find_decoder(model: Any, info: TargetInfo) -> tuple[Any, nn.ModuleList]:
    """The innermost model that holds the embedding, and its stack of layers."""
    embedding = model.get_input_embeddings()
    holders = [m for m in model.modules() if isinstance(m, PreTrainedModel) and embedding in m.modules()]
    for stack in holders[-1].children():
        if isinstance(stack, nn.ModuleList) and len(stack) >= info.layers:
            return holders[-1], stack
    raise UserError(f"'{info.name}' has no list of {info.layers} decoder layers to read states from.")


def _find_teacher(target: Target, final: Tensor, own_logits: Tensor) -> Teacher:
    info = target.info
    embedding, head = target.model.get_input_embeddings(), target.model.get_output_embeddings()
    for name, module in (("embedding", embedding), ("head", head)):
        weight = getattr(module, "weight", None)
        if type(weight) is not nn.Parameter or not weight.is_floating_point() or weight.element_size() < 2:
            raise _quantised(info, name)
    softcap = getattr(info.config, "final_logit_softcapping", None)
    plain = Teacher(embedding.weight.data, head.weight.data, getattr(head, "bias", None), softcap=softcap)
    # Families differ in whether they multiply or divide by their factor.
    factors = [value for key in SCALE_KEYS if (value := getattr(info.config, key, None))]
    teachers = [replace(plain, scale=scale) for scale in (1.0, *factors, *(1 / f for f in factors))]
    if final.shape[-1] == plain.head.shape[1] and own_logits.shape[-1] == len(plain.head):
        teacher = min(teachers, key=lambda t: float((t.logits(final).float() - own_logits).norm()))
        if states_agree(teacher.logits(final), own_logits, info.dtype):
            return teacher
    raise UserError(
        f"The logits of '{info.name}' cannot be rebuilt from its final state and head, so a draft would "
        "learn from a wrong teacher. If it overflows in float16, set target.dtype=bfloat16; "
        "otherwise this architecture is not supported."
    )


def _quantised(info: TargetInfo, part: str) -> UserError:
    return UserError(
        f"The target '{info.name}' has a quantised embedding or head ({part}). "
        "Use a checkpoint that keeps these two in 16 or 32 bits."
    )
