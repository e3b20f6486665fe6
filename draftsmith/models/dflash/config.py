"""DFlash's settings, its checkpoints, and how the engines serve it. Other block drafts extend them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor

from draftsmith.errors import UserError
from draftsmith.models.checkpoint_keys import CheckpointKeys, stated_or
from draftsmith.models.config import LLAMA_CPP_BUILD, Defaults, DraftConfig, Serving


class DFlashKeys(CheckpointKeys):
    block_size: PositiveInt = 16
    mask_token_id: NonNegativeInt | None = None
    sample_from_anchor: bool | None = None
    is_causal: bool | None = None
    causal: bool | None = None
    sliding_window_non_causal: bool | None = None

    @property
    def anchor_predicts(self) -> bool:
        return bool(self.sample_from_anchor)

    @property
    def depth(self) -> int:
        return self.block_size if self.anchor_predicts else self.block_size - 1

    @property
    def attends_both_ways(self) -> bool:
        """On sliding layers, in a checkpoint from speculators."""
        return bool(self.sliding_window_non_causal)


@dataclass(frozen=True, kw_only=True)
class DFlashConfig(DraftConfig):
    algorithm, title = "dflash", "DFlash"
    defaults = Defaults(
        depth=15,
        layers=5,
        terms={"kl": 1.0},
        weighting="dpace",
        decay=math.exp(-1 / 7),
        options=frozenset({"sample_from_anchor", "mask_token_id"}),
        anchors=512,
        config={"qk_norm": True},
    )
    architectures: ClassVar[tuple[str, ...]] = ("DFlashDraftModel",)
    keys_class, keys_section = DFlashKeys, "dflash_config"
    tensor_renames: ClassVar[dict[str, str]] = {r"^context_proj\.": "fc.", r"^context_norm\.": "hidden_norm."}

    sample_from_anchor: bool = False
    causal: bool | None = None  # within a block; None is causal on sliding layers only

    @property
    def slots(self) -> int:
        return self.depth if self.sample_from_anchor else self.depth + 1

    @classmethod
    def engines_with_default_layers(cls, target_layers: int, count: int, draft_layers: int) -> str | None:
        return "SGLang" if count == draft_layers and count <= target_layers - 3 else None

    @classmethod
    def from_checkpoint(cls, keys: Any, tensors: Mapping[str, Tensor], **common: Any) -> DraftConfig:
        if keys.mask_token_id is None or keys.mask_token_id >= keys.vocab_size:
            raise UserError(
                f"mask_token_id must be a token below {keys.vocab_size}, not {keys.mask_token_id}."
            )
        if not keys.depth:
            raise UserError("With a block_size of 1 it drafts no token.")
        causal = stated_or(keys.is_causal, keys.causal)
        if keys.is_speculators:
            causal = False if keys.attends_both_ways and any(common["windows"]) else None
        elif causal is None and keys.use_swa and "sliding_attention" not in (keys.layer_types or []):
            causal = False
        return cls(
            **common,
            depth=keys.depth,
            qk_norm=True,
            mask_token_id=keys.mask_token_id,
            sample_from_anchor=keys.anchor_predicts,
            causal=causal,
        )

    @classmethod
    def remove_restated_keys(cls, keys: dict[str, Any]) -> None:
        keys.pop("input_embedding_scale", None)

    def checkpoint_keys(self) -> dict[str, Any]:
        keys = {
            "architectures": [self.architectures[0]],
            "block_size": self.slots,
            "input_embedding_scale": 1.0,  # unless told, llama.cpp scales a Gemma target's embedding
            "dflash_config": {
                "target_layer_ids": self.aux_layer_outputs,
                "mask_token_id": self.mask_token_id,
                "sample_from_anchor": self.sample_from_anchor,
            },
        }
        if self.own_head:
            keys |= {"draft_vocab_size": self.draft_vocab_size, "has_own_lm_head": True}
        if self.causal is not None:
            keys["is_causal"] = self.causal
        return keys

    def serving(self) -> dict[str, Serving]:
        vllm, sglang = self._serve_backbone()
        llama_cpp = self._serve_backbone_in_llama_cpp()
        if self.sample_from_anchor:
            vllm.versions.append("0.35.0")
            sglang.unsupported.append("DFlash whose anchor slot predicts (draft.sample_from_anchor)")
            llama_cpp.rule_out("DFlash whose anchor slot predicts", "draft.sample_from_anchor=false")
        if self.is_pruned:
            llama_cpp.rule_out("DFlash with a pruned vocabulary", "draft.vocab_size=null")
        return {"vllm": vllm, "sglang": sglang, "llama.cpp": llama_cpp}

    def _serve_backbone(self) -> tuple[Serving, Serving]:
        """What holds in vLLM and in SGLang for every block draft."""
        vllm = Serving("dflash", ["0.22.0"])  # earlier releases take the hidden states one layer too early
        # SGLang counts the token before the draft tokens too. 0.5.13 is the first to read rope_parameters.
        sglang = Serving("DFLASH", ["0.5.13"], {"num-draft-tokens": self.depth + 1})
        if any(self.windows):
            vllm.versions.append("0.25.0" if all(self.windows) else "0.26.0")
            sglang.versions.append("0.5.14")
        if self.causal is not None:
            vllm.versions.append("0.28.0")
            sglang.versions.append("0.5.17")
        if self.interleaved_rope:
            vllm.versions.append("0.28.0")
        if self.own_mask_embedding:
            vllm.versions.append("0.25.0")
        if self.own_mask_embedding or self.has_partial_rope:
            sglang.versions.append("0.5.20")
        if self.own_head:
            vllm.versions.append("0.31.0")
            sglang.versions.append("1.0.1")
        if self.is_pruned:
            sglang.unsupported.append("a block draft with a pruned vocabulary (draft.vocab_size)")
        if self.hidden_size != self.target_hidden_size:
            sglang.unsupported.append("a block draft of another width than the target's")
        return vllm, sglang

    def _serve_backbone_in_llama_cpp(self) -> Serving:
        llama_cpp = Serving("draft-dflash", [LLAMA_CPP_BUILD])
        if any(self.windows) and self.causal is None:  # there, a block is causal on every layer or on none
            llama_cpp.rule_out("a block draft with sliding windows", "draft.sliding_window=null")
        if self.rope["rope_type"] == "llama3":
            llama_cpp.unsupported.append(
                "a block draft with Llama 3's RoPE scaling, which its converter drops"
            )
        if self.interleaved_rope and self.has_partial_rope:
            llama_cpp.unsupported.append("a block draft whose RoPE is both interleaved and partial")
        if self.attention_bias:
            llama_cpp.unsupported.append("a block draft with attention biases")
        if self.hidden_size != self.target_hidden_size:
            llama_cpp.unsupported.append("a block draft of another width than the target's")
        return llama_cpp
