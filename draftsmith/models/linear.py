"""A draft's weight matrices. Each declares its roles, so that nothing has to read them off its name."""

from enum import Flag, auto

from torch import Tensor, nn

from draftsmith.ops.backend import Backend
from draftsmith.ops.matmul import project


class Role(Flag):
    NONE = 0
    MUON = auto()  # a hidden matrix, which Muon updates. AdamW takes all other weights
    FP8 = auto()  # it may be multiplied in FP8
    ZERO_INIT = auto()  # it writes to the residual stream, so at zero its layer is the identity
    CONTEXT = auto()  # it makes the context, whose backward pass comes last
    RAW_INPUTS = auto()  # it reads the target's hidden states, whose channels differ hugely in size
    DRAFT_VOCABULARY = auto()  # it has a row for each token of the draft's vocabulary

    LAYER = MUON | FP8
    FEATURE_PROJECTION = MUON | CONTEXT | RAW_INPUTS


class Module(nn.Module):
    backend: Backend  # given by `Draft.set_backend`
    is_optional = False  # it starts by changing no logit, so a warm start's checkpoint may lack it


class Linear(nn.Linear, Module):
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


def matrices(model: nn.Module, role: Role = Role.NONE) -> dict[str, Tensor]:
    """The weights that have this role, by their names in the model."""
    return {
        f"{name}.weight": module.weight
        for name, module in model.named_modules()
        if isinstance(module, Linear) and role in module.role
    }
