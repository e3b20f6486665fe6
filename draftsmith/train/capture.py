"""`draftsmith capture`: the hidden states that a recipe's run would need, without the run."""

from draftsmith.data.corpus import prepare
from draftsmith.data.peers import find_peer_cache
from draftsmith.engines.cache.capture import fill_cache
from draftsmith.engines.regenerate import regenerate
from draftsmith.engines.stream import start
from draftsmith.errors import UserError
from draftsmith.recipe import Recipe
from draftsmith.spec import CaptureSpec, default_device
from draftsmith.train.describe import describe
from draftsmith.train.world import choose_device


def capture(recipe: Recipe) -> None:
    if peer := find_peer_cache(recipe):
        raise UserError(f"{peer.folder} already holds hidden states. Run `draftsmith train`.")
    job = describe(recipe)
    choose_device()
    if recipe.data.regenerate:
        regenerate(recipe)
    fill_cache(job.recipe, CaptureSpec(job.target, job.config.aux_layers), prepare(recipe), default_device())


def serve(recipe: Recipe) -> None:
    job = describe(recipe)
    start.serve(job.recipe, CaptureSpec(job.target, job.config.aux_layers))
