"""`draftsmith capture`: the hidden states that a recipe's run would need, without the run."""

from draftsmith.data.corpus import prepare
from draftsmith.data.peers import find_peer_cache
from draftsmith.distributed.world import choose_device
from draftsmith.errors import UserError
from draftsmith.features.cache.fill import fill_cache
from draftsmith.features.mooncake import start
from draftsmith.ops.device import default_device
from draftsmith.recipe.schema import Recipe
from draftsmith.regenerate.regeneration import regenerate
from draftsmith.train.job import describe


def capture(recipe: Recipe) -> None:
    if peer := find_peer_cache(recipe):
        raise UserError(f"{peer.folder} already holds hidden states. Run `draftsmith train`.")
    job = describe(recipe)
    choose_device()
    if recipe.data.regenerate:
        regenerate(recipe)
    fill_cache(job.recipe, job.capture_spec, prepare(recipe), default_device())


def serve(recipe: Recipe) -> None:
    job = describe(recipe)
    start.serve(job.recipe, job.capture_spec)
