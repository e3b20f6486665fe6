"""The seam between the trainer and wherever hidden states come from."""

from collections.abc import Callable
from typing import Protocol

from draftsmith.data.pack import Features, Pack

PACKS_AHEAD = 4


class FeatureSource(Protocol):
    def request(self, pack: Pack) -> Callable[[], Features]:
        """Called from one thread, up to PACKS_AHEAD packs early. Calling the result waits for the features."""
