"""A whole checkpoint as a transformers model, refused unless every weight is there and fits."""

import sys
from typing import Any

from safetensors import SafetensorError
from transformers.utils.logging import disable_progress_bar

from draftsmith.errors import UserError
from draftsmith.recipe.schema import TargetSection
from draftsmith.target.info import TargetInfo, showing_head
from draftsmith.target.teacher import quantised_error, shape_error
from draftsmith.wording import count


def load_checkpoint(
    section: TargetSection, info: TargetInfo, loader: Any, config: Any, **options: Any
) -> Any:
    if not sys.stderr.isatty():
        disable_progress_bar()
    try:
        model, report = loader.from_pretrained(
            section.model,
            config=config,
            use_kernels=False,  # they are remote code, and keep the layers from compiling
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # reported below
            trust_remote_code=section.trust_remote_code,
            **options,
        )
    except (OSError, ValueError, ImportError, SafetensorError) as error:
        raise UserError(f"Cannot load '{section.model}' as a causal language model.\n{error}") from None
    if report["mismatched_keys"]:
        raise shape_error(info, *min(report["mismatched_keys"]))
    if missing := sorted(report["missing_keys"]):
        raise UserError(
            f"The target '{section.model}' lacks {count(len(missing), 'weight')}, such as {missing[0]}. "
            "Give a complete checkpoint of a causal language model."
        )
    model = showing_head(model)
    tables = (model.get_input_embeddings(), model.get_output_embeddings())
    prefixes = tuple(f"{name}." for name, module in model.named_modules() if module in tables)
    # Scales that transformers left unread mean that it has cast quantised codes as plain numbers.
    if unread := [key for key in report["unexpected_keys"] if key.startswith(prefixes) and "scale" in key]:
        raise quantised_error(info, unread[0])
    return model
