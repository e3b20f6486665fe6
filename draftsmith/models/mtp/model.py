"""MTP: one decoder layer of the target's kind, run once per draft token on a token and the last state.

Context row i joins the target's final state at i with token i + 1. Step 0 of the round at anchor a is row
a - 1 itself. Step k reads token a + k at position a - 1 + k, and sees the context before a and its own
steps 1 to k.
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from draftsmith.models.draft import Context, Draft, Draw, append_keys, append_private
from draftsmith.models.layers import MLP, Attention, RMSNorm, norm_of
from draftsmith.models.linear import Linear, Role
from draftsmith.models.mtp.config import MtpConfig
from draftsmith.models.mtp.experts import MixtureOfExperts
from draftsmith.ops.attention import QueryRanges, attend
from draftsmith.ops.device import upcast
from draftsmith.ops.matmul import project
from draftsmith.target.teacher import Teacher


def _gated(attended: Tensor, gate: Tensor) -> Tensor:
    return (upcast(gate).sigmoid() * attended).to(attended.dtype)


class Layer(nn.Module):
    def __init__(self, config: MtpConfig) -> None:
        super().__init__()
        self.config, width, queries = config, config.hidden_size, config.heads * config.head_dim
        self.input_layernorm = norm_of(config, width)
        self.self_attn = Attention(config, width)
        self.self_attn.o_proj.register_parameter("bias", None)
        if config.family.is_qwen:
            self.self_attn.q_proj = Linear(width, 2 * queries, Role.LAYER)
        self.post_attention_layernorm = norm_of(config, width)
        self.mlp = MixtureOfExperts(config, config.routing) if config.routing else MLP(config)

    def read(self, state: Tensor, names: str, rotation: Tensor) -> tuple[dict[str, Tensor], Tensor | None]:
        """The heads named, and any gate on attention's output."""
        projected, gate = self.self_attn.project(self.input_layernorm(state), names), None
        if self.config.family.is_qwen and "q" in names:  # each head's query is followed by its gate
            halves = projected["q"].unflatten(1, (self.config.heads, 2, -1)).unbind(2)
            projected["q"], gate = (half.flatten(1) for half in halves)
        return self.self_attn.heads(projected, rotation), gate

    def finish(self, state: Tensor, attended: Tensor, gate: Tensor | None, norm: RMSNorm) -> Tensor:
        if gate is not None:
            attended = self.self_attn.backend.fused(_gated, attended, gate)
        state, normed = self.post_attention_layernorm.after_adding(state, self.self_attn.o_proj(attended))
        return norm.of_sum(state, self.mlp(normed))


class Mtp(Draft):
    config_class = MtpConfig
    config: MtpConfig

    def __init__(self, config: MtpConfig, teacher: Teacher) -> None:
        super().__init__(config, teacher)
        self.pre_fc_norm_embedding = norm_of(config, config.hidden_size)
        self.pre_fc_norm_hidden = norm_of(config, config.hidden_size)
        self.fc = Linear(2 * config.hidden_size, config.hidden_size, Role.MUON | Role.CONTEXT)
        self.stack = [Layer(config)]
        self.layers = nn.ModuleList(self.stack)

    def encode(self, aux: Tensor, next_tokens: Tensor, ranges: QueryRanges, past: Context | None) -> Context:
        token_share, positions = self._token_share(next_tokens), ranges.positions - 1
        if not self.config.family.is_qwen:  # vLLM gives GLM's head no token at position 0
            token_share = token_share * (positions > 0)[:, None]
        state = self._join(token_share, aux)
        heads, _ = self.stack[0].read(state, "kv", self.rotary(positions))
        states = torch.cat([past.states[0], state]) if past else state
        return Context([append_keys(past, 0, heads, ranges)], [states])

    def hidden(self, context: Context, ranges: QueryRanges, tokens: Tensor, row_of: Tensor) -> Tensor:
        shares = self._token_share(tokens)
        steps = self._unroll(context, ranges, lambda step: shares.index_select(0, row_of[:, step]))
        return torch.stack(list(steps), dim=1)

    def propose(self, context: Context, anchor: Tensor, draw: Draw, min_confidence: float = 0.0) -> Tensor:
        tokens = [anchor]
        steps = self._unroll(
            context, self.next_range(context), lambda at: self._token_share(tokens[at][None])
        )
        for hidden in steps:
            tokens.append(draw(self.over_target_ids(self.head(hidden)[0])))
        return torch.stack(tokens[1:])

    def _token_share(self, tokens: Tensor) -> Tensor:
        """The embedding's share of `fc`, which is the same in every round that reads the token."""
        normed = self.pre_fc_norm_embedding(self.embed(tokens))
        return project(self.backend, normed, [self.fc.weight], slice(self.config.hidden_size))[0]

    def _join(self, token_share: Tensor, hidden: Tensor) -> Tensor:
        normed, columns = self.pre_fc_norm_hidden(hidden), slice(self.config.hidden_size, None)
        return token_share + project(self.backend, normed, [self.fc.weight], columns)[0]

    def _unroll(
        self, context: Context, ranges: QueryRanges, share_at: Callable[[int], Tensor]
    ) -> Iterator[Tensor]:
        layer, private = self.stack[0], None
        state = context.states[0].index_select(0, ranges.last_rows)
        for step in range(self.config.depth):
            # Step 0's key and value are in the context.
            heads, gate = layer.read(state, "qkv" if step else "q", self.rotary(ranges.positions + step - 1))
            private = append_private(private, heads) if step else None
            offsets = range(step - 1, step)
            attended = attend(self.backend, heads["q"], context.layers[0], ranges, None, offsets, private)
            hidden = layer.finish(state, attended, gate, self.norm)
            yield hidden
            if step + 1 < self.config.depth:
                state = self._join(share_at(step + 1), hidden)
