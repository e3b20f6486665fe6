"""The target's embedding, final norm and head, read from its checkpoint without its layers."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from draftsmith.errors import UserError
from draftsmith.recipe.schema import TargetSection
from draftsmith.target.fingerprint import fingerprint_target, version_1_fingerprint
from draftsmith.target.info import TargetInfo, empty_model, find_decoder, read_target, target_architecture
from draftsmith.target.merge import merged
from draftsmith.target.stored_names import StoredNames
from draftsmith.target.teacher import Teacher, fit_teacher, is_quantised, quantised_error, shape_error
from draftsmith.target.weight_files import WeightFiles


@dataclass(frozen=True)
class EmbeddingAndHead:
    teacher: Teacher
    norm: nn.Module  # the family's own class, so a gain of 1 + w or a bias needs no case here
    fingerprint: str
    old_fingerprint: Callable[[], str]  # the one that feature caches of version 1 hold


@torch.no_grad()
def load_embedding_and_head(section: TargetSection, device: torch.device | str) -> EmbeddingAndHead:
    info, whole = read_target(section), merged(section)
    files = WeightFiles(whole.model)
    model = empty_model(whole)
    decoder, _ = find_decoder(model, info)
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    norm, is_tied = _final_norm(decoder, info), head.weight is embedding.weight
    paths, names = {module: path for path, module in model.named_modules()}, StoredNames(model)
    stored_as = {names.in_model(name): name for name in files.unnumbered()}

    def find(module: nn.Module, key: str, prefix: str = "") -> str:
        """Own code and wrappers that transformers does not know may put any prefix before a name."""
        name = f"{paths[module]}.{key}"
        return stored_as.get(name) or files.find(prefix + ".".join(name.split(".")[-2:]))

    def load(module: nn.Module, key: str, stored: str) -> None:
        tensor = files.read_tensors([stored])[stored]
        siblings = [name for name in files.shard_of if name.startswith(stored.removesuffix(key))]
        if is_quantised(tensor) or any("scale" in name for name in siblings):
            raise quantised_error(info, stored)
        tensor = names.convert(stored, tensor)
        if tensor.shape != getattr(module, key).shape:
            raise shape_error(info, stored, tensor.shape, getattr(module, key).shape)
        setattr(module, key, nn.Parameter(tensor.to(device, info.dtype), requires_grad=False))

    load(embedding, "weight", table := find(embedding, "weight"))
    prefix = re.sub(r"\w+\.weight$", "", table)  # the decoder's, as this checkpoint spells it
    for key in dict(norm.named_parameters()):
        load(norm, key, find(norm, key, prefix))
    own_head = f"{paths[head]}.weight"
    has_head = own_head in stored_as or files.matches(".".join(own_head.split(".")[-2:]))
    for key in dict(head.named_parameters()):
        # As in transformers, a stored head is used even if the config says that it is tied.
        if key == "weight" and is_tied and not has_head:
            head.weight = embedding.weight
        else:
            load(head, key, find(head, key))
    old_fingerprint = partial(version_1_fingerprint, files, info.config, table, prefix)
    teacher = fit_teacher(info, model, *own_logits(info, model, device))
    return EmbeddingAndHead(teacher, norm, fingerprint_target(section), old_fingerprint)


def _final_norm(decoder: nn.Module, info: TargetInfo) -> nn.Module:
    """Others at the top of a decoder belong to its embedding or its per-layer inputs."""
    norms = {name: each for name, each in decoder.named_children() if "norm" in type(each).__name__.lower()}
    return norms.get("norm") or next(reversed(norms.values()), _NoNorm(info.name))


class _NoNorm(nn.Module):
    """Only states that come before the final norm need one: vLLM's, and those of some peers' caches."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name

    def forward(self, states: Tensor) -> Tensor:
        raise UserError(
            f"'{self.name}' has no final norm that can be loaded alone. Use engine.backend=local."
        )


class _FinalStates(tuple):
    """Stands for any family's decoder output, with nothing in it but the final states."""

    def __getattr__(self, name: str) -> Tensor | None:
        return self[0] if name == "last_hidden_state" else None


def own_logits(info: TargetInfo, model: Any, device: torch.device | str) -> tuple[Tensor, Tensor]:
    """Made-up final states, and the logits that the model's own code makes of them. It spoils the model."""
    final = torch.randn(1, 4, info.hidden_size, generator=torch.Generator().manual_seed(0), device="cpu")
    final = final.to(device, info.dtype)
    # A wrapper may hold a whole causal model, so the stand-in goes just below the head.
    head = model.get_output_embeddings()
    model = [each for each in model.modules() if hasattr(each, "base_model") and head in each.modules()][-1]
    body = find_decoder(model, info)[0] if model.base_model is model else model.base_model
    body.forward = lambda *_, **__: _FinalStates([final])
    return final, model(input_ids=torch.zeros(1, 4, dtype=torch.long, device=device), use_cache=False).logits


def check_head(section: TargetSection, info: TargetInfo) -> None:
    """Refuse a head that is more than one matrix, or a model with no stack of layers. It reads no weights."""
    model = empty_model(section, dtype=info.dtype)
    # A model that calls its decoder directly passes the stand-in by, and runs its layers.
    usual, others = {model.get_output_embeddings(), *find_decoder(model, info)[0].modules()}, []
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear) and module not in usual:
            module.register_forward_pre_hook(lambda *_, name=name: others.append(name))
    with suppress(Exception):  # a model's own code may need real values, and is then checked once loaded
        own_logits(info, model, "meta")
    if others:
        raise UserError(
            f"No draft can share the head of {target_architecture(info)}, which has {others[0]} before its "
            "output matrix, so choose another target."
        )
