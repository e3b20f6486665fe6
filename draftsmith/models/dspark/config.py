"""What DSpark adds to DFlash's settings, checkpoints and serving."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor

from draftsmith.models.checkpoint_keys import stated_or
from draftsmith.models.config import DraftConfig, Serving
from draftsmith.models.dflash.config import DFlashConfig, DFlashKeys

MarkovHeadType = Literal["vanilla", "gated", "rnn"]


class DSparkKeys(DFlashKeys):
    dspark_block_size: PositiveInt | None = None
    markov_rank: NonNegativeInt = 256
    markov_head_type: MarkovHeadType = "vanilla"
    enable_confidence_head: bool | None = None
    confidence_head_with_markov: bool | None = None

    @property
    def anchor_predicts(self) -> bool:
        return stated_or(self.sample_from_anchor, self.speculative_tokens != self.block_size - 1)

    @property
    def depth(self) -> int:
        """A flat config counts draft tokens in `block_size`. speculators counts slots, as for DFlash."""
        return super().depth if self.is_speculators else self.dspark_block_size or self.block_size


@dataclass(frozen=True, kw_only=True)
class DSparkConfig(DFlashConfig):
    algorithm, title = "dspark", "DSpark"
    defaults = replace(
        DFlashConfig.defaults,
        depth=7,
        terms={"ce": 0.1, "l1": 0.9},
        weighting="decay",
        decay=math.exp(-1 / 4),
        options=DFlashConfig.defaults.options | {"markov_rank", "markov_head_type", "confidence_head"},
        config={"qk_norm": True, "sample_from_anchor": True},
    )
    architectures = ("Qwen3DSparkModel", "DSparkDraftModel")
    keys_class = DSparkKeys

    markov_rank: int = 256
    markov_head_type: MarkovHeadType = "vanilla"
    confidence_head: bool = True
    confidence_with_markov: bool = True

    @property
    def has_confidence(self) -> bool:
        return self.confidence_head

    @classmethod
    def claims(cls, name: str, keys: Mapping[str, Any]) -> bool:
        has_markov_head = name in DFlashConfig.architectures and bool(keys.get("markov_rank"))
        return super().claims(name, keys) or has_markov_head

    @classmethod
    def from_checkpoint(cls, keys: DSparkKeys, tensors: Mapping[str, Tensor], **common: Any) -> DraftConfig:
        if not keys.markov_rank:  # DFlash, saved by a trainer of DSpark
            return DFlashConfig.from_checkpoint(keys, tensors, **common)
        # The engines' defaults for the confidence keys are opposite, so the weights decide.
        weight = tensors.get("confidence_head.proj.weight")
        reads_markov = weight is None or weight.numel() > keys.hidden_size
        return super().from_checkpoint(
            keys,
            tensors,
            **common,
            markov_rank=keys.markov_rank,
            markov_head_type=keys.markov_head_type,
            confidence_head=stated_or(keys.enable_confidence_head, weight is not None),
            confidence_with_markov=stated_or(keys.confidence_head_with_markov, reads_markov),
        )

    @classmethod
    def remove_restated_keys(cls, keys: dict[str, Any]) -> None:
        super().remove_restated_keys(keys)
        if keys.pop("dspark_block_size", None):
            del keys["dflash_config"]

    def checkpoint_keys(self) -> dict[str, Any]:
        keys = super().checkpoint_keys()
        section = keys.pop("dflash_config")
        keys |= section
        if not self.sample_from_anchor:
            # llama.cpp counts slots, and looks in the section first. So does SGLang, which counts draft
            # tokens, but it prefers `dspark_block_size` to both. vLLM reads only the outer `block_size`.
            keys |= {"dflash_config": section | {"block_size": self.slots}, "dspark_block_size": self.depth}
        return keys | {
            "block_size": self.depth,
            "markov_rank": self.markov_rank,
            "markov_head_type": self.markov_head_type,
            "enable_confidence_head": self.confidence_head,
            "confidence_head_with_markov": self.confidence_with_markov,
        }

    def serving(self) -> dict[str, Serving]:
        vllm, sglang = self._serve_backbone()
        llama_cpp = self._serve_backbone_in_llama_cpp()
        llama_cpp.method = "draft-dspark"
        vllm.method, sglang.method, sglang.options = "dspark", "DSPARK", {"dspark-block-size": self.depth}
        vllm.versions.append("0.25.0" if self.sample_from_anchor else "0.27.0")
        sglang.versions.append("0.5.16" if self.sample_from_anchor else "0.5.19")
        if self.own_mask_embedding:
            for engine in (vllm, sglang):
                engine.unsupported.append("DSpark with its own mask embedding")
        if self.markov_head_type != "vanilla":
            vllm.unsupported.append(f"DSpark's {self.markov_head_type} Markov head (draft.markov_head_type)")
            llama_cpp.rule_out(
                f"DSpark's {self.markov_head_type} Markov head", "draft.markov_head_type=vanilla"
            )
        if self.own_head and not self.is_pruned:
            sglang.unsupported.append("DSpark with its own head (draft.train_head)")
            llama_cpp.rule_out("DSpark with its own head", "draft.train_head=false")
        return {"vllm": vllm, "sglang": sglang, "llama.cpp": llama_cpp}
