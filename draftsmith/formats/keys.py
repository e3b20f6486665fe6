"""Brings a draft's config.json to one level, whichever layout it has, and finds its algorithm."""

from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from draftsmith.errors import UserError
from draftsmith.models.checkpoint_keys import CheckpointKeys, OwnSection
from draftsmith.models.config import DraftConfig
from draftsmith.models.registry import config_classes
from draftsmith.recipe.algorithms import ALGORITHMS

Keys = TypeVar("Keys", bound=BaseModel)

FORMAT_VERSION = 2
# Keys that list the target's layers. Algorithms put prefixes of their own before them.
OUTPUTS, BOUNDARIES = "target_layer_ids", "aux_hidden_state_layer_ids"

# Parts of an architecture or model type, in lower case, that mark a draft of another kind.
OTHER_KINDS = {
    "deepseek": "latent attention (MLA)",
    "peagle": "P-EAGLE",
    "domino": "Domino",
    "xpress": "XPress",
    "dspine": "DSpine",
    "mtp": "multi-token prediction (MTP) in another layout than its target's",
}

# Keys that make an engine compute something else: what they turn on, and the values that leave it off.
OTHER_FEATURES: dict[str, tuple[str, tuple]] = {
    "kv_lora_rank": ("latent attention (MLA)", ()),
    "attention_mode": ("latent attention (MLA)", ("gqa", "mha")),
    "parallel_drafting": ("P-EAGLE", (False,)),
    "projector_type": ("another projector", tuple(ALGORITHMS)),
    "shift_label": ("Domino's shifted labels", (False,)),
    "attention_sink_bias": ("attention sinks", (False,)),
    "add_swa_attention_sink_bias": ("attention sinks", (False,)),
    "attention_value_scale": ("scaled attention values", (1,)),
    "final_logit_softcapping": ("logit soft-capping", (0,)),
    "logit_scale": ("scaled logits", (1,)),
    "output_multiplier": ("scaled logits", (1,)),
    "input_embedding_scale": ("scaled embeddings", (1,)),
    "hidden_act": ("an activation other than SiLU", ("silu",)),
    "mlp_bias": ("biases in the MLP", (False,)),
    "bias": ("a bias in fc", (False,)),
    "use_gemma_norm": ("Gemma's norm", (False,)),
    "use_hc": ("hyper-connections", (False,)),
    "use_aux_hidden_state": ("only the target's last hidden state", (True,)),
    "quantization_config": ("quantised weights", ()),
}


def read_keys(config_json: dict[str, Any]) -> tuple[type[DraftConfig], CheckpointKeys]:
    """The algorithm whose conventions the keys follow, and the keys as it reads them."""
    flat, kinds = _flatten(config_json), config_classes()
    _refuse_other_drafts(flat)
    keys = _validate(CheckpointKeys, flat)
    read_own_section(flat)
    name = keys.speculators_model_type or next(iter(keys.architectures), "")
    for kind in reversed(kinds):  # an algorithm may claim some checkpoints of the one that it extends
        if kind.claims(name, flat):
            return kind, _validate(kind.keys_class, flat)
    raise UserError(f"Its architecture, {name!r}, is none of {', '.join(kind.title for kind in kinds)}.")


def read_own_section(config_json: dict[str, Any]) -> OwnSection | None:
    """What an export says of itself. A later format is refused."""
    if config_json.get("draftsmith") is None:
        return None
    own = _validate(OwnSection, config_json["draftsmith"])
    if own.format_version > FORMAT_VERSION:
        raise UserError(f"It has format version {own.format_version}. Upgrade Draftsmith.")
    return own


def _validate(keys_class: type[Keys], flat: dict[str, Any]) -> Keys:
    try:
        return keys_class.model_validate(flat)
    except ValidationError as error:
        problems = "; ".join(f"{'.'.join(map(str, item['loc']))}: {item['msg']}" for item in error.errors())
        raise UserError(f"config.json is not that of a draft ({problems}).") from None


def _flatten(config_json: dict[str, Any]) -> dict[str, Any]:
    decoder = _section(config_json, "transformer_layer_config")
    flat = _present(config_json) | {key: value for key, value in decoder.items() if key != "architectures"}
    for name in dict.fromkeys(kind.keys_section for kind in config_classes() if kind.keys_section):
        nested = _section(config_json, name)
        for key in list(nested):
            if key.endswith(f"_{BOUNDARIES}"):  # inside a section, such a key counts layer outputs
                nested[OUTPUTS] = nested.pop(key)
            elif key == "layer_ids":
                nested[BOUNDARIES] = nested.pop(key)
        inner = nested.get("sample_from_anchor")
        if inner is not None and bool(inner) != bool(flat.get("sample_from_anchor", inner)):
            raise UserError(f"sample_from_anchor differs between {name} and the top level of config.json.")
        flat |= nested
    for field, ending in (("layer_outputs", OUTPUTS), ("layer_boundaries", BOUNDARIES)):
        flat[field] = {key: flat[key] for key in sorted(flat, key=len) if key.endswith(ending)}
    return flat


def _section(config_json: dict[str, Any], name: str) -> dict[str, Any]:
    section = config_json.get(name) or {}
    if not isinstance(section, dict):
        raise UserError(f"{name} in config.json is not a section.")
    return _present(section)


def _present(section: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in section.items() if value is not None}


def _refuse_other_drafts(flat: dict[str, Any]) -> None:
    for key in ("architectures", "model_type", "speculators_model_type", "projector_type"):
        for mark, kind in OTHER_KINDS.items():
            if mark in str(flat.get(key)).lower():
                raise UserError(f"It uses {kind} ({key}: {flat[key]!r}), which Draftsmith does not compute.")
    for key, (feature, off_values) in OTHER_FEATURES.items():
        if key in flat and flat[key] not in off_values:
            raise UserError(f"It uses {feature} ({key}: {flat[key]!r}), which Draftsmith does not compute.")
