"""An algorithm from outside the package: each draft token has a matrix of its own, and nothing attends."""

from dataclasses import dataclass

import torch
from torch import nn

from draftsmith.models.checkpoint_keys import CheckpointKeys
from draftsmith.models.config import Defaults, DraftConfig
from draftsmith.models.draft import Context, Draft
from draftsmith.models.linear import Linear, Role


class ToyKeys(CheckpointKeys):
    guesses: int
    gain: float


@dataclass(frozen=True, kw_only=True)
class ToyConfig(DraftConfig):
    algorithm, title, architectures, keys_class = "toy", "Toy", ("ToyDraftModel",), ToyKeys
    defaults = Defaults(depth=2, layers=1, terms={"ce": 1.0}, decay=0.9, aux_states=2)

    gain: float = 2.0

    @classmethod
    def from_checkpoint(cls, keys, tensors, **common):
        return cls(**common, depth=keys.guesses, gain=keys.gain)

    def checkpoint_keys(self):
        keys = {"guesses": self.depth, "gain": self.gain}
        return {"architectures": ["ToyDraftModel"], "target_layer_ids": self.aux_layer_outputs, **keys}


class Toy(Draft):
    config_class = ToyConfig

    def __init__(self, config, teacher):
        super().__init__(config, teacher)
        size, joined = config.hidden_size, len(config.aux_layers) * config.target_hidden_size
        self.join = Linear(joined, size, Role.FEATURE_PROJECTION)
        self.guess = nn.ModuleList(Linear(2 * size, size, Role.LAYER) for _ in range(config.depth))

    def encode(self, aux, next_tokens, ranges, past):
        states = torch.cat([self.join(aux).tanh(), self.config.gain * self.embed(next_tokens)], -1)
        return Context([], [torch.cat([past.states[0], states]) if past else states])

    def hidden(self, context, ranges, tokens, row_of):
        return self._guess(context.states[0][ranges.last_rows])

    def propose(self, context, anchor, draw, min_confidence=0.0):
        logits = self.over_target_ids(self.head(self._guess(context.states[0][-1:])[0]))
        return torch.stack([draw(row) for row in logits])

    def _guess(self, states):
        return self.norm(torch.stack([guess(states) for guess in self.guess], 1))
