"""What DFlash2 adds to DFlash's settings, checkpoints and serving."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from pydantic import PositiveInt
from torch import Tensor

from draftsmith.errors import UserError
from draftsmith.models.checkpoint_keys import stated_or
from draftsmith.models.config import DraftConfig, Serving
from draftsmith.models.dflash.config import DFlashConfig, DFlashKeys


class DFlash2Keys(DFlashKeys):
    conv_kernel_size: PositiveInt = 2
    conv_group_size: PositiveInt = 16
    selector_rank: PositiveInt = 256
    selector_top_k: PositiveInt = 16

    @property
    def attends_both_ways(self) -> bool:
        return stated_or(self.sliding_window_non_causal, self.speculators_model_type == "dflash2")


@dataclass(frozen=True, kw_only=True)
class DFlash2Config(DFlashConfig):
    algorithm, title = "dflash2", "DFlash2"
    defaults = replace(DFlashConfig.defaults, depth=7, options=frozenset({"mask_token_id"}))
    architectures = ("DFlash2DraftModel",)
    keys_class = DFlash2Keys
    tensor_renames: ClassVar[dict[str, str]] = DFlashConfig.tensor_renames | {
        r"_codebook\.weight$": "_codebook"
    }

    conv_kernel_size: int = 2
    conv_group_size: int = 16
    selector_rank: int = 256
    selector_top_k: int = 16

    def check(self) -> None:
        super().check()
        if self.is_pruned:
            raise UserError("dflash2 needs the whole vocabulary. Remove draft.vocab_size.")
        if self.hidden_size % self.conv_group_size:
            raise UserError(
                f"dflash2 needs a width that is a multiple of {self.conv_group_size}. Use dflash."
            )

    @classmethod
    def claims(cls, name: str, keys: Mapping[str, Any]) -> bool:
        return super().claims(name, keys) or (DFlashConfig.claims(name, keys) and "conv_kernel_size" in keys)

    @classmethod
    def from_checkpoint(cls, keys: DFlash2Keys, tensors: Mapping[str, Tensor], **common: Any) -> DraftConfig:
        return super().from_checkpoint(keys, tensors, **common, **_own_keys(keys))

    def checkpoint_keys(self) -> dict[str, Any]:
        keys = super().checkpoint_keys()
        keys["dflash_config"] |= _own_keys(self)
        return keys

    def serving(self) -> dict[str, Serving]:
        serving = super().serving()
        vllm, sglang = serving["vllm"], serving["sglang"]
        vllm.versions.append("0.28.0")
        sglang.versions.append("0.5.19")
        sglang.shifts_layer_ids = True
        if self.is_pruned:
            vllm.unsupported.append("DFlash2 with a pruned vocabulary (draft.vocab_size)")
        elif self.own_head:
            sglang.unsupported.append("DFlash2 with its own head (draft.train_head)")
        if self.hidden_size < (width := self.selector_top_k * (self.selector_top_k + 1)):
            serving["llama.cpp"].unsupported.append(
                f"DFlash2 narrower than {width}, which its selector needs"
            )
        return serving


def _own_keys(source: DFlash2Keys | DFlash2Config) -> dict[str, int]:
    names = ("conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k")
    return {name: getattr(source, name) for name in names}
