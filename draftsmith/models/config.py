"""Everything that fixes what a draft computes, in one layout-free form."""

from dataclasses import dataclass
from typing import Any, Literal

from draftsmith.recipe.schema import Algorithm


@dataclass(frozen=True, kw_only=True)
class DraftConfig:
    algorithm: Algorithm
    depth: int  # tokens drafted per round

    target_layers: int
    target_hidden_size: int
    aux_layers: tuple[int, ...]  # boundaries: b is the state entering the target's layer b
    vocab_size: int  # the target's, padding included
    draft_vocab_size: int

    width: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_dim: int
    norm_eps: float
    rope: dict[str, Any]  # transformers' flat `rope_parameters`: rope_type, rope_theta, scaling keys
    max_positions: int
    windows: tuple[int | None, ...]  # one per layer; a window includes the query's own position
    qk_norm: bool
    attention_bias: bool = False
    interleaved_rope: bool = False
    own_head: bool = False  # has `lm_head.weight`; always so with a pruned vocabulary
    own_embedding: bool = False  # has a frozen `embed_tokens.weight` that differs from the target's

    # Eagle3
    fc_norm: bool = False
    norm_output: bool = False
    norm_before_fc: bool = False
    norm_before_residual: bool = False

    # DFlash, DFlash2 and DSpark
    mask_token_id: int | None = None
    own_mask_embedding: bool = False  # has a frozen `mask_embedding`
    sample_from_anchor: bool = False
    causal: bool | None = None  # within a block; None is causal on sliding layers only

    # DSpark
    markov_rank: int = 256
    markov_head_type: Literal["vanilla", "gated", "rnn"] = "vanilla"
    confidence_head: bool = True
    confidence_with_markov: bool = True

    # DFlash2
    conv_taps: int = 2
    conv_group_size: int = 16
    selector_rank: int = 256
    selector_top_k: int = 16

    @property
    def layers(self) -> int:
        return len(self.windows)

    @property
    def is_pruned(self) -> bool:
        return self.draft_vocab_size < self.vocab_size

    @property
    def slots(self) -> int:
        """Slots in a block, the anchor's included."""
        return self.depth + (not self.sample_from_anchor)
