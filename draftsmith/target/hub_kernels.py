"""transformers runs some quantised weights with kernels that it downloads, which are remote code."""

import logging
from typing import Any

from draftsmith.errors import UserError
from draftsmith.recipe.schema import TargetSection

logger = logging.getLogger(__name__)

CAN_DEQUANTISE = ("fp8", "mxfp8", "mxfp4", "metal", "gguf")
NEED_KERNELS = ("nvfp4", "eetq", "fbgemm_fp8")


def is_dequantised(section: TargetSection, quantisation: dict[str, Any]) -> bool:
    return quantisation.get("quant_method") in CAN_DEQUANTISE and not section.trust_remote_code


def avoid_hub_kernels(section: TargetSection, config: Any) -> None:
    """Changes the config so that the target loads with none, unless remote code is trusted."""
    for part in (config, config.get_text_config(decoder=True)):
        quantisation = getattr(part, "quantization_config", None) or {}
        needs = (
            f"transformers runs the {quantisation.get('quant_method')} weights of '{section.model}' with "
            "kernels from the Hub, which are remote code."
        )
        remedy = "Set target.trust_remote_code=true to allow them, or use engine.backend=vllm or sglang."
        if quantisation.get("quant_method") in NEED_KERNELS and not section.trust_remote_code:
            raise UserError(f"{needs} {remedy}")
        if is_dequantised(section, quantisation) and not quantisation.get("dequantize"):
            logger.warning("%s They are dequantised instead, which takes more memory. %s", needs, remedy)
            quantisation["dequantize"] = True
