"""From an algorithm's name to its classes, and from a config to its model."""

from pkgutil import resolve_name

import torch

from draftsmith.models.config import DraftConfig
from draftsmith.models.draft import Draft
from draftsmith.ops.backend import Backend
from draftsmith.recipe.algorithms import ALGORITHMS
from draftsmith.target.teacher import Teacher


def config_class(algorithm: str | None) -> type[DraftConfig]:
    """Of the default algorithm, if none is given."""
    return resolve_name(ALGORITHMS[algorithm or next(iter(ALGORITHMS))]).config_class


def config_classes() -> list[type[DraftConfig]]:
    return [config_class(algorithm) for algorithm in ALGORITHMS]


def build(config: DraftConfig, teacher: Teacher) -> Draft:
    """A draft with random float32 weights, on the default device."""
    draft = resolve_name(ALGORITHMS[config.algorithm])(config, teacher)
    draft.set_backend(Backend())
    return draft


def build_empty(config: DraftConfig) -> Draft:
    with torch.device("meta"):
        table = torch.empty(config.vocab_size, config.target_hidden_size)
        return build(config, Teacher(table, table))


def tensor_shapes(config: DraftConfig) -> dict[str, tuple[int, ...]]:
    """What a checkpoint of this draft must hold."""
    return {name: tuple(tensor.shape) for name, tensor in build_empty(config).state_dict().items()}
