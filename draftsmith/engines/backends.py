"""From `engine.backend` to a source of hidden states."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from draftsmith.data.corpus import Corpus
from draftsmith.engines.local import LocalSource
from draftsmith.engines.source import FeatureSource
from draftsmith.engines.target import load_target
from draftsmith.recipe import Recipe
from draftsmith.spec import CaptureSpec


@contextmanager
def open_source(
    recipe: Recipe, spec: CaptureSpec, corpus: Corpus, device: torch.device, needs_final: bool
) -> Iterator[FeatureSource]:
    """Every rank calls this, after the process group, if there is one, has formed."""
    yield LocalSource(load_target(recipe.target, device), spec)
