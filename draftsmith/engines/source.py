"""The seam between the trainer and wherever hidden states come from."""

from collections.abc import Callable
from typing import Protocol

from draftsmith.data.pack import Features, Pack


class FeatureSource(Protocol):
    def request(self, pack: Pack) -> Callable[[], Features]:
        """Called some packs ahead of need, in order. Calling the result waits for the features."""
