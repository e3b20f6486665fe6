"""What a recipe comes to, before any model loads."""

from dataclasses import asdict, dataclass, replace
from typing import Any

from draftsmith.data.corpus import Corpus
from draftsmith.data.schedule import Schedule
from draftsmith.data.template import load_tokenizer
from draftsmith.errors import UserError
from draftsmith.models import advice, formats
from draftsmith.models.algorithms import ALGORITHMS
from draftsmith.models.config import DraftConfig
from draftsmith.models.formats import files
from draftsmith.models.formats.translate import read_config
from draftsmith.models.kernel_choice import KernelChoice
from draftsmith.models.resolve import resolve_config, resolve_objective
from draftsmith.models.start import check_warm_start
from draftsmith.recipe import Recipe
from draftsmith.spec import TargetInfo, read_target

LEARNING_RATES = {"adamw": (5e-4, 0.5), "muon": (1e-3, 0.75)}  # at width 4,096, and its power of 1 / width
WARM_START_LR_SHARE, LEAST_TUNED_WIDTH = 0.2, 512


@dataclass(frozen=True)
class Job:
    recipe: Recipe  # with each derived value written out
    target: TargetInfo
    config: DraftConfig
    loaded: formats.Checkpoint | None
    kernels: KernelChoice | None = None  # those that passed the start-up check

    def changed(self, section: str, **values: Any) -> "Job":
        keys = getattr(self.recipe, section).model_copy(update=values)
        return replace(self, recipe=self.recipe.model_copy(update={section: keys}))

    def schedule(self, corpus: Corpus) -> tuple[Schedule, int]:
        section = self.recipe.train
        schedule = Schedule(corpus.train, corpus.lengths, section.tokens_per_step, section.seed)
        steps = section.epochs * schedule.steps_per_epoch if section.max_steps is None else section.max_steps
        return schedule, steps

    def identity(self, corpus: Corpus) -> dict[str, Any]:
        """What a checkpoint must share with the run that resumes from it."""
        fixed = self.recipe.train.model_dump(include={"seed", "tokens_per_step", "anchors", "optimizer"})
        return {
            "target.model": self.recipe.target.model,
            "the tokenised data's fingerprint": corpus.fingerprint,
            "draft.init_from": self.recipe.draft.init_from,
            "draft.train_head": self.recipe.draft.train_head,
            **{f"the draft's {key}": value for key, value in asdict(self.config).items()},
            **{f"train.{key}": value for key, value in fixed.items()},
        }


def describe(recipe: Recipe) -> Job:
    section, target = recipe.draft, read_target(recipe.target)
    loaded = formats.read_draft(section.init_from, target, section.aux_layers) if section.init_from else None
    loaded = loaded and formats.without_copies(loaded, recipe.target)
    config = resolve_config(section, target, load_tokenizer(recipe.target), loaded.config if loaded else None)
    if loaded:
        check_warm_start(loaded.config, config)
    advice.warn_of_serving_problems(config, target)
    return Job(_filled_in(recipe, config), target, config, loaded)


def describe_shapes(recipe: Recipe) -> Job:
    """From config files alone, with no weights and no tokenizer. The mask token is not the real one."""
    section, target, loaded = recipe.draft, read_target(recipe.target), None
    if section.init_from:
        try:
            config_json = files.read_json(files.fetch(section.init_from) / files.CONFIG)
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
        train.lr = round(share * rate * (4096 / max(config.width, LEAST_TUNED_WIDTH)) ** power, 6)
    return recipe
