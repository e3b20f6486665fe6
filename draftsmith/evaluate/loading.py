"""Evaluate a draft and a target that are still on disk or on the Hub."""

import copy
import hashlib
import itertools
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from draftsmith.data.template import load_template
from draftsmith.engines.advice import serve_commands
from draftsmith.errors import UserError
from draftsmith.evaluate.breakdown import Trial
from draftsmith.evaluate.evaluation import EvalOptions, result_of, run_trials
from draftsmith.evaluate.intervals import difference_interval
from draftsmith.evaluate.prompts import Prompt, read_prompts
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

logger = logging.getLogger(__name__)


def evaluate_files(
    subject: Subject, options: EvalOptions, limit: int | None = None, depths: Sequence[int] = ()
) -> dict[str, Any]:
    """The result of the first draft at the first depth, with any others as its `alternatives`."""
    target, info = subject.target, read_target(subject.target)
    chats = read_prompts(subject.prompts, limit)
    template = load_template(target, subject.chat_template, subject.template_options)
    checkpoints = {draft: read_draft(draft, info) for draft in subject.drafts}
    ids = {draft: identify_draft(draft) for draft in checkpoints}  # now, since a run may export again
    asked: list[int | None] = [*dict.fromkeys(depths)] if depths else [None]
    for (draft, checkpoint), depth in itertools.product(checkpoints.items(), asked):
        decoding_config(checkpoint.config, depth, options, draft)  # refused before the target is loaded
    shared: dict[str, Any] = {"target": target.model, "target_fingerprint": find_fingerprint(target)}
    shared |= describe_prompts(subject, chats) | {"dtype": str(info.dtype).removeprefix("torch.")}
    results: list[dict[str, Any]] = []
    first_trials: list[Trial] = []
    with _explaining_out_of_memory():
        model = load_target(target, default_device())
        for draft, checkpoint in checkpoints.items():
            drafter = load_beside(model, checkpoint)
            own = {"draft": draft, "draft_id": ids[draft], "is_held_out": is_held_out(subject.prompts, draft)}
            commands = serve_commands(draft, drafter.config, info)
            for depth in asked:
                if len(checkpoints) * len(asked) > 1:
                    logger.info("Evaluating %s at depth %d.", draft, depth or drafter.config.depth)
                trials = list(run_trials(model, at_depth(drafter, depth, options), template, chats, options))
                result = result_of(trials, depth or drafter.config.depth, template, options)
                if results:
                    result["difference"] = result["acceptance_length"] - results[0]["acceptance_length"]
                    result["difference_interval"] = difference_interval(trials, first_trials)
                else:
                    first_trials = trials
                results.append(shared | own | result | {"serve_commands": commands})
            del drafter  # so that the GPU holds one draft at a time
    return results[0] | {"alternatives": results[1:]}


def describe_prompts(subject: Subject, chats: Sequence[Prompt]) -> dict[str, Any]:
    changes = [str(subject.chat_template)] if subject.chat_template else []
    changes += [f"{key}={value}" for key, value in sorted((subject.template_options or {}).items())]
    template = ", ".join(changes) or "the target's"
    digest = hashlib.sha256(ascii((template, chats)).encode()).hexdigest()[:16]
    return {"prompts": subject.prompts, "template": template, "prompts_id": digest}


@contextmanager
def _explaining_out_of_memory() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise UserError(
            "The GPU ran out of memory. `eval` holds the target, the draft and one chat on one GPU. Free it "
            "of other jobs, use --dtype bfloat16, shorter prompts or a lower --max-new-tokens, or measure "
            f"in a serving engine with `draftsmith bench`.\n{error}"
        ) from None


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
