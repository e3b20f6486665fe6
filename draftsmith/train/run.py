"""A whole run: from a recipe to a draft that is ready to serve."""

import logging
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from draftsmith.data.corpus import Corpus, prepare
from draftsmith.data.schedule import Schedule
from draftsmith.data.show import describe_dropped
from draftsmith.data.template import load_tokenizer
from draftsmith.engines.local import LocalSource
from draftsmith.engines.regenerate import regenerate
from draftsmith.engines.target import load_target
from draftsmith.errors import UserError
from draftsmith.models import advice, formats
from draftsmith.models.algorithms import ALGORITHMS
from draftsmith.models.compiler import set_compilation
from draftsmith.models.config import DraftConfig
from draftsmith.models.draft import Draft
from draftsmith.models.resolve import resolve_config, resolve_objective, trains_head
from draftsmith.models.start import check_warm_start, start_draft
from draftsmith.recipe import Recipe
from draftsmith.spec import CaptureSpec, TargetInfo, read_target
from draftsmith.teacher import Teacher
from draftsmith.train import directory
from draftsmith.train.checkpoints import Checkpoints
from draftsmith.train.feed import Feed
from draftsmith.train.loop import Loop
from draftsmith.train.tracking import Tracker, check_trackers
from draftsmith.train.trainer import Trainer
from draftsmith.train.world import World, choose_device, join_world

logger = logging.getLogger(__name__)

LEAST_AGREEMENT = 0.75  # of the data's answers with the target's own choice, token by token


def train(recipe: Recipe) -> Path:
    """Train, or resume, and return the folder of the exported draft."""
    check_trackers(recipe)
    info = read_target(recipe.target)
    loaded, config = describe_draft(recipe, info)
    choose_device()
    with directory.claim(recipe.output_dir):
        # Before the ranks join, so that no collective times out however long this takes.
        if recipe.data.regenerate:
            regenerate(recipe)
        corpus = prepare(recipe)
        for line in describe_dropped(corpus.summary):
            logger.warning("%s", line)
        with join_world() as world:
            try:
                _train(recipe, corpus, info, config, loaded, world)
            except torch.OutOfMemoryError as error:
                raise UserError(
                    f"Out of memory. Lower train.tile_rows or train.pack_tokens.\n{error}"
                ) from None
            finally:
                set_compilation(False)
    return recipe.output_dir / "draft"


def describe_draft(recipe: Recipe, info: TargetInfo) -> tuple[formats.Checkpoint | None, DraftConfig]:
    section = recipe.draft
    loaded = formats.read_draft(section.init_from, info, section.aux_layers) if section.init_from else None
    config = resolve_config(section, info, load_tokenizer(recipe.target), loaded.config if loaded else None)
    if loaded:
        check_warm_start(loaded.config, config)
    advice.warn_of_serving_problems(config, info)
    return loaded, config


