"""A decoding cache that writes new keys in place, where transformers' own copies all the old ones."""

import copy
from typing import Any

from torch import Tensor
from transformers.cache_utils import CacheLayerMixin, DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

SPARE_POSITIONS = 32


class InPlaceLayer(DynamicLayer):
    """`keys` and `values` are views of the start of larger buffers."""

    def __init__(self, shows_spare: bool) -> None:
        super().__init__()
        self.shows_spare = shows_spare

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        end = self.get_seq_length() + query_length
        return _rounded_up(end) if self.shows_spare else end, 0

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        start = self.get_seq_length()
        end = start + keys.shape[2]
        if not self.is_initialized:
            self.lazy_initialization(keys, values)
            self.buffers = [new[:, :, :0] for new in (keys, values)]
        if end > self.buffers[0].shape[2]:
            self.buffers = [_enlarged(buffer, start, _rounded_up(end)) for buffer in self.buffers]
        self.buffers[0][:, :, start:end] = keys
        self.buffers[1][:, :, start:end] = values
        self.cut(end)
        shown = _rounded_up(end) if self.shows_spare else end
        return self.buffers[0][:, :, :shown], self.buffers[1][:, :, :shown]

    def cut(self, length: int) -> None:
        if self.is_initialized:
            self.keys, self.values = (buffer[:, :, :length] for buffer in self.buffers)

    def reorder_cache(self, rows: Tensor) -> None:
        if length := self.get_seq_length():
            for buffer in self.buffers:
                buffer[: len(rows), :, :length] = buffer[:, :, :length].index_select(0, rows)
            self.buffers = [buffer[: len(rows)] for buffer in self.buffers]
            self.cut(length)


def _rounded_up(positions: int) -> int:
    return positions + -positions % SPARE_POSITIONS


def _enlarged(buffer: Tensor, used: int, positions: int) -> Tensor:
    larger = buffer.new_zeros(*buffer.shape[:2], positions, buffer.shape[3])
    larger[:, :, :used] = buffer[:, :, :used]
    return larger


class KVCache(DynamicCache):
    """Sliding layers keep every key, so they can be cut back anywhere; the mask applies the window.

    With `shows_spare`, attention gets whole buffers: they are contiguous and seldom change shape, which
    a CPU's kernels need. Every pass must then have a padding mask, to hide the spare positions.
    """

    def __init__(self, config: Any, shows_spare: bool = False) -> None:
        super().__init__(config=config)
        plain = (DynamicLayer, DynamicSlidingWindowLayer)
        self.layers: list[Any] = [
            InPlaceLayer(shows_spare) if type(old) in plain else old for old in self.layers
        ]
        self.holds_keys = any(isinstance(layer, CacheLayerMixin) for layer in self.layers)

    @property
    def recurrent_layers(self) -> list[int]:
        """They fold the past into a state, from which no token can be taken out. A model may add layers."""
        return [
            index
            for index, layer in enumerate(self.layers)
            if not isinstance(layer, InPlaceLayer)
            and (isinstance(layer, CacheLayerMixin) or hasattr(layer, "recurrent_states"))
        ]

    def save_states(self) -> dict[int, Any]:
        return {index: copy.deepcopy(self.layers[index]) for index in self.recurrent_layers}

    def rewind(self, length: int, states: dict[int, Any]) -> None:
        """Go back to `length` positions. `states` must have been saved at that length."""
        for index, layer in enumerate(self.layers):
            if isinstance(layer, InPlaceLayer):
                layer.cut(length)
            elif index in states:
                self.layers[index] = states[index]
