"""Evaluate a draft and a target that are still on disk or on the Hub."""

import copy
from dataclasses import replace
from typing import Any

import torch

from draftsmith.data.template import load_template
from draftsmith.engines.advice import serve_commands
from draftsmith.errors import UserError
from draftsmith.evaluate.evaluation import EvalOptions, evaluate
from draftsmith.evaluate.prompts import read_prompts
from draftsmith.evaluate.subject import Subject, is_held_out
from draftsmith.formats import Checkpoint, load_draft, read_draft
from draftsmith.models.config import DraftConfig
from draftsmith.models.draft import Draft
from draftsmith.ops.device import default_device
from draftsmith.recipe.schema import TargetSection
from draftsmith.report.identity import identify_draft
from draftsmith.target.fingerprint import find_fingerprint
from draftsmith.target.info import read_target
from draftsmith.target.model import Target, load_target


def evaluate_files(
    subject: Subject, options: EvalOptions, limit: int | None = None, depth: int | None = None
) -> dict[str, Any]:
    assert subject.draft
    target, draft = subject.target, subject.draft
    chats = read_prompts(subject.prompts, limit)
    template = load_template(target, subject.chat_template, subject.template_options)
    info = read_target(target)
    checkpoint = read_draft(draft, info)
    draft_id = identify_draft(draft)  # now, since a run may export again before this ends
    fingerprint = find_fingerprint(target)
    config = decoding_config(checkpoint.config, depth, options, draft)
    try:
        model, drafter = load_models(target, replace(checkpoint, config=config))
        result = evaluate(model, drafter, template, chats, options)
    except torch.OutOfMemoryError as error:
        raise UserError(
            "The GPU ran out of memory. `eval` holds the target, the draft and one chat on one GPU. Free it "
            "of other jobs, use --dtype bfloat16, shorter prompts or a lower --max-new-tokens, or measure "
            f"in a serving engine with `draftsmith bench`.\n{error}"
        ) from None
    commands = serve_commands(draft, replace(drafter.config, depth=checkpoint.config.depth), info)
    models = {"target": target.model, "target_fingerprint": fingerprint, "draft": draft, "draft_id": draft_id}
    return models | result | {"is_held_out": is_held_out(subject.prompts, draft), "serve_commands": commands}


def decoding_config(config: DraftConfig, depth: int | None, options: EvalOptions, name: str) -> DraftConfig:
    config = replace(config, depth=depth or config.depth)
    config.check()
    if options.min_confidence and not config.has_confidence:
        raise UserError(f"--min-confidence needs a confidence head, and {name} has none. Remove it.")
    return config


def at_depth(draft: Draft, depth: int | None, options: EvalOptions) -> Draft:
    """It shares its weights with `draft`, since none depends on the depth."""
    twin = copy.copy(draft)
    twin.config = decoding_config(draft.config, depth, options, "this draft")
    return twin


def load_models(target: TargetSection, checkpoint: Checkpoint) -> tuple[Target, Draft]:
    model = load_target(target, default_device())
    return model, load_beside(model, checkpoint)


def load_beside(target: Target, checkpoint: Checkpoint) -> Draft:
    is_half = target.info.dtype == torch.float16  # in which block drafts overflow
    return load_draft(checkpoint, target.teacher, torch.bfloat16 if is_half else target.info.dtype)