def _train(
    recipe: Recipe,
    corpus: Corpus,
    info: TargetInfo,
    config: DraftConfig,
    loaded: formats.Checkpoint | None,
    world: World,
) -> None:
    section = recipe.train
    schedule = Schedule(corpus.train, corpus.lengths, section.tokens_per_step, section.seed)
    steps = section.epochs * schedule.steps_per_epoch if section.max_steps is None else section.max_steps
    recipe = _filled_in(recipe, config, schedule)
    identity = _identity(recipe, config, corpus)
    checkpoints = Checkpoints(recipe.output_dir / "checkpoints", identity, section.keep_checkpoints, world)
    start = checkpoints.latest()
    if start > steps:
        raise UserError(f"This run is at step {start}, past {steps}. Raise train.epochs or train.max_steps.")
    if world.is_first:
        directory.write_recipe(recipe)

    target = load_target(recipe.target, world.device)
    draft = _start(recipe, config, loaded, target.teacher, corpus)
    frozen = {
        name: tensor.cpu()
        for name, tensor in draft.state_dict(keep_vars=True).items()
        if not tensor.requires_grad
    }
    frozen = {name: tensor.detach() for name, tensor in frozen.items()}  # exported uncast
    trainer = Trainer(draft, resolve_objective(recipe.loss, config.algorithm), section, world)
    if start:
        checkpoints.restore(start, trainer.optimizer)
    spec = CaptureSpec(info, config.aux_layers)
    feed = Feed(
        corpus, LocalSource(target, spec, trainer.scorer.needs_teacher), trainer.tiling, section, world
    )
    validation_feed = replace(feed, source=LocalSource(target, spec, with_final=True))
    logger.info(
        "Training %s (%.1fM parameters) on %s tokens: steps %d to %d, of about %s tokens each, on %d %s",
        config.algorithm,
        sum(weight.numel() for weight in trainer.optimizer.weights.values()) / 1e6,
        f"{schedule.tokens:,}",
        start,
        steps,
        f"{schedule.tokens // schedule.steps_per_epoch:,}",
        world.size,
        "GPU" if world.device.type == "cuda" else "CPU process",
    )
    with Tracker(recipe, start, steps, world.is_first).open() as tracker:
        loop = Loop(trainer, schedule, feed, validation_feed, checkpoints, tracker, section)
        if not start and (before := loop.validate()):
            tracker.log(0, {"loss": before["validation"]["loss"], "tokens_per_s": 0.0} | before)
            _warn_of_disagreement(before["validation"]["target_agreement"], recipe)
        assert recipe.train.lr is not None
        loop.run(start, steps, recipe.train.lr)

    tensors = frozen | trainer.optimizer.whole_masters()
    if world.is_first:
        facts = {"Steps": steps, "Training tokens": f"{schedule.tokens:,}"}
        # Untrained weights leave as they came, so that import and export lose no bit.
        dtype = loaded.tensors["fc.weight"].dtype if loaded and not steps else torch.bfloat16
        formats.write_draft(recipe.output_dir / "draft", draft.config, tensors, info, facts, dtype)
        advice.print_serving_advice(recipe.output_dir / "draft", draft.config, info)


def _start(
    recipe: Recipe, config: DraftConfig, loaded: formats.Checkpoint | None, teacher: Teacher, corpus: Corpus
) -> Draft:
    source = formats.load_draft(loaded, teacher) if loaded else None
    if source:  # copies of the target's embedding and head have been dropped
        config = resolve_config(recipe.draft, read_target(recipe.target), None, source.config)
    draft = start_draft(
        config, teacher, lambda: corpus.token_counts(config.vocab_size), source, recipe.train.seed
    )
    if config.own_head:
        draft.lm_head.requires_grad_(trains_head(recipe.draft, config))
    return draft


def _filled_in(recipe: Recipe, config: DraftConfig, schedule: Schedule) -> Recipe:
    """With each derived value written out, so that the saved recipe repeats the run under any release."""
    recipe, defaults = recipe.model_copy(deep=True), ALGORITHMS[config.algorithm].defaults
    for key in (
        "algorithm",
        "depth",
        "layers",
        "intermediate_size",
        "heads",
        "kv_heads",
        "head_dim",
        *defaults.options,
    ):
        setattr(recipe.draft, key, getattr(config, key))
    recipe.draft.aux_layers, recipe.draft.vocab_size = list(config.aux_layers), config.draft_vocab_size
    recipe.draft.train_head = trains_head(recipe.draft, config)
    objective = resolve_objective(recipe.loss, config.algorithm)
    recipe.loss.terms, recipe.loss.decay = objective.terms, objective.decay
    recipe.train.tokens_per_step = schedule.tokens_per_step
    recipe.train.anchors = recipe.train.anchors or defaults.anchors
    if recipe.train.lr is None:
        recipe.train.lr = round(5e-4 * (4096 / config.width) ** 0.5 / (5 if recipe.draft.init_from else 1), 6)
    return recipe


def _identity(recipe: Recipe, config: DraftConfig, corpus: Corpus) -> dict[str, Any]:
    fixed = {"seed", "tokens_per_step", "anchors", "optimizer"}
    return {
        "target.model": recipe.target.model,
        "the tokenised data's fingerprint": corpus.fingerprint,
        "draft.init_from": recipe.draft.init_from,
        "draft.train_head": recipe.draft.train_head,
        **{f"the draft's {key}": value for key, value in asdict(config).items()},
        **{f"train.{key}": value for key, value in recipe.train.model_dump(include=fixed).items()},
    }


def _warn_of_disagreement(agreement: float, recipe: Recipe) -> None:
    if agreement < LEAST_AGREEMENT and not recipe.data.regenerate:
        logger.warning(
            "Only %.0f%% of the answers' tokens are the target's own first choice. Unless it wrote them by "
            "sampling, set data.regenerate=true: a draft learns far more from the target's own answers.",
            100 * agreement,
        )
