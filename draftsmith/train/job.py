"""What a recipe comes to, before any model loads."""

from dataclasses import asdict, dataclass, replace
from typing import Any

from draftsmith import formats
from draftsmith.data.corpus import Corpus
from draftsmith.data.schedule import Schedule
from draftsmith.data.template import load_tokenizer
from draftsmith.engines import advice
from draftsmith.errors import UserError
from draftsmith.formats import draft_files
from draftsmith.formats.translate import read_config
from draftsmith.models.config import DraftConfig
from draftsmith.models.initialise import check_warm_start
from draftsmith.models.registry import ALGORITHMS
from draftsmith.models.resolve import resolve_config, resolve_objective
from draftsmith.ops.backend import KernelChoice
from draftsmith.recipe.schema import Recipe
from draftsmith.target.fingerprint import find_fingerprint, fingerprint_tensors
from draftsmith.target.info import TargetInfo, read_target

LEARNING_RATES = {"adamw": (5e-4, 0.5), "muon": (1e-3, 0.75)}  # at width 4,096, and its power of 1 / width
WARM_START_LR_SHARE, MIN_TUNED_WIDTH = 0.2, 512


@dataclass(frozen=True)
class Job:
    recipe: Recipe  # with each derived value written out
    target: TargetInfo
    config: DraftConfig
    loaded: formats.Checkpoint | None
    fingerprint: str | None = None  # the target's, when the job was described, if it has weights
    kernels: KernelChoice | None = None  # those that passed the start-up check

    def changed(self, section: str, **values: Any) -> "Job":
        keys = getattr(self.recipe, section).model_copy(update=values)
        return replace(self, recipe=self.recipe.model_copy(update={section: keys}))

    def schedule(self, corpus: Corpus) -> tuple[Schedule, int]:
        section = self.recipe.train
        schedule = Schedule(corpus.train, corpus.lengths, section.tokens_per_step, section.seed)
        steps = section.epochs * schedule.steps_per_epoch if section.max_steps is None else section.max_steps
        return schedule, steps

    def identity(self, corpus: Corpus | None = None) -> dict[str, Any]:
        """What a checkpoint must share with the run that resumes from it, as far as it is known yet."""
        fixed = self.recipe.train.model_dump(include={"seed", "anchors", "optimizer"})
        identity = {
            "the fingerprint of the target's weights and end tokens": self.fingerprint,
            "the fingerprint of draft.init_from": self.loaded and fingerprint_tensors(self.loaded.tensors),
            "draft.train_head": self.recipe.draft.train_head,
            **{f"the draft's {key}": value for key, value in asdict(self.config).items()},
            **{f"train.{key}": value for key, value in fixed.items()},
        }
        if corpus:
            identity["the tokenised data's fingerprint"] = corpus.fingerprint
            identity["train.tokens_per_step"] = self.schedule(corpus)[0].tokens_per_step
        return identity

    @property
    def names(self) -> dict[str, Any]:
        """What checkpoints of version 1 hold in place of the two fingerprints."""
        return {"target.model": self.recipe.target.model, "draft.init_from": self.recipe.draft.init_from}


def describe(recipe: Recipe) -> Job:
    section, target = recipe.draft, read_target(recipe.target)
    loaded = formats.read_draft(section.init_from, target, section.aux_layers) if section.init_from else None
    loaded = loaded and formats.without_copies(loaded, recipe.target)
    config = resolve_config(section, target, load_tokenizer(recipe.target), loaded.config if loaded else None)
    if loaded:
        check_warm_start(loaded.config, config)
    if not recipe.engine.urls:  # given engines may be newer than what is known of them here
        advice.check_capture(recipe.engine.backend, config, target)
    advice.warn_of_serving_problems(config, target)
    return Job(_filled_in(recipe, config), target, config, loaded, find_fingerprint(recipe.target.model))


def describe_shapes(recipe: Recipe) -> Job:
    """From config files alone, with no weights and no tokenizer. The mask token is not the real one."""
    section, target, loaded = recipe.draft, read_target(recipe.target), None
    if section.init_from:
        try:
            config_json = draft_files.read_json(draft_files.fetch(section.init_from) / draft_files.CONFIG)
            loaded = read_config(config_json, target, section.aux_layers)
        except UserError as error:
            raise UserError(f"Cannot use the draft {section.init_from}. {error}") from None
    elif "mask_token_id" in ALGORITHMS[section.algorithm or "eagle3"].defaults.options:
        section = section.model_copy(update={"mask_token_id": section.mask_token_id or 0})
    config = resolve_config(section, target, None, loaded)
    return Job(_filled_in(recipe, config), target, config, None)


def _filled_in(recipe: Recipe, config: DraftConfig) -> Recipe:
    recipe, defaults = recipe.model_copy(deep=True), ALGORITHMS[config.algorithm].defaults
    draft, train = recipe.draft, recipe.train
    shape = ("algorithm", "depth", "layers", "intermediate_size", "heads", "kv_heads", "head_dim")
    for key in (*shape, *defaults.options):
        setattr(draft, key, getattr(config, key))
    draft.aux_layers, draft.vocab_size = list(config.aux_layers), config.draft_vocab_size
    objective = resolve_objective(recipe.loss, config.algorithm)
    recipe.loss.terms, recipe.loss.decay = objective.terms, objective.decay
    recipe.loss.weighting = "decay" if objective.dpace_floor is None else "dpace"
    train.anchors = train.anchors or defaults.anchors
    if train.lr is None:
        share = WARM_START_LR_SHARE if draft.init_from else 1
        rate, power = LEARNING_RATES[train.optimizer]
        train.lr = round(share * rate * (4096 / max(config.hidden_size, MIN_TUNED_WIDTH)) ** power, 6)
    return recipe
