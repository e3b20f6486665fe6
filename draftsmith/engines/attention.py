"""The target's attention, as two implementations registered with transformers.

MASKED takes the masks that transformers builds. PACKED runs each document of a pack by itself, and its
"mask" is only the layer's window, so nothing of size pack by pack exists.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import sdpa_mask

MASKED = "draftsmith_masked"
PACKED = "draftsmith_packed"
MOST_SCORES = 1 << 27  # held at once where no fused kernel applies
MOST_QUERIES = 512


def masked_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """Inputs are [batch, heads, rows, head width]; the output is [batch, rows, heads, head width]."""
    rows = query.shape[2]
    if attention_mask is None and rows > 1:
        output = _attend_causally(query, key[:, :, :rows], value[:, :, :rows], None, options)
    else:
        output = _attend(query, key, value, attention_mask, options)
    return output.transpose(1, 2).contiguous(), None


def packed_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: int | None,
    document_lengths: list[int],
    **options: Any,
) -> tuple[Tensor, None]:
    documents = zip(*(part.split(document_lengths, 2) for part in (query, key, value)), strict=True)
    outputs = [_attend_causally(q, k, v, attention_mask, options).transpose(1, 2) for q, k, v in documents]
    return torch.cat(outputs, 1), None


def _is_plain(options: dict[str, Any]) -> bool:
    return options.get("softcap") is None and options.get("s_aux") is None


def _attend_causally(
    query: Tensor, key: Tensor, value: Tensor, window: int | None, options: dict[str, Any]
) -> Tensor:
    heads, rows = query.shape[1:3]
    window = min(window or rows, rows)
    if window == rows and _is_plain(options):
        # CUDA's only fused float32 kernel takes no grouped heads.
        if query.is_cuda and query.dtype == torch.float32:
            key, value = (part.repeat_interleave(heads // part.shape[1], 1) for part in (key, value))
        return F.scaled_dot_product_attention(
            query, key, value, is_causal=True, scale=options.get("scaling"), enable_gqa=key.shape[1] < heads
        )
    block = max(1, min(MOST_QUERIES, MOST_SCORES // (len(query) * heads * window)))
    positions = torch.arange(rows, device=query.device)
    outputs = []
    for start in range(0, rows, block):
        asking, seen = slice(start, start + block), slice(max(0, start - window + 1), start + block)
        distance = positions[asking, None] - positions[seen]
        mask = ((distance >= 0) & (distance < window))[None, None]
        outputs.append(_attend(query[:, :, asking], key[:, :, seen], value[:, :, seen], mask, options))
    return torch.cat(outputs, 2)


def _attend(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, options: dict[str, Any]
) -> Tensor:
    """Query heads that share a key head become further rows of it, so keys are read once and not copied."""
    batch, heads, rows, width = query.shape
    kv_heads = key.shape[1]
    query = query.reshape(batch, kv_heads, -1, width)
    if mask is not None and rows > 1:
        mask = mask.repeat(1, 1, heads // kv_heads, 1)
    scale = options.get("scaling") or width**-0.5
    # For many single rows, a processor does two plain products in half the time of its fused kernel.
    prefers_products = query.is_cpu and rows == 1 and batch > 1 and key.is_contiguous()
    if _is_plain(options) and not prefers_products:
        output = F.scaled_dot_product_attention(query, key, value, mask, scale=scale)
        return output.reshape(batch, heads, rows, -1)
    scores = (query @ key.mT).float().mul_(scale)
    if (softcap := options.get("softcap")) is not None:
        scores = torch.tanh(scores / softcap) * softcap
    if mask is not None:
        scores += torch.where(mask, 0, torch.finfo(scores.dtype).min)
    if (sinks := options.get("s_aux")) is not None:
        sinks = sinks.float().view(-1, 1).expand(batch, heads, rows).reshape(batch, kv_heads, -1, 1)
        scores = torch.cat([scores, sinks], -1)
    weights = scores.softmax(-1)[..., : key.shape[2]]
    return (weights.to(value.dtype) @ value).reshape(batch, heads, rows, -1)


# Torch prefers cuDNN on an H100, and it builds a kernel for each new length: every document, every token.
torch.backends.cuda.enable_cudnn_sdp(False)
AttentionInterface.register(MASKED, masked_attention)
AttentionMaskInterface.register(MASKED, sdpa_mask)
AttentionInterface.register(PACKED, packed_attention)
AttentionMaskInterface.register(PACKED, lambda local_size=None, **_: local_size)
