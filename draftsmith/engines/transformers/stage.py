"""One rank's part of a target that transformers has split by tensor, expert and pipeline parallelism."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, Literal

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers.distributed import DistributedConfig, mixin

from draftsmith.errors import UserError
from draftsmith.ops.device import default_device, take_rows
from draftsmith.recipe.schema import EngineSection, TargetSection
from draftsmith.target.aux_states import layer_input, tapping
from draftsmith.target.info import CaptureSpec, TargetInfo, find_decoder
from draftsmith.target.model import Target, load_model
from draftsmith.target.prefill import Prefill
from draftsmith.token_tree import TokenTree, lay_out
from draftsmith.transport.writer import RecordWriter, Ticket, first_wanted_row


class _StandInEmbedding(nn.Embedding):
    """Lets a later stage run by itself, to learn whether its layers can be packed."""

    def forward(self, tokens: Tensor) -> Tensor:
        return super().forward(tokens % self.num_embeddings)


class _Part(Target):
    """The layers of other stages are identities. There is no teacher, since the head may be elsewhere."""

    def __init__(self, info: TargetInfo, model: Any, is_first: bool) -> None:
        self.info, self.device = info, default_device()
        self.model = model.eval().requires_grad_(False)
        if not is_first:
            table = torch.randn(64, info.hidden_size, generator=torch.Generator().manual_seed(0))
            model.set_input_embeddings(_StandInEmbedding.from_pretrained(table.to(self.device, info.dtype)))
        self.decoder, self.layers = find_decoder(model, info)
        self.choose_attention()


class Stage:
    """Ranks are laid out as pipeline x tensor. All must be given the same documents in the same order."""

    def __init__(
        self,
        target: TargetSection,
        section: EngineSection,
        spec: CaptureSpec,
        compile_: Literal["auto"] | bool,
    ) -> None:
        self.layout, self.rank, self.stride = spec.layout(), dist.get_rank(), section.tensor_parallel
        self.is_first = self.rank < self.stride
        self.is_last = self.rank >= dist.get_world_size() - self.stride
        self.is_writer = self.rank % self.stride == 0  # tensor-parallel ranks all hold the same hidden states
        self.part = _Part(spec.target, _load(target, section, spec.target), self.is_first)
        layers = self.part.layers[: spec.target.layers]
        own = [index for index, layer in enumerate(layers) if not isinstance(layer, nn.Identity)]
        self.layers = [layers[index] for index in own]
        self.first_slot = self.layout.first_slot(own[0])
        self.tapped = [boundary - own[0] for boundary in spec.aux_layers if boundary in own]
        self.prefill = Prefill(self.part, compile_)
        can_pack = torch.tensor(int(self.prefill.can_pack), device=self.part.device)
        dist.all_reduce(can_pack, dist.ReduceOp.MIN)
        self.prefill.can_pack = bool(can_pack)

    @torch.no_grad()
    def capture(self, documents: list[list[int]], ticket: Ticket, writer: RecordWriter | None) -> list[int]:
        """A writer is given each hidden state as it is produced. The last stage returns the next tokens."""
        tree, order = lay_out(list(map(np.array, documents)))
        last_states = []
        for _, part in self.prefill.passes(tree):
            final = self._run(part, _sender(part, ticket, writer))
            last_states.append(take_rows(final, part.last_rows).clone())  # a view would keep all rows
        if not self.is_last:
            return []
        next_tokens = self.part.model.get_output_embeddings()(torch.cat(last_states)).argmax(-1)
        return next_tokens.cpu()[np.argsort(order)].tolist()

    def _run(self, tree: TokenTree, write: Callable[[int, Tensor], None]) -> Tensor:
        def receive(layer: nn.Module, args: tuple, kwargs: dict) -> tuple[tuple, dict]:
            states = torch.empty_like(layer_input(args, kwargs))
            dist.recv(states, self.rank - self.stride)
            return ((states, *args[1:]), kwargs) if args else (args, kwargs | {"hidden_states": states})

        def tap(local: int, states: Tensor) -> None:
            write(self.first_slot + local, states[0, :, None])

        def send(layer: nn.Module, args: tuple, output: Tensor) -> None:
            dist.send(output.contiguous(), self.rank + self.stride)

        with ExitStack() as hooks:
            if not self.is_first:
                hooks.enter_context(self.layers[0].register_forward_pre_hook(receive, with_kwargs=True))
            hooks.enter_context(tapping(self.layers, self.tapped, tap))
            if not self.is_last:
                hooks.enter_context(self.layers[-1].register_forward_hook(send))
            final = self.prefill.final_states(tree)
        if self.is_last:
            write(self.first_slot + len(self.tapped), final[:, None])
        return final


def _sender(tree: TokenTree, ticket: Ticket, writer: RecordWriter | None) -> Callable[[int, Tensor], None]:
    """It takes a first slot, and hidden states [rows, slots, hidden size]."""
    if writer is None:
        return lambda *_: None
    documents = tree.documents()
    rows = np.concatenate(
        [path[first_wanted_row(ticket, tree.tokens[path]) :] for path in tree.split(tree.paths)]
    )
    return lambda first_slot, states: writer.write(ticket, documents, first_slot, take_rows(states, rows))


def _load(target: TargetSection, section: EngineSection, info: TargetInfo) -> Any:
    tensor, pipeline = section.tensor_parallel, section.pipeline_parallel
    if tensor * pipeline != dist.get_world_size():
        raise UserError(
            f"engine.tensor_parallel x engine.pipeline_parallel is {tensor * pipeline}, and torchrun started "
            f"{dist.get_world_size()} processes. Make them equal."
        )
    if tensor * pipeline == 1:
        return load_model(target, info, device_map={"": default_device()})
    with splitting(section, info) as split:
        return load_model(target, info, distributed_config=split)


@contextmanager
def splitting(section: EngineSection, info: TargetInfo) -> Iterator[DistributedConfig]:
    """How a replica's ranks share the target. Split the model within the block."""
    tensor, pipeline = section.tensor_parallel, section.pipeline_parallel
    # Without a plan, layers may hand each other more than the hidden state.
    if pipeline > 1 and (pipeline > info.layers or not info.config.base_model_pp_plan):
        raise UserError(f"'{info.name}' cannot be split into {pipeline} stages. Use engine.tensor_parallel.")
    sizes: dict[str, Any] = {"tp_size": tensor}
    if pipeline > 1:
        sizes["pp_size"] = pipeline
    if section.expert_parallel:
        sizes["ep_size"] = tensor
        if not info.config.base_model_tp_plan:
            sizes["tp_plan"] = {}
    try:
        with _sharding_only_own_layers() if min(tensor, pipeline) > 1 else nullcontext():
            yield DistributedConfig(**sizes)
    except (TypeError, AttributeError) as error:
        raise UserError(
            f"This version of transformers cannot split '{info.name}' as {sizes}: {error}"
        ) from None


@contextmanager
def _sharding_only_own_layers() -> Iterator[None]:
    """transformers 5.27 lists what to shard before it drops other stages' layers, and then fails on those."""
    shard = mixin.apply_tensor_parallelism

    def shard_own(model: nn.Module, mesh: Any, *plans: dict[str, str]) -> nn.Module:
        parts = (*model.named_parameters(), *model.named_modules())
        own = {name for name, part in parts if not isinstance(part, nn.Identity)}
        return shard(model, mesh, *({name: plan[name] for name in plan if name in own} for plan in plans))

    mixin.apply_tensor_parallelism = shard_own
    try:
        yield
    finally:
        mixin.apply_tensor_parallelism = shard
