"""Float32 master weights and moments, sharded by rows over the ranks, behind whole working weights."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from draftsmith.distributed.reducer import Reducer
from draftsmith.distributed.world import World
from draftsmith.models.linear import Role, matrices
from draftsmith.ops.matmul import gradient_buffer
from draftsmith.recipe.schema import TrainSection

BETAS, WSD_DECAY_SHARE = (0.9, 0.95), 0.2
MAX_INPUT_SCALE = 100
GAIN_LR = 3  # with Muon, the norms' weights learn faster: they are far larger than a matrix's entries


def learning_rate(step: int, steps: int, section: TrainSection) -> float:
    """For the update that follows `step` finished ones. Never zero, so no step is wasted."""
    peak = section.lr or 0.0
    warmup = math.ceil(section.warmup * steps)
    if step < warmup:
        return peak * (step + 1) / warmup
    left = (steps - step) / (steps - warmup)
    if section.lr_decay == "cosine":
        return peak * math.sin(left * math.pi / 2) ** 2
    if section.lr_decay == "linear":
        return peak * left
    return peak * min(1.0, (steps - step) / (WSD_DECAY_SHARE * steps))


def muon_momentum(updates: Tensor) -> Tensor:
    """From 0.8 to 0.95 over 750 updates, since early gradients go stale within a few."""
    return (1 - 1 / (5 + updates / 50)).clamp(max=0.95)


class Optimizer:
    """Takes its masters from the model as it stands, then casts the model to `dtype`."""

    def __init__(self, model: nn.Module, dtype: torch.dtype, section: TrainSection, world: World) -> None:
        self.section, self.shards, self.is_first = section, world.shards, world.is_first
        self.weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        self.masters = {
            name: self.shards.own(weight.detach()).clone() for name, weight in self.weights.items()
        }
        model.to(dtype)
        for name, master in self.masters.items():
            master.grad = self.shards.own(gradient_buffer(self.weights[name]))
        self.reducer = _make_reducer(model, world)
        hidden, self._raw_inputs = matrices(model, Role.MUON), matrices(model, Role.RAW_INPUTS)
        self._experts = matrices(model, Role.EXPERTS)
        self.momenta = {
            name: torch.zeros_like(master)
            for name, master in self.masters.items()
            if section.optimizer == "muon" and name in hidden
        }
        self._adam_names = [name for name in self.masters if name not in self.momenta]
        rest = [self.masters[name] for name in self._adam_names]
        is_table = {name: self.masters[name].dim() == 2 or name in hidden for name in self._adam_names}
        decayed = [self.masters[name] for name in is_table if is_table[name]]
        gains = [self.masters[name] for name in is_table if not is_table[name]]
        groups: Any = [{"params": decayed}, {"params": gains, "weight_decay": 0.0}]
        self.adam: Any = torch.optim.AdamW(groups, betas=BETAS, weight_decay=section.weight_decay, fused=True)
        for master in rest:
            moments = {key: torch.zeros_like(master) for key in ("exp_avg", "exp_avg_sq")}
            self.adam.state[master] = moments | {"step": master.new_zeros(())}

    @torch.no_grad()
    def step(self, weight: Tensor, lr: float) -> Tensor:
        """Divide the reduced gradients by all ranks' `weight`, clip and update, all on the device.
        Returns the gradient's norm; if that is not finite, nothing has changed."""
        gradients = [gradient_buffer(each) for each in self.weights.values()]
        norms = torch._foreach_norm([self.shards.own(gradient) for gradient in gradients])
        squares = torch.stack(norms).square().sum()
        weight = weight.to(squares)
        norm = self.shards.all_reduce(squares).sqrt() / weight
        divisor, is_finite = weight * (norm / self.section.clip).clamp(min=1), norm.isfinite()
        self.adam.grad_scale, self.adam.found_inf = divisor, (~is_finite).float()
        tables, gains = self.adam.param_groups
        tables["lr"], gains["lr"] = lr, lr * (GAIN_LR if self.momenta else 1)
        self.adam.step()
        self._step_muon(divisor, is_finite, lr)
        torch._foreach_zero_(gradients)
        self.publish()
        return norm

    def _step_muon(self, divisor: Tensor, is_finite: Tensor, lr: float) -> None:
        """Orthogonalising needs a whole matrix, so the ranks take one each in turn."""
        beta = muon_momentum(self.adam.state[self.masters[self._adam_names[0]]]["step"])
        names = sorted(self.momenta, key=lambda name: self.weights[name].numel())
        for name in self._experts if self.momenta else ():
            names.remove(name)
            self._step_experts(name, divisor, is_finite, beta, lr)
        for first in range(0, len(names), self.shards.size):
            turn = names[first : first + self.shards.size]
            for name in turn:  # the working weight is free to hold the update until `publish`
                momentum, weight = self.momenta[name], self.weights[name]
                gradient = self.shards.own(gradient_buffer(weight))
                gradient = torch.where(is_finite, gradient / divisor, momentum)
                momentum.lerp_(gradient, 1 - beta)
                self.shards.own(weight).copy_(gradient.lerp_(momentum, beta))
                self.shards.all_gather(weight)
            for name in turn[self.shards.rank : self.shards.rank + 1]:
                shape_update = orthogonalise_for_uneven_inputs if name in self._raw_inputs else orthogonalise
                self.weights[name].copy_(shape_update(self.weights[name]))
            for owner, name in enumerate(turn):
                master, update = self.masters[name], self.weights[name]
                self.shards.broadcast(update, owner)
                master.mul_(1 - lr * self.section.weight_decay * is_finite)
                master.addcmul_(self.shards.own(update), is_finite, value=-_muon_rate(lr, update))

    def _step_experts(self, name: str, divisor: Tensor, is_finite: Tensor, beta: Tensor, lr: float) -> None:
        """A rank holds whole experts, so it orthogonalises its own. One that no row reached stays as it is:
        Muon would make a step of full size out of its fading momentum."""
        master, momentum, weight = self.masters[name], self.momenta[name], self.weights[name]
        if not len(master):
            return
        gradient = self.shards.own(gradient_buffer(weight))
        is_used = gradient.any(dim=(1, 2), keepdim=True) & is_finite
        torch.where(is_used, gradient.div_(divisor), momentum, out=gradient)
        momentum.lerp_(gradient, 1 - beta)
        update = orthogonalise(self.shards.own(weight).copy_(gradient.lerp_(momentum, beta)))
        master.mul_(1 - lr * self.section.weight_decay * is_used)
        master.addcmul_(update, is_used, value=-_muon_rate(lr, update))

    @torch.no_grad()
    def publish(self) -> None:
        """Copies the masters to the working weights, on every rank."""
        for name, weight in self.weights.items():
            self.shards.own(weight).copy_(self.masters[name])
            self.shards.all_gather(weight)

    def whole_masters(self) -> dict[str, Tensor]:
        """On the first rank's CPU. Every rank must call it."""
        whole = {}
        for name, weight in self.weights.items():
            tensor = self.masters[name].new_empty(weight.shape)
            self.shards.own(tensor).copy_(self.masters[name])
            self.shards.all_gather(tensor)
            if self.is_first:
                whole[name] = tensor.cpu()
        return whole

    def state(self) -> dict[str, Tensor]:
        """The live tensors, as `weight name/kind`. Each holds this rank's rows of its weight, or a scalar."""
        state = {f"{name}/master": master for name, master in self.masters.items()}
        state |= {f"{name}/momentum": momentum for name, momentum in self.momenta.items()}
        for name in self._adam_names:
            moments = self.adam.state[self.masters[name]]
            state |= {f"{name}/{kind}": tensor for kind, tensor in moments.items()}
        return state

    def own_rows(self, key: str) -> slice:
        return self.shards.own_rows(len(self.weights[key.partition("/")[0]]))


