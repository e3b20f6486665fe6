"""What rules out packing, padding or our attention, yet shows only on inputs longer than any probe."""

from typing import Any

from torch import nn

from draftsmith.target.info import TargetInfo


def has_indexer(decoder: nn.Module) -> bool:
    """Sparse attention picks its keys by their place in the row. Of a short input it picks them all."""
    return any(name.rpartition(".")[2] == "indexer" for name, _ in decoder.named_modules())


def shareable_length(info: TargetInfo, decoder: nn.Module) -> int:
    """Up to this many positions, what a sequence gives does not depend on where in a batch it lies."""
    if has_indexer(decoder):
        return 0
    limits = [info.max_positions]
    if info.setting("attn_temperature_tuning"):  # it counts rows, and ignores the positions given
        limits.append(info.setting("floor_scale") - 1)
    rope: dict[str, Any] = info.setting("rope_parameters", {})
    # The longest sequence of a pass chooses the frequencies of all.
    if rope.get("short_factor") != rope.get("long_factor"):
        limits.append(rope.get("original_max_position_embeddings", 0))
    return min(limits)


def may_pack(info: TargetInfo, decoder: nn.Module) -> bool:
    """Chunked attention would be run as a sliding window, from which no short probe could tell it."""
    return not info.setting("attention_chunk_size") and shareable_length(info, decoder) >= info.max_positions
