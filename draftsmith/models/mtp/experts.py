"""A mixture of experts beside a shared one. Rows are sorted by expert on the device."""

from collections.abc import Callable
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from draftsmith.models.layers import MLP, swiglu
from draftsmith.models.linear import ExpertLinear, Linear, Module
from draftsmith.models.mtp.config import MtpConfig
from draftsmith.models.mtp.families import Routing
from draftsmith.ops.device import upcast


def _mix(routed: Tensor, shares: Tensor, shared: Tensor, shared_gate: Tensor | None) -> Tensor:
    """`routed` is [rows, chosen experts, width]."""
    always = upcast(shared) if shared_gate is None else upcast(shared_gate).sigmoid() * shared
    return ((routed * shares[..., None]).sum(1) + always).to(shared.dtype)


class SoftmaxRouter(nn.Linear):
    def __init__(self, width: int, routing: Routing) -> None:
        super().__init__(width, routing.experts, bias=False)
        self.routing = routing

    def choose(self, states: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's experts and their shares, [rows, chosen experts]."""
        scores, ranking = self.score(F.linear(upcast(states), upcast(self.weight)))
        chosen = ranking.detach().topk(self.routing.chosen, sorted=False).indices
        shares = scores.gather(1, chosen)
        if self.routing.renormalise:
            shares = shares / (shares.sum(1, keepdim=True) + 1e-20)
        return chosen, shares * self.routing.scale

    def score(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """What weighs the experts, and what ranks them."""
        return logits.softmax(-1), logits


class SigmoidRouter(SoftmaxRouter):
    e_score_correction_bias: Tensor  # not trained

    def __init__(self, width: int, routing: Routing) -> None:
        super().__init__(width, routing)
        self.register_buffer("e_score_correction_bias", torch.zeros(routing.experts))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Casting leaves the bias in float32, as the engines hold it. Rounded, it picks other experts."""
        bias = self.e_score_correction_bias
        super()._apply(fn, recurse)
        self.e_score_correction_bias = bias.to(self.weight.device)
        return self

    def score(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        scores, routing = logits.sigmoid(), self.routing
        ranking = scores.detach() + self.e_score_correction_bias
        if routing.kept_groups < routing.groups:
            grouped = ranking.unflatten(1, (routing.groups, -1))
            worst = grouped.topk(2).values.sum(-1).topk(routing.groups - routing.kept_groups, largest=False)
            dropped = worst.indices[..., None].expand(-1, -1, grouped.shape[-1])
            ranking = grouped.scatter(1, dropped, -torch.inf).flatten(1)
        return scores, ranking


class Experts(Module):
    def __init__(self, width: int, routing: Routing) -> None:
        super().__init__()
        share = routing.chosen / routing.experts
        self.gate_proj = ExpertLinear(routing.experts, width, routing.size, share)
        self.up_proj = ExpertLinear(routing.experts, width, routing.size, share)
        self.down_proj = ExpertLinear(routing.experts, routing.size, width, share)

    def forward(self, states: Tensor, chosen: Tensor) -> Tensor:
        """[rows, chosen experts, width]"""
        experts, order = chosen.flatten().sort(stable=True)
        numbers = torch.arange(len(self.gate_proj.weight), device=states.device)
        ends = torch.searchsorted(experts, numbers, right=True).int()
        # Repeating first makes the selection a permutation, so its gradient needs no sums in 16 bits.
        rows = states[:, None].expand(-1, chosen.shape[1], -1).flatten(0, 1).index_select(0, order)
        inner = self.backend.fused(swiglu, self.gate_proj(rows, ends), self.up_proj(rows, ends))
        return self.down_proj(inner, ends).index_select(0, order.argsort()).unflatten(0, chosen.shape)


class MixtureOfExperts(Module):
    def __init__(self, config: MtpConfig, routing: Routing) -> None:
        super().__init__()
        is_qwen = config.family.is_qwen
        self.gate = (SoftmaxRouter if is_qwen else SigmoidRouter)(config.hidden_size, routing)
        self.experts = Experts(config.hidden_size, routing)
        self.shared_expert = MLP(config)
        self.shared_expert_gate = Linear(config.hidden_size, 1) if is_qwen else None

    def forward(self, states: Tensor) -> Tensor:
        chosen, shares = self.gate.choose(states)
        gate = self.shared_expert_gate(states) if self.shared_expert_gate else None
        return self.backend.fused(
            _mix, self.experts(states, chosen), shares, self.shared_expert(states), gate
        )