def _muon_rate(lr: float, update: Tensor) -> float:
    """It gives AdamW's usual size of step, so one lr serves both."""
    return lr * 0.2 * max(update.shape[-2:]) ** 0.5


def _make_reducer(model: nn.Module, world: World) -> Reducer:
    """The last matrices of the model come first, and those that make the context after all the others."""
    context = matrices(model, Role.CONTEXT)
    in_order = sorted(matrices(model).items(), key=lambda item: item[0] not in context)[::-1]
    watched = dict.fromkeys(weight for _, weight in in_order if weight.requires_grad)
    others: list[Tensor] = [each for each in model.parameters() if each.requires_grad and each not in watched]
    return Reducer(list(watched), others, world)


def orthogonalise_for_uneven_inputs(gradient: Tensor) -> Tensor:
    """The update that Muon would make if all inputs were of one size. A target's layers and channels differ
    by orders of magnitude, and a column's gradient is as large as its input."""
    sizes = gradient.norm(dim=0).float()
    scales = (sizes.square().mean().sqrt() / sizes.clamp(min=1e-20)).clamp(max=MAX_INPUT_SCALE).to(gradient)
    return orthogonalise(gradient * scales) * scales


def orthogonalise(matrix: Tensor) -> Tensor:
    """Five Newton-Schulz steps take every singular value to about 1, in a matrix or in each of a stack."""
    is_tall, add_product = (
        matrix.shape[-2] > matrix.shape[-1],
        torch.addmm if matrix.dim() == 2 else torch.baddbmm,
    )
    wide = matrix.mT if is_tall else matrix
    wide = wide / wide.norm(dim=(-2, -1), keepdim=True).clamp(min=1e-20)
    for _ in range(5):
        gram = wide @ wide.mT
        wide = add_product(wide, add_product(gram, gram, gram, beta=-4.775, alpha=2.0315), wide, beta=3.4445)
    return wide.mT if is_tall else wide
