"""A draft's weight matrices. Each declares its roles, so that nothing has to read them off its name."""

from enum import Flag, auto

import torch
from torch import Tensor, nn

from draftsmith.ops.backend import Backend
from draftsmith.ops.matmul import project, project_by_expert


class Role(Flag):
    NONE = 0
    MUON = auto()  # a hidden matrix, which Muon updates. AdamW takes all other weights
    FP8 = auto()  # it may be multiplied in FP8
    ZERO_INIT = auto()  # it writes to the residual stream, so at zero its layer is the identity
    CONTEXT = auto()  # it makes the context, whose backward pass comes last
    RAW_INPUTS = auto()  # it reads the target's hidden states, whose channels differ hugely in size
    DRAFT_VOCABULARY = auto()  # it has a row for each token of the draft's vocabulary
    EXPERTS = auto()  # it is a stack of matrices, [experts, outputs, inputs]

    LAYER = MUON | FP8
    FEATURE_PROJECTION = MUON | CONTEXT | RAW_INPUTS


class Module(nn.Module):
    backend: Backend  # given by `Draft.set_backend`
    is_optional = False  # it starts by changing no logit, so a warm start's checkpoint may lack it


class Linear(nn.Linear, Module):
    share = 1.0  # of its weights that a row meets

    def __init__(self, inputs: int, outputs: int, role: Role = Role.NONE, bias: bool = False) -> None:
        super().__init__(inputs, outputs, bias)
        self.role = role

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=0.5 * self.in_features**-0.5)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, inputs: Tensor) -> Tensor:
        (output,) = project(self.backend, inputs, [self.weight])
        return output if self.bias is None else output + self.bias


class ExpertLinear(Module):
    role = Role.MUON | Role.EXPERTS

    def __init__(self, experts: int, inputs: int, outputs: int, share: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(experts, outputs, inputs).normal_(std=0.5 * inputs**-0.5))
        self.share = share

    def forward(self, inputs: Tensor, ends: Tensor) -> Tensor:
        return project_by_expert(self.backend, inputs, self.weight, ends)


def matrices(model: nn.Module, role: Role = Role.NONE) -> dict[str, Tensor]:
    """The weights that have this role, by their names in the model."""
    return {f"{name}.weight": module.weight for name, module in _with_role(model, role).items()}


def weights_per_row(model: nn.Module, role: Role) -> int:
    """How many weights of this role a row is multiplied by."""
    return sum(round(module.share * module.weight.numel()) for module in _with_role(model, role).values())


def _with_role(model: nn.Module, role: Role) -> dict[str, Linear | ExpertLinear]:
    return {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, Linear | ExpertLinear) and role in module.role
    }
