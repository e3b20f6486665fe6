"""The target's embedding, final norm and head, read from its checkpoint without its layers."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from draftsmith.errors import UserError
from draftsmith.recipe.schema import TargetSection
from draftsmith.target.fingerprint import fingerprint_target, version_1_fingerprint
from draftsmith.target.info import TargetInfo, find_decoder, model_loader, read_target
from draftsmith.target.merge import merged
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
    loader, config = model_loader(whole)
    with torch.device("meta"):
        model = loader.from_config(config, trust_remote_code=section.trust_remote_code).eval()
    decoder, _ = find_decoder(model, info)
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    norms = [child for child in decoder.children() if "norm" in type(child).__name__.lower()]
    if not norms:
        raise UserError(
            f"'{info.name}' has no final norm that can be loaded alone. Use engine.backend=local."
        )
    names = {module: name.rpartition(".")[2] for name, module in model.named_modules()}
    table = files.find(f"{names[embedding]}.weight")
    prefix = table.removesuffix(f"{names[embedding]}.weight")  # the decoder's, as this checkpoint spells it
    is_tied = head.weight is embedding.weight

    def load(module: nn.Module, key: str, stored: str) -> None:
        tensor = files.read_tensors([stored])[stored]
        siblings = [name for name in files.shard_of if name.startswith(stored.removesuffix(key))]
        if is_quantised(tensor) or any("scale" in name for name in siblings):
            raise quantised_error(info, stored)
        if tensor.shape != getattr(module, key).shape:
            raise shape_error(info, stored, tensor.shape, getattr(module, key).shape)
        setattr(module, key, nn.Parameter(tensor.to(device, info.dtype), requires_grad=False))

    load(embedding, "weight", table)
    for key in dict(norms[-1].named_parameters()):
        load(norms[-1], key, files.find(f"{prefix}{names[norms[-1]]}.{key}"))
    for key in dict(head.named_parameters()):
        # As in transformers, a stored head is used even if the config says that it is tied.
        if key == "weight" and is_tied and not files.matches(f"{names[head]}.weight"):
            head.weight = embedding.weight
        else:
            load(head, key, files.find(f"{names[head]}.{key}"))
    old_fingerprint = partial(version_1_fingerprint, files, info.config, table, prefix)
    teacher = _probe_teacher(info, model, device)
    return EmbeddingAndHead(teacher, norms[-1], fingerprint_target(section), old_fingerprint)


class _FinalStates(tuple):
    """Stands for any family's decoder output, with nothing in it but the final states."""

    def __getattr__(self, name: str) -> Tensor | None:
        return self[0] if name == "last_hidden_state" else None


def _probe_teacher(info: TargetInfo, model: Any, device: torch.device | str) -> Teacher:
    """Let the model's own code make logits from made-up final states."""
    final = torch.randn(1, 4, info.hidden_size, generator=torch.Generator().manual_seed(0), device="cpu")
    final = final.to(device, info.dtype)
    model.base_model.forward = lambda *_, **__: _FinalStates([final])
    logits = model(input_ids=torch.zeros(1, 4, dtype=torch.long, device=device), use_cache=False).logits
    return fit_teacher(info, model, final, logits)
