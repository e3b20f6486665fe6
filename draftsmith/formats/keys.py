"""The keys of a draft's config.json, typed and brought to one level, whichever layout it has."""

from typing import Any, Literal

from pydantic import BaseModel, Field, NonNegativeInt, PositiveFloat, PositiveInt, ValidationError

from draftsmith.errors import UserError

FORMAT_VERSION = 2

# Parts of an architecture or model type, in lower case, that mark a draft of another kind.
OTHER_KINDS = {
    "deepseek": "latent attention (MLA)",
    "peagle": "P-EAGLE",
    "domino": "Domino",
    "xpress": "XPress",
    "dspine": "DSpine",
    "mtp": "multi-token prediction (MTP)",
}

# Keys that make an engine compute something else: what they turn on, and the values that leave it off.
OTHER_FEATURES: dict[str, tuple[str, tuple]] = {
    "kv_lora_rank": ("latent attention (MLA)", ()),
    "attention_mode": ("latent attention (MLA)", ("gqa", "mha")),
    "parallel_drafting": ("P-EAGLE", (False,)),
    "projector_type": ("another projector", ("dspark",)),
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
    "use_aux_hidden_state": ("only the target's last state", (True,)),
    "quantization_config": ("quantised weights", ()),
}

NESTED = ("eagle_config", "dflash_config")


class Proposal(BaseModel):
    speculative_tokens: PositiveInt | None = None


class SpeculatorsSection(BaseModel):
    proposal_methods: list[Proposal] = []


class OwnSection(BaseModel):
    format_version: PositiveInt
    target_fingerprint: str | None = None  # from version 2
    windows: list[PositiveInt | None] | None = (
        None  # only where they differ, which `sliding_window` cannot say
    )


class Keys(BaseModel):
    architectures: list[str] = []
    model_type: str = "llama"
    speculators_model_type: str | None = None
    speculators_config: SpeculatorsSection = SpeculatorsSection()
    draftsmith: OwnSection | None = None

    vocab_size: PositiveInt
    draft_vocab_size: PositiveInt | None = None
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt = Field(le=1000)
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    rms_norm_eps: PositiveFloat = 1e-6
    attention_bias: bool = False
    has_own_lm_head: bool = False

    max_position_embeddings: PositiveInt = 2048
    rope_theta: PositiveFloat | None = None
    rope_parameters: dict[str, Any] = {}
    rope_scaling: dict[str, Any] = {}
    partial_rotary_factor: PositiveFloat = 1.0
    is_neox_style: bool = True
    rope_is_neox_style: bool | None = None

    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None
    sliding_window: PositiveInt | None = None
    use_sliding_window: bool = False
    max_window_layers: NonNegativeInt = 28
    use_swa: bool = False
    swa_window_size: PositiveInt | None = None

    target_hidden_size: PositiveInt | None = None
    num_target_layers: PositiveInt | None = None
    target_num_hidden_layers: PositiveInt | None = None
    num_aux_hidden_states: PositiveInt | None = None
    target_layer_ids: list[int] = []  # these two count layer outputs
    dspark_target_layer_ids: list[int] = []
    aux_hidden_state_layer_ids: list[int] = []  # and these two boundaries
    eagle_aux_hidden_state_layer_ids: list[int] = []

    ttt_length: PositiveInt | None = None
    fc_norm: bool = False
    use_aux_norm: bool = False
    norm_output: bool = False
    norm_before_fc: bool = False
    norm_before_residual: bool | None = None

    block_size: PositiveInt = 16
    mask_token_id: NonNegativeInt | None = None
    sample_from_anchor: bool | None = None
    is_causal: bool | None = None
    causal: bool | None = None
    sliding_window_non_causal: bool | None = None

    markov_rank: NonNegativeInt | None = None
    markov_head_type: Literal["vanilla", "gated", "rnn"] = "vanilla"
    enable_confidence_head: bool | None = None
    confidence_head_with_markov: bool | None = None

    conv_kernel_size: PositiveInt | None = None
    conv_group_size: PositiveInt = 16
    selector_rank: PositiveInt = 256
    selector_top_k: PositiveInt = 16

    @property
    def speculative_tokens(self) -> int | None:
        return next((method.speculative_tokens for method in self.speculators_config.proposal_methods), None)


def read_keys(config_json: dict[str, Any]) -> Keys:
    flat = _flatten(config_json)
    _refuse_other_drafts(flat)
    try:
        keys = Keys.model_validate(flat)
    except ValidationError as error:
        problems = "; ".join(f"{'.'.join(map(str, item['loc']))}: {item['msg']}" for item in error.errors())
        raise UserError(f"config.json is not that of a draft ({problems}).") from None
    if keys.draftsmith and keys.draftsmith.format_version > FORMAT_VERSION:
        raise UserError(f"It has format version {keys.draftsmith.format_version}. Upgrade Draftsmith.")
    return keys


def _flatten(config_json: dict[str, Any]) -> dict[str, Any]:
    decoder = _section(config_json, "transformer_layer_config")
    flat = _present(config_json) | {key: value for key, value in decoder.items() if key != "architectures"}
    for name in NESTED:
        nested = _section(config_json, name)
        # Inside a section this key counts layer outputs; at the top level it counts boundaries.
        for key in ("layer_ids", "eagle_aux_hidden_state_layer_ids"):
            if key in nested:
                same_meaning = "aux_hidden_state_layer_ids" if key == "layer_ids" else "target_layer_ids"
                nested[same_meaning] = nested.pop(key)
        if (
            len({bool(part["sample_from_anchor"]) for part in (flat, nested) if "sample_from_anchor" in part})
            > 1
        ):
            raise UserError(f"sample_from_anchor differs between {name} and the top level of config.json.")
        flat |= nested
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
    for key, (feature, harmless) in OTHER_FEATURES.items():
        if key in flat and flat[key] not in harmless:
            raise UserError(f"It uses {feature} ({key}: {flat[key]!r}), which Draftsmith does not compute.")
