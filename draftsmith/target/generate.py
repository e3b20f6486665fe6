"""Batched decoding with the in-process target."""

import random
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import TypeVar

import torch
from torch import Tensor

from draftsmith.target.kv_cache import SPARE_POSITIONS, KVCache
from draftsmith.target.model import Target
from draftsmith.target.sampling import Sampling

PREFILL_TOKENS = {"cpu": 1024}  # per pass; a CPU is fastest while activations stay in its cache
CPU_CACHE_BYTES = 4 << 30


@dataclass(eq=False)
class GenerationRequest:
    prompt: list[int]
    max_new_tokens: int
    # Its own random stream, so that an answer does not depend on what it is batched with.
    randomness: random.Random = field(default_factory=lambda: random.Random(0))
    answer: list[int] = field(default_factory=list)

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.answer)


R = TypeVar("R", bound=GenerationRequest)


def generate(
    target: Target,
    waiting: list[R],
    sampling: Sampling,
    stop_ids: Collection[int],
    batch_size: int,
    cache_tokens: int | None = None,
) -> Iterator[R]:
    """Empty `waiting`, yielding each request once answered. The caller may append to it meanwhile.

    A batch holds at most `cache_tokens` positions, padding included, or else a single request.
    """
    cache_tokens = cache_tokens or _affordable_tokens(target)
    while waiting:
        batch = _take_batch(waiting, batch_size, cache_tokens)
        cache, mask, final = _prefill(target, batch)
        stragglers = len(batch) // 8
        live = set(batch)
        while True:
            uniform = torch.tensor([r.randomness.random() for r in batch], dtype=torch.float64)
            tokens = sampling.choose(target.logits(final), uniform)
            for request, token in zip(batch, tokens.tolist(), strict=True):
                if request in live:
                    request.answer.append(token)
                    if token in stop_ids or len(request.answer) >= request.max_new_tokens:
                        live.remove(request)
                        yield request
            is_full = len(batch) > 1 and mask.numel() >= cache_tokens
            # A few long answers would hold up all the rest, so they go on in a later batch.
            if not live or is_full or (waiting and len(live) <= stragglers):
                break
            if len(live) <= len(batch) * 7 // 8:
                rows = torch.tensor([i for i, r in enumerate(batch) if r in live], device=target.device)
                cache.reorder_cache(rows)
                batch, mask, tokens = [r for r in batch if r in live], mask[rows], tokens[rows]
            mask = torch.cat([mask, mask[:, -1:]], 1)
            final = _advance(target, cache, tokens[:, None], mask)
        waiting.extend(request for request in batch if request in live)
        del cache


def _take_batch(waiting: list[R], batch_size: int, cache_tokens: int) -> list[R]:
    """The shortest requests, as many as fit with little padding and with room to grow."""
    waiting.sort(key=lambda request: request.length)
    count, tokens = 1, waiting[0].length
    for request in waiting[1:batch_size]:
        padded = (count + 1) * request.length
        tokens += request.length
        if padded > 1.25 * tokens + 2048 or 1.5 * padded + (count + 1) * SPARE_POSITIONS > cache_tokens:
            break
        count += 1
    batch = waiting[:count]
    del waiting[:count]
    return batch


def _prefill(target: Target, batch: list[R]) -> tuple[KVCache, Tensor, Tensor]:
    longest = max(request.length for request in batch)
    padded = [[-1] * (longest - request.length) + request.prompt + request.answer for request in batch]
    tokens = torch.tensor(padded, device=target.device)
    mask, tokens = tokens >= 0, tokens.clamp_min(0)
    cache = target.new_cache(shows_spare=tokens.is_cpu and target.has_our_attention)
    columns = max(16, PREFILL_TOKENS.get(target.device.type, 8192) // len(batch))
    columns = columns if target.can_extend_by_many else longest
    for start in range(0, longest, columns):
        final = _advance(target, cache, tokens[:, start : start + columns], mask[:, : start + columns])
    return cache, mask, final


def _advance(target: Target, cache: KVCache, tokens: Tensor, mask: Tensor) -> Tensor:
    """Run the last columns of a left-padded batch, and return each row's last hidden state."""
    positions = mask.sum(1, keepdim=True) + torch.arange(-tokens.shape[1], 0, device=mask.device)
    if not cache.holds_keys:  # a purely recurrent model multiplies its input by the mask
        mask = mask[:, -tokens.shape[1] :]
    return target.run(tokens, cache=cache, attention_mask=mask, position_ids=positions.clamp_min(0))[1][:, -1]


def _affordable_tokens(target: Target) -> int:
    cache = target.new_cache()
    target.run(target.probe_tokens(1)[None], cache=cache)
    held = [getattr(layer, name, None) for layer in cache.layers for name in ("keys", "values")]
    token_bytes = max(1, sum(part.nbytes for part in held if part is not None))
    if target.device.type != "cuda":
        return CPU_CACHE_BYTES // token_bytes
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(target.device)[0] // 2 // token_bytes
