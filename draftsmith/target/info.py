"""What is known of the target from its config alone, and which of its hidden states a draft reads."""

import json
from collections.abc import Mapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub.errors import StrictDataclassError
from torch import nn
from transformers import AutoTokenizer, GenerationConfig
from transformers.models.auto import modeling_auto
from transformers.utils import cached_file

from draftsmith.errors import UserError
from draftsmith.ops.device import has_fast_bf16
from draftsmith.recipe.schema import Recipe, TargetSection
from draftsmith.target.config_files import load_config
from draftsmith.target.lora import Adapter, base_error, find_adapter
from draftsmith.target.settings import setting
from draftsmith.target.weight_files import find_config
from draftsmith.transport.record import Layout

TEMPLATE_FILE = "chat_template.jinja"


@dataclass(frozen=True)
class TargetInfo:
    name: str
    config: Any  # the language model's transformers config, out of any multimodal wrapper
    dtype: torch.dtype
    adapter: Adapter | None = field(default=None, compare=False)

    @property
    def source(self) -> TargetSection | str:
        """What finds its files again."""
        return self.adapter.section if self.adapter else self.name

    def setting(self, key: str, default: Any = None) -> Any:
        return setting(self.config, key, default)

    @property
    def layers(self) -> int:
        """Where a layer attends twice, as LongCat's do, transformers counts it twice. Engines do not."""
        return self.setting("num_layers") or self.config.num_hidden_layers

    @property
    def hidden_size(self) -> int:
        return self.config.hidden_size

    @property
    def vocab_size(self) -> int:
        return self.config.vocab_size

    @property
    def max_positions(self) -> int:
        limit = self.setting("max_position_embeddings") or 1 << 30
        # YaRN is often switched on without raising the stated limit.
        rope = self.setting("rope_parameters", {})
        scaled = (rope.get("factor") or 1) * (rope.get("original_max_position_embeddings") or 0)
        return max(limit, int(scaled))


@dataclass(frozen=True)
class CaptureSpec:
    """Aux layer b is the hidden state entering decoder layer b. They ascend, within 1..layers-1."""

    target: TargetInfo
    aux_layers: tuple[int, ...]
    serving_methods: Mapping[str, str] = field(default_factory=dict)  # each engine's name for the algorithm

    def layout(self, fp8: bool = False) -> Layout:
        return Layout(self.aux_layers, self.target.hidden_size, self.target.dtype, fp8)


def target_config(section: TargetSection) -> Any:
    """The target's config, with any multimodal wrapper still on. A copy, since transformers changes it."""
    if adapter := find_adapter(section):
        try:
            config = target_config(adapter.base)
        except UserError as error:
            problem = base_error(section.model, adapter.base.model, "cannot be read here")
            raise UserError(f"{problem}\n{error}") from None
        adapter.adapt_config(config)
        return config
    try:
        file = Path(section.model, "config.json")
        content = file.read_bytes() if file.is_file() else None
        return deepcopy(_load_config(section.model, section.trust_remote_code, content))
    except (OSError, ValueError, StrictDataclassError) as error:
        raise UserError(
            f"Cannot read the target '{section.model}'. Give a Hub id, or a folder with a config.json; "
            f"a model with its own code needs target.trust_remote_code=true.\n{error}"
        ) from None


@lru_cache(maxsize=8)
def _load_config(model: str, trust_remote_code: bool, content: bytes | None) -> Any:
    """Asks the Hub once. `content` is there so that a folder's config is loaded again if it changes."""
    config = load_config(model, trust_remote_code)
    config._attn_implementation = config._experts_implementation = None  # a config can name Hub kernels
    return config


def read_target(section: TargetSection) -> TargetInfo:
    config = target_config(section)
    text = config.get_text_config(decoder=True)
    for key in ("vocab_size", "hidden_size", "num_hidden_layers"):
        if not getattr(text, key, None):
            raise UserError(f"The target '{section.model}' has no {key}. Give a causal language model.")
    if section.dtype != "auto":
        dtype = getattr(torch, section.dtype)
    elif torch.cuda.is_available():
        dtype = text.dtype or config.dtype or torch.bfloat16
    else:
        is_bf16 = (text.dtype or config.dtype) == torch.bfloat16
        dtype = torch.bfloat16 if is_bf16 and has_fast_bf16() else torch.float32
    return TargetInfo(section.model, text, dtype, find_adapter(section))


