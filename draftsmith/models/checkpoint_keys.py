"""The keys of a draft's config.json that all algorithms share, typed. Each algorithm adds its own."""

from typing import Any, Literal, TypeVar

from pydantic import BaseModel, Field, NonNegativeInt, PositiveFloat, PositiveInt

T = TypeVar("T")


class Proposal(BaseModel):
    speculative_tokens: PositiveInt | None = None


class SpeculatorsSection(BaseModel):
    proposal_methods: list[Proposal] = []


class OwnSection(BaseModel):
    format_version: PositiveInt
    target_fingerprint: str | None = None  # from version 2
    target: str | None = None  # a Hub id, or a path from the export's folder
    base_model: str | None = None  # likewise, only if it is not the one that a LoRA names
    depth: PositiveInt | None = None  # only where the config is the target's
    windows: list[PositiveInt | None] | None = None  # only if they differ, which `sliding_window` cannot say


class CheckpointKeys(BaseModel):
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
    # Lists of the target's layers, by key. Some count layer outputs, and some boundaries.
    layer_outputs: dict[str, list[int]] = {}
    layer_boundaries: dict[str, list[int]] = {}

    @property
    def is_speculators(self) -> bool:
        return self.speculators_model_type is not None

    @property
    def speculative_tokens(self) -> int | None:
        return next((method.speculative_tokens for method in self.speculators_config.proposal_methods), None)


def stated_or(stated: T | None, default: T) -> T:
    return default if stated is None else stated
