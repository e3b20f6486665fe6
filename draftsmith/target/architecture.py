"""The name by which an engine picks its class for a target."""

import json
from contextlib import suppress
from typing import Any

from transformers.models.auto import modeling_auto

from draftsmith.target.info import TargetInfo
from draftsmith.target.weight_files import find_config


def target_architecture(target: TargetInfo) -> str:
    """The one that the config names, or else the class that transformers has for its model type."""
    config = _outer_config(target)
    if config.get("architectures"):
        return config["architectures"][0]
    model_type = config.get("model_type", "")
    return (
        modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(model_type)
        or modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(model_type)
        or model_type
    )


def names_its_architecture(target: TargetInfo) -> bool:
    return bool(_outer_config(target).get("architectures"))


def _outer_config(target: TargetInfo) -> dict[str, Any]:
    """Engines go by a multimodal wrapper, which `target.config` has lost. This never asks the Hub."""
    with suppress(OSError, ValueError):  # a target that has moved since it was read must not stop an export
        if file := find_config(target.name):
            return json.loads(file.read_bytes())
    return target.config.to_dict()
