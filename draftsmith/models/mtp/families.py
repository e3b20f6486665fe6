"""The targets whose MTP heads are computed here, and what their configs say of them."""

from dataclasses import dataclass
from typing import Any

from draftsmith.errors import UserError
from draftsmith.target.info import TargetInfo, outer_config


@dataclass(frozen=True)
class Family:
    architectures: tuple[str, ...]
    count_key: str  # where the engines read the number of MTP layers
    is_qwen: bool = True  # norms with a gain of 1 + w, and gates on attention and on the shared expert
    may_stack_experts: bool = False  # both engines' loaders take that form

    def prefix(self, target_layers: int) -> str:
        return "mtp." if self.is_qwen else self.layer_prefix(target_layers)

    def layer_prefix(self, target_layers: int, index: int = 0) -> str:
        return f"mtp.layers.{index}." if self.is_qwen else f"model.layers.{target_layers + index}."


# By the language model's type.
FAMILIES = {
    "qwen3_5_text": Family(
        ("Qwen3_5ForConditionalGeneration", "Qwen3_5ForCausalLM"), "mtp_num_hidden_layers"
    ),
    "qwen3_5_moe_text": Family(
        ("Qwen3_5MoeForConditionalGeneration", "Qwen3_5MoeForCausalLM"),
        "mtp_num_hidden_layers",
        may_stack_experts=True,
    ),
    "qwen3_next": Family(("Qwen3NextForCausalLM",), "num_nextn_predict_layers"),
    "glm4_moe": Family(("Glm4MoeForCausalLM",), "num_nextn_predict_layers", is_qwen=False),
}


@dataclass(frozen=True)
class Routing:
    experts: int
    chosen: int  # for each row
    size: int  # of one expert
    renormalise: bool = True
    scale: float = 1.0
    groups: int = 1
    kept_groups: int = 1  # a row's experts all come from its best groups


def find_family(target: TargetInfo) -> Family:
    """Refuses, by name, a target whose head the engines would compute otherwise than here."""
    source, outer = target.config, outer_config(target)

    def refuse(what: str) -> UserError:
        return UserError(
            f"Draftsmith cannot tune an MTP head for '{target.name}', which {what}. It takes unquantised "
            "Qwen3.5, Qwen3-Next and GLM-4.5 models. For any other, choose another draft.algorithm."
        )

    if getattr(source, "kv_lora_rank", None):
        raise refuse("has latent attention (MLA)")
    family = FAMILIES.get(source.model_type)
    if not family or not set(outer.get("architectures") or ()) <= set(family.architectures):
        raise refuse(f"is of the type {outer.get('model_type', source.model_type)}")
    if (layers := getattr(source, family.count_key, None) or 1) > 1:
        raise refuse(f"has {layers} MTP layers")
    if outer.get("quantization_config") or getattr(source, "quantization_config", None):
        raise refuse("is quantised")
    usual = {"hidden_act": "silu", "attn_output_gate": True, "decoder_sparse_step": 1, "mlp_only_layers": []}
    for key, value in (usual | ({"attention_bias": False} if family.is_qwen else {})).items():
        if getattr(source, key, None) not in (None, value):
            raise refuse(f"has {key}={getattr(source, key)}")
    for key in ("num_experts", "shared_expert_intermediate_size", "n_routed_experts", "n_shared_experts"):
        if not getattr(source, key, True):
            raise refuse(f"has {key}={getattr(source, key)}")
    return family


def routing_of(source: Any, family: Family) -> tuple[Routing | None, int]:
    """And the width of the MLP that every row goes through."""
    if not hasattr(source, "moe_intermediate_size"):
        return None, source.intermediate_size
    sizes = source.num_experts_per_tok, source.moe_intermediate_size
    renormalise = getattr(source, "norm_topk_prob", True)
    if family.is_qwen:
        return Routing(source.num_experts, *sizes, renormalise), source.shared_expert_intermediate_size
    choice = source.routed_scaling_factor, source.n_group, source.topk_group
    shared_size = source.n_shared_experts * source.moe_intermediate_size
    return Routing(source.n_routed_experts, *sizes, renormalise, *choice), shared_size
