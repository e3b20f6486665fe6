"""Loading a target's config, which decides whose code builds the model: its own or transformers'."""

import logging
from typing import Any

import transformers
from transformers import AutoConfig, PreTrainedConfig
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from draftsmith.errors import UserError

logger = logging.getLogger(__name__)


def load_config(model: str, trust_remote_code: bool) -> Any:
    """Own code is often written for an older transformers. Engines never import it, so it stays broken."""
    try:
        config = AutoConfig.from_pretrained(model, trust_remote_code=trust_remote_code)
        own_class = getattr(config, "auto_map", {}).get("AutoModelForCausalLM")
        if trust_remote_code and own_class:
            get_class_from_dynamic_module(own_class, model)
    except ImportError as error:
        if not (config := _in_transformers(model)):
            raise UserError(
                f"The code of '{model}' cannot be imported, and transformers has no class to use in its "
                f"place. Install what that code needs.\n{error}"
            ) from None
        logger.info("The code of '%s' cannot be imported, so transformers' is used: %s", model, error)
    return config


def _in_transformers(model: str) -> Any:
    """By its model type, or else by the name of its class, as an engine goes."""
    values = PreTrainedConfig.get_config_dict(model)[0]
    model_type, classes = values.pop("model_type", None), values.get("architectures") or [""]
    if model_type in transformers.CONFIG_MAPPING:
        kind = transformers.CONFIG_MAPPING[model_type]
    elif not (kind := getattr(getattr(transformers, classes[0], None), "config_class", None)):
        return None
    for part in (values, values.get("text_config") or {}):
        part.pop("auto_map", None)
    return kind.from_dict(values)
