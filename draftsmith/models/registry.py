"""The table of algorithms."""

import torch

from draftsmith.models.config import DraftConfig
from draftsmith.models.dflash.model import DFlash
from draftsmith.models.dflash2.model import DFlash2
from draftsmith.models.draft import Draft
from draftsmith.models.dspark.model import DSpark
from draftsmith.models.eagle3.model import Eagle3
from draftsmith.recipe.schema import Algorithm
from draftsmith.target.teacher import Teacher

ALGORITHMS: dict[Algorithm, type[Draft]] = {
    "eagle3": Eagle3,
    "dflash": DFlash,
    "dflash2": DFlash2,
    "dspark": DSpark,
}


def build(config: DraftConfig, teacher: Teacher) -> Draft:
    """A draft with random float32 weights, on the default device."""
    return ALGORITHMS[config.algorithm](config, teacher)


def build_empty(config: DraftConfig) -> Draft:
    with torch.device("meta"):
        table = torch.empty(config.vocab_size, config.target_hidden_size)
        return build(config, Teacher(table, table))


def tensor_shapes(config: DraftConfig) -> dict[str, tuple[int, ...]]:
    """What a checkpoint of this draft must hold."""
    return {name: tuple(tensor.shape) for name, tensor in build_empty(config).state_dict().items()}
