"""The target's embedding, final norm and head, read from its checkpoint without its layers."""

import hashlib
import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers.utils import cached_file

from draftsmith.errors import UserError
from draftsmith.recipe.schema import TargetSection
from draftsmith.target.fingerprint import fingerprint_target
from draftsmith.target.info import TargetInfo, find_decoder, model_loader, read_target
from draftsmith.target.teacher import Teacher, fit_teacher, quantised_error

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"


@dataclass(frozen=True)
class EmbeddingAndHead:
    teacher: Teacher
    norm: nn.Module  # the family's own class, so a gain of 1 + w or a bias needs no case here
    fingerprint: str
    old_fingerprint: Callable[[], str]  # the one that feature caches of version 1 hold


@torch.no_grad()
def load_embedding_and_head(section: TargetSection, device: torch.device | str) -> EmbeddingAndHead:
    info, checkpoint = read_target(section), _Checkpoint(section.model)
    loader, config = model_loader(section)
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
    table = checkpoint.find(f"{names[embedding]}.weight")
    prefix = table.removesuffix(f"{names[embedding]}.weight")  # the decoder's, as this checkpoint spells it
    is_tied = head.weight is embedding.weight

    def load(module: nn.Module, key: str, stored: str) -> None:
        tensor = checkpoint.read_plain(stored, getattr(module, key).shape, info)
        setattr(module, key, nn.Parameter(tensor.to(device, info.dtype), requires_grad=False))

    load(embedding, "weight", table)
    for key in dict(norms[-1].named_parameters()):
        load(norms[-1], key, checkpoint.find(f"{prefix}{names[norms[-1]]}.{key}"))
    for key in dict(head.named_parameters()):
        # As in transformers, a stored head wins over the config's word that it is tied.
        if key == "weight" and is_tied and not checkpoint.matches(f"{names[head]}.weight"):
            head.weight = embedding.weight
        else:
            load(head, key, checkpoint.find(f"{names[head]}.{key}"))
    old_fingerprint = partial(checkpoint.old_fingerprint, table, prefix, info)
    return EmbeddingAndHead(
        _probe_teacher(info, model, device), norms[-1], fingerprint_target(section), old_fingerprint
    )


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


class _Checkpoint:
    """Of a model on the Hub, only the shards that are read are downloaded."""

    def __init__(self, name: str) -> None:
        self.name = name
        with self._reading(INDEX):
            # As in transformers, a whole file wins over an index that an earlier save left beside it.
            is_whole = Path(name, WEIGHTS).is_file()
            index = not is_whole and cached_file(name, INDEX, _raise_exceptions_for_missing_entries=False)
            listed = json.loads(Path(index).read_bytes())["weight_map"] if index else None
        self.shards: dict[str, str] = listed or dict.fromkeys(self._open(WEIGHTS).keys(), WEIGHTS)

    @contextmanager
    def _reading(self, file: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # a broken download raises the errors of whichever library carried it
            raise UserError(
                f"Cannot read {file} of the target '{self.name}'. Engines and caches need its weights "
                f"as safetensors.\n{type(error).__name__}: {error}"
            ) from None

    def _open(self, shard: str) -> Any:
        with self._reading(shard):
            return safe_open(cached_file(self.name, shard), "pt")

    def matches(self, suffix: str) -> list[str]:
        """Shortest first. Numbered modules, such as extra prediction layers, may hold copies."""
        keys = (key for key in self.shards if f".{key}".endswith(f".{suffix}"))
        return sorted((key for key in keys if not re.search(r"\.\d+\.|^mtp\.", key)), key=len)

    def find(self, suffix: str) -> str:
        if not (keys := self.matches(suffix)):
            raise UserError(f"The target '{self.name}' lacks {suffix}. Give a complete checkpoint.")
        return keys[0]

    def read_plain(self, key: str, shape: torch.Size, info: TargetInfo) -> Tensor:
        tensor, module = self._open(self.shards[key]).get_tensor(key), key.rpartition(".")[0]
        has_scales = any(other.startswith(f"{module}.") and "scale" in other for other in self.shards)
        if has_scales or not tensor.is_floating_point() or tensor.element_size() < 2:
            raise quantised_error(info, key)
        if tensor.shape != shape:
            raise UserError(
                f"{key} of '{self.name}' is {list(tensor.shape)}, but its config says {list(shape)}."
            )
        return tensor

    def old_fingerprint(self, table: str, prefix: str, info: TargetInfo) -> str:
        """The rotary settings, and the first row of the embedding and of the outer layers' matrices."""
        outer = re.compile(rf"{re.escape(prefix)}\w+\.(0|{info.layers - 1})\.(?!.*experts\.)")
        rotary = getattr(info.config, "rope_parameters", None)
        digest = hashlib.sha256(json.dumps(rotary, sort_keys=True).encode())
        for key in [table, *sorted(filter(outer.match, self.shards))]:
            stored = self._open(self.shards[key]).get_slice(key)
            if len(stored.get_shape()) > 1:
                digest.update(stored[:1].contiguous().view(torch.uint8).numpy().tobytes())
        return digest.hexdigest()[:16]
