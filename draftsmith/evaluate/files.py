"""Evaluate a draft and a target that are still on disk or on the Hub."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from draftsmith.data.template import load_template
from draftsmith.engines.target import load_target
from draftsmith.errors import UserError
from draftsmith.evaluate.prompts import read_prompts
from draftsmith.evaluate.run import EvalOptions, evaluate
from draftsmith.models.formats import load_draft, read_draft
from draftsmith.models.resolve import check_config
from draftsmith.recipe import TargetSection
from draftsmith.spec import default_device, read_target


def evaluate_files(
    target: TargetSection,
    draft: str,
    prompts: list[str],
    options: EvalOptions,
    limit: int | None = None,
    depth: int | None = None,
    chat_template: Path | None = None,
    template_options: dict[str, Any] | None = None,
) -> dict[str, Any]:
    chats = read_prompts(prompts, limit)
    template = load_template(target, chat_template, template_options)
    info = read_target(target)
    checkpoint = read_draft(draft, info)
    config = replace(checkpoint.config, depth=depth or checkpoint.config.depth)
    check_config(config)
    if options.min_confidence and not (config.algorithm == "dspark" and config.confidence_head):
        raise UserError(f"--min-confidence needs DSpark's confidence head, and {draft} has none. Remove it.")
    model = load_target(target, default_device())
    dtype = torch.bfloat16 if info.dtype == torch.float16 else info.dtype  # block drafts overflow in float16
    drafter = load_draft(replace(checkpoint, config=config), model.teacher, dtype)
    return evaluate(model, drafter, template, chats, options)
