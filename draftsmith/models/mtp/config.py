"""An MTP head's settings, which are all its target's, and how the engines serve it."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from draftsmith.errors import UserError
from draftsmith.models.config import LLAMA_CPP_BUILD, Defaults, Serving, ShippedConfig
from draftsmith.models.mtp.families import FAMILIES, Family, Routing, find_family, routing_of
from draftsmith.models.mtp.names import to_own, to_stored
from draftsmith.target.info import TargetInfo


@dataclass(frozen=True, kw_only=True)
class MtpConfig(ShippedConfig):
    """With experts, `intermediate_size` is the shared one's."""

    algorithm, title = "mtp", "MTP"
    defaults = Defaults(depth=3, layers=1, terms={"kl": 1.0}, decay=0.8)
    architectures = tuple(name for family in FAMILIES.values() for name in family.architectures)
    float32_tensors = ("layers.0.mlp.gate.e_score_correction_bias",)

    model_type: str  # the target's
    routing: Routing | None = None
    stores_stacks: bool = False  # its checkpoint has all experts in two tensors

    @property
    def family(self) -> Family:
        return FAMILIES[self.model_type]

    @property
    def has_centred_norms(self) -> bool:
        return self.family.is_qwen

    @property
    def row_values(self) -> int:
        routed = self.routing.chosen * (2 * self.hidden_size + 3 * self.routing.size) if self.routing else 0
        return super().row_values + 4 * self.hidden_size + routed

    @classmethod
    def of_target(cls, target: TargetInfo) -> "MtpConfig":
        source, family = target.config, find_family(target)
        routing, intermediate_size = routing_of(source, family)
        rope = {key: value for key, value in source.rope_parameters.items() if not key.startswith("mrope_")}
        return cls(
            model_type=source.model_type,
            routing=routing,
            depth=cls.defaults.depth,
            target_layers=target.layers,
            target_hidden_size=target.hidden_size,
            aux_layers=(),
            vocab_size=target.vocab_size,
            draft_vocab_size=target.vocab_size,
            hidden_size=target.hidden_size,
            intermediate_size=intermediate_size,
            heads=source.num_attention_heads,
            kv_heads=source.num_key_value_heads,
            head_dim=getattr(source, "head_dim", None) or target.hidden_size // source.num_attention_heads,
            norm_eps=source.rms_norm_eps,
            rope=rope,
            max_positions=source.max_position_embeddings,
            windows=(None,),
            qk_norm=family.is_qwen or source.use_qk_norm,
            attention_bias=source.attention_bias,
        )

    def for_kernel_check(self) -> "MtpConfig":
        """Every row goes to every expert, since rounding changes which are the best few."""
        routing = self.routing and replace(self.routing, experts=self.routing.chosen, groups=1, kept_groups=1)
        return replace(self, routing=routing)

    def holds(self, name: str) -> bool:
        prefix = self.family.prefix(self.target_layers)
        if name.startswith(self.family.layer_prefix(self.target_layers, 1)):
            raise UserError(f"It has several MTP layers ({name}). Draftsmith tunes a head of one layer.")
        # The engines use the target's embedding and head in place of the copies that GLM ships.
        return name.startswith(prefix) and not name.endswith(("embed_tokens.weight", ".head.weight"))

    def for_stored_names(self, names: Collection[str]) -> "MtpConfig":
        """An export keeps the form, so that its tensors can stand in for those of the target's own head."""
        is_stacked = any(name.endswith("experts.gate_up_proj") for name in names)
        return replace(self, stores_stacks=is_stacked and self.family.may_stack_experts)

    def own_tensors(self, stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return to_own(self.family, self.target_layers, stored)

    def stored_tensors(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        return to_stored(self.family, self.target_layers, tensors, self.stores_stacks)

    def checkpoint_keys(self) -> dict[str, Any]:
        return {self.family.count_key: 1}

    def serving(self) -> dict[str, Serving]:
        # SGLang counts the token before the draft tokens too.
        steps: dict[str, object] = {"num-steps": self.depth, "eagle-topk": 1, "num-draft-tokens": self.slots}
        return {
            "vllm": Serving("mtp", ["0.36.0"]),
            "sglang": Serving("NEXTN", ["1.0.1"], steps),
            "llama.cpp": Serving("draft-mtp", [LLAMA_CPP_BUILD]),
        }
