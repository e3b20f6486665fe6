"""A model that the caller has loaded, as the target."""

import copy
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from draftsmith.errors import UserError
from draftsmith.target.info import TargetInfo, showing_head
from draftsmith.target.model import Target


def check_borrowable(model: Any) -> None:
    if not isinstance(model, PreTrainedModel) or not model.can_generate():
        raise UserError(
            "The target must be a Hub id, a folder or a transformers model that generates text, not a "
            f"{type(model).__name__}. For a PEFT model, give the result of its merge_and_unload()."
        )
    if not model.name_or_path:
        raise UserError("The model has no name_or_path. Set that to the Hub id or folder of its tokenizer.")
    devices = {weight.device for weight in model.parameters()}
    if len(devices) > 1 or model.device.type == "meta":
        places = ", ".join(sorted(map(str, devices)))
        raise UserError(f"The model's weights lie on {places}. Load it whole onto one device.")


def borrow_target(model: Any) -> Target:
    """`Target` freezes its model and swaps its attention, so it gets new modules around the same weights."""
    shared: dict[int, Any] = {id(buffer): buffer for buffer in model.buffers()}
    for weight in model.parameters():
        shared[id(weight)] = nn.Parameter(weight.detach(), False) if weight.requires_grad else weight
    twin = showing_head(copy.deepcopy(model, shared))
    return Target(TargetInfo(model.name_or_path, twin.config.get_text_config(decoder=True), twin.dtype), twin)