def load_tokenizer(section: TargetSection) -> Any:
    """An adapter's own tokenizer and chat template come before its base's."""
    adapter = find_adapter(section)
    options = {"config": target_config(section)} if adapter else {}
    source = adapter.source_of("tokenizer_config.json") if adapter else section.model
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            source, trust_remote_code=section.trust_remote_code, **options
        )
        if type(tokenizer).__name__ == "MistralCommonBackend":
            tokenizer = _with_jinja_template(source)
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot load the tokenizer of the target '{source}': {error}") from None
    if not adapter:
        return tokenizer
    if source == section.model:
        # Without its vocabulary, transformers builds a tokenizer that turns all text into nothing.
        if not any(map(adapter.files.has, ["tokenizer.json", *tokenizer.vocab_files_names.values()])):
            raise UserError(
                f"The adapter '{source}' has a tokenizer_config.json but no vocabulary. Copy the "
                "tokenizer.json that it was trained with into its folder."
            )
        tokenizer.chat_template = tokenizer.chat_template or load_tokenizer(adapter.base).chat_template
    elif adapter.files.has(TEMPLATE_FILE):
        tokenizer.chat_template = adapter.files.fetch(TEMPLATE_FILE).read_text(encoding="utf-8")
    return tokenizer


def _with_jinja_template(source: str) -> Any:
    """Mistral's own tokenizer builds chats in Python. This one gives the same ids by way of their text."""
    from mistral_common.integrations.chat_templates.chat_templates import convert_tokenizer_to_chat_template
    from transformers.integrations.mistral import convert_tekken_tokenizer

    file = cached_file(source, "tekken.json")
    tokenizer = convert_tekken_tokenizer(file, convert_tokenizer_to_chat_template(file))
    tokenizer.add_bos_token = True
    return tokenizer


def generation_end_tokens(section: TargetSection) -> int | list[int] | None:
    adapter = find_adapter(section)
    source = adapter.source_of("generation_config.json") if adapter else section.model
    try:
        return GenerationConfig.from_pretrained(source).eos_token_id
    except OSError:  # not every model has a generation config
        return None


def longest_sample(recipe: Recipe) -> int:
    return min(recipe.data.max_length, read_target(recipe.target).max_positions)


def model_loader(section: TargetSection) -> tuple[Any, Any]:
    """The transformers class that builds the target, and the config with any wrapper still on."""
    config = target_config(section)
    # Emu3 is listed as causal too, but that class cannot read its wrapper's checkpoint.
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and config.model_type != "emu3"
    if not is_causal and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText, config
    return transformers.AutoModelForCausalLM, config


def empty_model(section: TargetSection, **options: Any) -> Any:
    """On the meta device."""
    loader, config = model_loader(section)
    try:
        with torch.device("meta"):
            model = loader.from_config(config, trust_remote_code=section.trust_remote_code, **options)
    except (ValueError, ImportError) as error:
        raise UserError(f"Cannot build '{section.model}' as a causal language model.\n{error}") from None
    return showing_head(model.eval())


def showing_head(model: Any) -> Any:
    """A wrapper around a whole causal model may not pass on the question of where the head is."""
    if model.get_output_embeddings() is None and hasattr(model, "language_model"):
        model.get_output_embeddings = model.language_model.get_output_embeddings
    return model


def find_decoder(model: Any, info: TargetInfo) -> tuple[Any, nn.ModuleList]:
    """The innermost model that holds the embedding, and its stack of layers."""
    embedding = model.get_input_embeddings()
    models = (module for module in model.modules() if isinstance(module, transformers.PreTrainedModel))
    decoder = [each for each in models if embedding in each.modules()][-1]
    for stack in decoder.children():
        if isinstance(stack, nn.ModuleList) and len(stack) >= info.layers:
            return decoder, stack
    raise UserError(f"'{info.name}' has no list of {info.layers} decoder layers to capture.")


def target_architecture(target: TargetInfo) -> str:
    """The name by which an engine picks its class: the config's, or else transformers' for the type."""
    config = outer_config(target)
    if config.get("architectures"):
        return config["architectures"][0]
    model_type = config.get("model_type", "")
    return (
        modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(model_type)
        or modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(model_type)
        or model_type
    )


def names_its_architecture(target: TargetInfo) -> bool:
    return bool(outer_config(target).get("architectures"))


def outer_config(target: TargetInfo) -> dict[str, Any]:
    """Engines go by a multimodal wrapper, which `target.config` has lost. This never asks the Hub."""
    with suppress(OSError, ValueError):  # a target that has moved since it was read must not stop an export
        if file := find_config(target.adapter.base.model if target.adapter else target.name):
            return json.loads(file.read_bytes())
    return target.config.to_dict()
