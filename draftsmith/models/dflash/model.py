"""DFlash: a stack of layers fills a block of slots in one pass.

Slot j of the block at anchor a stands at position a + j. Slot 0 holds the anchor's token and the rest
hold the mask token. The last `depth` slots predict: all of them if `sample_from_anchor`, else all but
the anchor's. Every layer reads the same projected context, strictly before the anchor.
"""

from collections.abc import Callable
from typing import ClassVar

import torch
from torch import Tensor, nn

from draftsmith.models.dflash.config import DFlashConfig
from draftsmith.models.draft import Context, Draft, Draw, append_keys
from draftsmith.models.layers import DecoderLayer, RMSNorm
from draftsmith.models.linear import Linear, Role
from draftsmith.ops.attention import QueryRanges
from draftsmith.target.teacher import Teacher


class BlockLayer(DecoderLayer):
    def __init__(self, config: DFlashConfig) -> None:
        super().__init__(config, config.hidden_size)

    def forward(
        self, states: Tensor, update: Tensor | None, attention: Callable[[Tensor], Tensor], slots: int
    ) -> tuple[Tensor, Tensor]:
        """Takes and gives the residual stream with an update that the next norm is to add."""
        states, normed = self.input_layernorm.after_adding(states, update)
        states, normed = self.post_attention_layernorm.after_adding(states, attention(normed))
        return states, self.mlp(normed)


class DFlash(Draft):
    config_class = DFlashConfig
    config: DFlashConfig
    layer_class: ClassVar[type[BlockLayer]] = BlockLayer

    def __init__(self, config: DFlashConfig, teacher: Teacher) -> None:
        super().__init__(config, teacher)
        joined = len(config.aux_layers) * config.target_hidden_size
        self.fc = Linear(joined, config.hidden_size, Role.FEATURE_PROJECTION)
        self.hidden_norm = RMSNorm(config.hidden_size, config.norm_eps)
        self.stack = [self.layer_class(config) for _ in config.windows]
        self.layers = nn.ModuleList(self.stack)
        if config.own_mask_embedding:
            self.mask_embedding = nn.Parameter(torch.zeros(config.hidden_size), requires_grad=False)

    def encode(self, aux: Tensor, next_tokens: Tensor, ranges: QueryRanges, past: Context | None) -> Context:
        states, rotation = self.hidden_norm(self.fc(aux)), self.rotary(ranges.positions - 1)
        attentions = [layer.self_attn for layer in self.stack]
        heads = [attention.heads(attention.project(states, "kv"), rotation) for attention in attentions]
        return Context([append_keys(past, index, each, ranges) for index, each in enumerate(heads)], [])

    def hidden(self, context: Context, ranges: QueryRanges, tokens: Tensor, row_of: Tensor) -> Tensor:
        return self._fill_blocks(context, ranges, tokens[row_of[:, 0]])

    def propose(self, context: Context, anchor: Tensor, draw: Draw, min_confidence: float = 0.0) -> Tensor:
        hidden = self._fill_blocks(context, self.next_range(context), anchor.view(1))[0]
        tokens = self._draw_block(hidden, anchor, draw, min_confidence)
        return torch.stack(tokens) if tokens else anchor.new_empty(0)

    def _draw_block(self, hidden: Tensor, anchor: Tensor, draw: Draw, min_confidence: float) -> list[Tensor]:
        return [draw(logits) for logits in self.over_target_ids(self.head(hidden))]

    def _fill_blocks(self, context: Context, ranges: QueryRanges, anchor_tokens: Tensor) -> Tensor:
        config, slots = self.config, self.config.slots
        assert config.mask_token_id is not None
        tokens = anchor_tokens.new_full((len(anchor_tokens), slots), config.mask_token_id)
        tokens[:, 0] = anchor_tokens
        states = self.embed(tokens.flatten())
        if config.own_mask_embedding:
            states = torch.where(tokens.view(-1, 1) == config.mask_token_id, self.mask_embedding, states)
        positions = ranges.positions[:, None] + torch.arange(slots, device=tokens.device)
        rotation = self.rotary(positions.flatten())

        def attention_of(index: int) -> Callable[[Tensor], Tensor]:
            self_attn, window = self.stack[index].self_attn, config.windows[index]
            causal = window is not None if config.causal is None else config.causal

            def attention(normed: Tensor) -> Tensor:
                heads = self_attn.heads(self_attn.project(normed, "qkv"), rotation)
                block = (heads["k"].unflatten(0, (-1, slots)), heads["v"].unflatten(0, (-1, slots)))
                return self_attn(
                    heads["q"], context.layers[index], ranges, window, range(slots), block, causal
                )

            return attention

        states, update = self.stack[0](states, None, attention_of(0), slots)
        for index, layer in enumerate(self.stack[1:], 1):
            states, update = layer(states, update, attention_of(index), slots)
        return self.norm.of_sum(states, update).unflatten(0, (-1, slots))[:, -config.depth :]
