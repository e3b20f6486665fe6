"""DFlash: a stack of layers fills a block of slots in one pass.

Slot j of the block at anchor a stands at position a + j. Slot 0 holds the anchor's token and the rest
hold the mask token. The last `depth` slots predict: all of them if `sample_from_anchor`, else all but
the anchor's. Every layer reads the same projected context, strictly before the anchor.
"""

import math
from collections.abc import Callable
from typing import ClassVar

import torch
from torch import Tensor, nn

from draftsmith.models.config import DraftConfig
from draftsmith.models.draft import Context, Defaults, Draft, Draw, append_keys
from draftsmith.models.layers import DecoderLayer, RMSNorm
from draftsmith.models.linear import Linear
from draftsmith.ops.attention import QueryRanges, attend
from draftsmith.target.teacher import Teacher
from draftsmith.train.micro_batch import Tile


class BlockLayer(DecoderLayer):
    def __init__(self, config: DraftConfig) -> None:
        super().__init__(config, config.hidden_size)

    def forward(self, states: Tensor, attention: Callable[[Tensor], Tensor], slots: int) -> Tensor:
        states = states + attention(self.input_layernorm(states))
        return states + self.mlp(self.post_attention_layernorm(states))


class DFlash(Draft):
    defaults = Defaults(
        depth=15,
        layers=5,
        terms={"kl": 1.0},
        weighting="dpace",
        decay=math.exp(-1 / 7),
        options=frozenset({"sample_from_anchor", "mask_token_id"}),
        anchors=512,
        config={"qk_norm": True},
    )
    layer_class: ClassVar[type[BlockLayer]] = BlockLayer

    def __init__(self, config: DraftConfig, teacher: Teacher) -> None:
        super().__init__(config, teacher)
        self.fc = Linear(len(config.aux_layers) * config.target_hidden_size, config.hidden_size)
        self.hidden_norm = RMSNorm(config.hidden_size, config.norm_eps)
        self.stack = [self.layer_class(config) for _ in config.windows]
        self.layers = nn.ModuleList(self.stack)
        if config.own_mask_embedding:
            self.mask_embedding = nn.Parameter(torch.zeros(config.hidden_size), requires_grad=False)

    def encode(self, aux: Tensor, next_tokens: Tensor, places: QueryRanges, past: Context | None) -> Context:
        states, rotation = self.hidden_norm(self.fc(aux)), self.rotary(places.positions - 1)
        heads = [
            layer.self_attn.heads(layer.self_attn.project(states, "kv"), rotation) for layer in self.stack
        ]
        return Context([append_keys(past, index, each, places) for index, each in enumerate(heads)], [])

    def hidden(self, context: Context, tile: Tile) -> Tensor:
        return self._fill_blocks(context, tile.places, tile.tokens[tile.row_of[:, 0]])

    def propose(self, context: Context, anchor: Tensor, draw: Draw, min_confidence: float = 0.0) -> Tensor:
        hidden = self._fill_blocks(context, self._next_place(context), anchor.view(1))[0]
        tokens = self._draw_block(hidden, anchor, draw, min_confidence)
        return torch.stack(tokens) if tokens else anchor.new_empty(0)

    def _draw_block(self, hidden: Tensor, anchor: Tensor, draw: Draw, min_confidence: float) -> list[Tensor]:
        return [draw(logits) for logits in self._over_target_ids(self.head(hidden))]

    def _fill_blocks(self, context: Context, places: QueryRanges, anchor_tokens: Tensor) -> Tensor:
        config, slots = self.config, self.config.slots
        assert config.mask_token_id is not None
        tokens = anchor_tokens.new_full((len(anchor_tokens), slots), config.mask_token_id)
        tokens[:, 0] = anchor_tokens
        states = self.embed(tokens.flatten())
        if config.own_mask_embedding:
            states = torch.where(tokens.view(-1, 1) == config.mask_token_id, self.mask_embedding, states)
        rotation = self.rotary(
            (places.positions[:, None] + torch.arange(slots, device=tokens.device)).flatten()
        )

        def attention_of(index: int) -> Callable[[Tensor], Tensor]:
            weights, window = self.stack[index].self_attn, config.windows[index]
            causal = window is not None if config.causal is None else config.causal

            def attention(normed: Tensor) -> Tensor:
                heads = weights.heads(weights.project(normed, "qkv"), rotation)
                block = (heads["k"].unflatten(0, (-1, slots)), heads["v"].unflatten(0, (-1, slots)))
                kernel = places.kernel(window, range(slots))
                return weights.o_proj(attend(heads["q"], context.layers[index], kernel, block, causal))

            return attention

        for index, layer in enumerate(self.stack):
            states = layer(states, attention_of(index), slots)
        return self.norm(states.unflatten(0, (-1, slots))[:, -config.depth :])
