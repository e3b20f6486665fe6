"""The parts of a decoder layer that every draft shares. States are [rows, width]."""

import torch.nn.functional as F
from torch import Tensor, nn

from draftsmith.models.config import DraftConfig
from draftsmith.models.linear import Linear, Module, Role
from draftsmith.models.rotary import rotate
from draftsmith.ops.attention import QueryRanges, attend
from draftsmith.ops.device import upcast
from draftsmith.ops.matmul import ALL, project


def _rms_norm(states: Tensor, weight: Tensor, eps: float, is_centred: bool) -> Tensor:
    wide, gain = upcast(states), upcast(weight) + 1 if is_centred else weight
    return (wide * (wide.square().mean(-1, keepdim=True) + eps).rsqrt() * gain).to(weight.dtype)


def _add_and_norm(
    states: Tensor, update: Tensor, weight: Tensor, eps: float, is_centred: bool
) -> tuple[Tensor, Tensor]:
    states = states + update
    return states, _rms_norm(states, weight, eps, is_centred)


def _norm_of_sum(states: Tensor, update: Tensor, weight: Tensor, eps: float, is_centred: bool) -> Tensor:
    return _rms_norm(states + update, weight, eps, is_centred)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


def _make_heads(
    projected: dict[str, Tensor],
    addends: dict[str, Tensor],
    q_norm: Tensor | None,
    k_norm: Tensor | None,
    eps: float,
    is_centred: bool,
    rotation: Tensor,
    interleaved: bool,
) -> tuple[Tensor, ...]:
    result = []
    for name, heads in projected.items():
        if name in addends:
            heads = heads + addends[name].view_as(heads)
        norm = {"q": q_norm, "k": k_norm}.get(name)
        if norm is not None:
            heads = _rms_norm(heads, norm, eps, is_centred)
        result.append(heads if name == "v" else rotate(heads, rotation, interleaved))
    return tuple(result)


class RMSNorm(nn.RMSNorm, Module):
    eps: float

    def __init__(self, size: int, eps: float, is_centred: bool = False) -> None:
        """If centred, the gain is 1 plus the weight."""
        super().__init__(size, eps)
        self.is_centred = is_centred
        if is_centred:
            nn.init.zeros_(self.weight)

    def forward(self, states: Tensor) -> Tensor:
        return self.backend.fused(_rms_norm, states, self.weight, self.eps, self.is_centred)

    def of_sum(self, states: Tensor, update: Tensor) -> Tensor:
        return self.backend.fused(_norm_of_sum, states, update, self.weight, self.eps, self.is_centred)

    def after_adding(self, states: Tensor, update: Tensor | None) -> tuple[Tensor, Tensor]:
        """The residual stream with a sublayer's update, and its norm."""
        if update is None:
            return states, self(states)
        return self.backend.fused(_add_and_norm, states, update, self.weight, self.eps, self.is_centred)


def norm_of(config: DraftConfig, size: int) -> RMSNorm:
    return RMSNorm(size, config.norm_eps, config.has_centred_norms)


class MLP(Module):
    def __init__(self, config: DraftConfig) -> None:
        super().__init__()
        self.gate_proj = Linear(config.hidden_size, config.intermediate_size, Role.LAYER)
        self.up_proj = Linear(config.hidden_size, config.intermediate_size, Role.LAYER)
        self.down_proj = Linear(config.intermediate_size, config.hidden_size, Role.LAYER | Role.ZERO_INIT)

    def forward(self, states: Tensor) -> Tensor:
        gate, up = project(self.backend, states, [self.gate_proj.weight, self.up_proj.weight])
        return self.down_proj(self.backend.fused(swiglu, gate, up))


class Attention(Module):
    def __init__(self, config: DraftConfig, inputs: int) -> None:
        super().__init__()
        self.config = config
        queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim
        self.q_proj = Linear(inputs, queries, Role.LAYER, config.attention_bias)
        self.k_proj = Linear(inputs, keys, Role.LAYER | Role.CONTEXT, config.attention_bias)
        self.v_proj = Linear(inputs, keys, Role.LAYER | Role.CONTEXT, config.attention_bias)
        self.o_proj = Linear(queries, config.hidden_size, Role.LAYER | Role.ZERO_INIT, config.attention_bias)
        self.q_norm = norm_of(config, config.head_dim) if config.qk_norm else None
        self.k_norm = norm_of(config, config.head_dim) if config.qk_norm else None

    def project(self, states: Tensor, names: str, columns: slice = ALL) -> dict[str, Tensor]:
        """Those of q, k and v that `names` lists, from some of the input columns, with no bias yet."""
        weights = [getattr(self, f"{name}_proj").weight for name in names]
        return dict(zip(names, project(self.backend, states, weights, columns), strict=True))

    def heads(
        self, projected: dict[str, Tensor], rotation: Tensor, addends: dict[str, Tensor] | None = None
    ) -> dict[str, Tensor]:
        """Each as [rows, heads, head_dim], ready to attend. `addends` come from other input columns."""
        config, heads = self.config, {}
        for name, flat in projected.items():
            bias = getattr(self, f"{name}_proj").bias
            heads[name] = (flat if bias is None else flat + bias).unflatten(-1, (-1, config.head_dim))
        changing = {name: each for name, each in heads.items() if addends or name != "v"}
        norms = [
            norm.weight if norm and name in heads else None
            for name, norm in (("q", self.q_norm), ("k", self.k_norm))
        ]
        changed = self.backend.fused(
            _make_heads,
            changing,
            addends or {},
            *norms,
            config.norm_eps,
            config.has_centred_norms,
            rotation,
            config.interleaved_rope,
        )
        return heads | dict(zip(changing, changed, strict=True))

    def forward(
        self,
        queries: Tensor,
        context: tuple[Tensor, Tensor],
        ranges: QueryRanges,
        window: int | None,
        offsets: range,
        private: tuple[Tensor, Tensor] | None = None,
        causal: bool = False,
    ) -> Tensor:
        """See `ops.attention.attend`."""
        return self.o_proj(attend(self.backend, queries, context, ranges, window, offsets, private, causal))


class DecoderLayer(nn.Module):
    def __init__(self, config: DraftConfig, attention_inputs: int) -> None:
        super().__init__()
        self.input_layernorm = norm_of(config, config.hidden_size)
        self.self_attn = Attention(config, attention_inputs)
        self.post_attention_layernorm = norm_of(config, config.hidden_size)
        self.mlp = MLP(config)
