"""A PEFT LoRA adapter as the target: what it is, and which model it adapts. `merge.py` makes its weights."""

import re
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from draftsmith.errors import UserError
from draftsmith.recipe.schema import TargetSection
from draftsmith.target.hub_kernels import CAN_DEQUANTISE
from draftsmith.target.weight_files import ENTRY_FILES, WeightFiles, find_config

ADAPTER_CONFIG = "adapter_config.json"
# Keys that turn a LoRA into something that the base's own layers cannot hold.
UNMERGEABLE = {
    "alora_invocation_tokens": "an activated LoRA (aLoRA)",
    "arrow_config": "a mixture of LoRAs (Arrow)",
    "layer_replication": "a LoRA with replicated layers",
}
GIVE_BASE = "Give the base's Hub id or folder as target.base_model, or with --base-model."
TABLE = re.compile(r"\.(embed_tokens|embed_in|wte|(word_|tok_)?embeddings|lm_head|embed_out)\.")
WHOLE_TABLE = ("weight", "base_layer.weight", "token_adapter.base_layer.weight")


class AdapterFiles(WeightFiles):
    config_file = ADAPTER_CONFIG
    entry_files = ("adapter_model.safetensors", "adapter_model.bin")

    @cached_property
    def table_shapes(self) -> dict[str, tuple[int, ...]]:
        """Of its tensors for the embedding and head. A plan does without, if the weights are not there."""
        if not (entry := next(filter(self.has, self.entry_files), None)):
            return {}
        with self.reading(entry), self.byte_ranges(entry) as tensors:
            return {tensor.name: tensor.shape for tensor in tensors if TABLE.search(tensor.name)}

    def read_all(self) -> dict[str, Tensor]:
        with self.reading(entry := self.entry()):
            if entry.endswith(".safetensors"):
                return load_file(self.fetch(entry))
            return dict(torch.load(self.fetch(entry), map_location="cpu", weights_only=True))


@dataclass(frozen=True)
class Adapter:
    section: TargetSection
    files: AdapterFiles
    settings: dict[str, Any]  # its adapter_config.json
    base: TargetSection

    def source_of(self, file: str) -> str:
        return self.section.model if self.files.has(file) else self.base.model

    def adapt_config(self, config: Any) -> None:
        """Change the base's config to the merged model's. Only the shapes of the weights are read."""
        text = config.get_text_config(decoder=True)
        for name, shape in self.files.table_shapes.items():
            if TABLE.split(name)[-1] in WHOLE_TABLE and shape[1:] == (text.hidden_size,):
                text.vocab_size = shape[0]
        for part in (config, text):
            if quantisation := vars(part).pop("quantization_config", None):
                self._check_dequantises(quantisation.get("quant_method", "bitsandbytes"))
            if self.files.table_shapes:
                part.tie_word_embeddings = False

    def _check_dequantises(self, method: str) -> None:
        if method not in CAN_DEQUANTISE:
            problem = f"is quantised with {method}, while merging needs its unquantised weights"
            raise base_error(self.section.model, self.base.model, problem)


def find_adapter(section: TargetSection) -> Adapter | None:
    """None if the target is a whole model."""
    if not (files := _adapter_files(section.model)):
        return None
    settings = files.read_json(ADAPTER_CONFIG)
    _check_kind(section.model, settings)
    # Given such a folder, transformers applies the adapter, and engines do not.
    if files.read_json("config.json") and any(map(files.has, ENTRY_FILES)):
        raise UserError(
            f"The target '{section.model}' holds both a whole model and an adapter, which may or may not be "
            "merged into it. Give a folder with only one of them."
        )
    return Adapter(section, files, settings, _find_base(section, settings))


def is_at_hand(model: str) -> bool:
    """Whether a model or adapter is a folder, or a Hub id used here before. The Hub is not asked."""
    return bool(find_config(model) or find_config(model, ADAPTER_CONFIG))


def base_error(adapter: str, base: str, problem: str) -> UserError:
    return UserError(f"The adapter '{adapter}' has the base model '{base}', which {problem}. {GIVE_BASE}")


def _adapter_files(model: str) -> AdapterFiles | None:
    if not Path(model).is_dir():
        return _hub_adapter_files(model)
    return AdapterFiles(model) if find_config(model, ADAPTER_CONFIG) else None


@lru_cache(maxsize=8)
def _hub_adapter_files(model: str) -> AdapterFiles | None:
    """Asks the Hub once."""
    try:
        return AdapterFiles(model)
    except (OSError, ValueError):  # if it is no whole model either, reading its config says why
        return None


def _check_kind(name: str, settings: Any) -> None:
    if not isinstance(settings, dict) or not settings.get("peft_type"):
        raise UserError(f"{ADAPTER_CONFIG} of '{name}' has no peft_type. Give an adapter that PEFT saved.")
    kinds = [title for key, title in UNMERGEABLE.items() if settings.get(key)]
    if settings["peft_type"] != "LORA":
        kinds.append(f"an adapter of type {settings['peft_type']}")
    if settings.get("task_type") not in (None, "CAUSAL_LM"):
        kinds.append(f"an adapter for the task {settings['task_type']}")
    if kinds:
        raise UserError(
            f"The target '{name}' is {kinds[0]}. Give a whole causal language model, or a LoRA that can be "
            "merged into one."
        )


def _find_base(section: TargetSection, settings: dict[str, Any]) -> TargetSection:
    base = section.base_model or str(settings.get("base_model_name_or_path") or "")
    if not base:
        raise UserError(f"The adapter '{section.model}' names no base model. {GIVE_BASE}")
    revision = settings.get("revision") or "main"
    if revision != "main" and not section.base_model and not Path(base).is_dir():
        raise base_error(section.model, base, f"must be downloaded at its revision '{revision}'")
    if _adapter_files(base):
        raise base_error(section.model, base, "is an adapter too, and needs `draftsmith merge` first")
    return section.model_copy(update={"model": base, "base_model": None})
