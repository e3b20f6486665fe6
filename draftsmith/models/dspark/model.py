"""DSpark: DFlash with a Markov head, which lets each draft token depend on the one before, and a head
that estimates the chance of its acceptance."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from draftsmith.models.dflash.model import DFlash
from draftsmith.models.draft import Draw
from draftsmith.models.dspark.config import DSparkConfig
from draftsmith.models.linear import Linear, Module, Role
from draftsmith.ops.device import upcast
from draftsmith.ops.losses import Scores
from draftsmith.target.teacher import Teacher


class MarkovHead(Module):
    is_optional = True

    def __init__(self, config: DSparkConfig) -> None:
        super().__init__()
        self.kind, rank = config.markov_head_type, config.markov_rank
        self.markov_w1 = nn.Embedding(config.vocab_size, rank)
        self.markov_w2 = Linear(rank, config.draft_vocab_size, Role.DRAFT_VOCABULARY)
        # No bias at first, so a DFlash draft keeps its logits. Zeroing both would stall the head.
        nn.init.normal_(self.markov_w1.weight, std=rank**-0.5)
        nn.init.zeros_(self.markov_w2.weight)
        if self.kind == "gated":
            self.gate_proj = Linear(config.hidden_size + rank, rank, bias=True)
        if self.kind == "rnn":
            self.joint_proj = Linear(config.hidden_size + 2 * rank, 3 * rank, bias=True)

    def forward(
        self, hidden: Tensor, previous: Tensor, memory: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The logit bias of [rounds, slots], and the recurrent state after the last slot."""
        latent = self.markov_w1(previous)
        memory = torch.zeros_like(latent[:, 0]) if memory is None else memory
        if self.kind == "gated":
            latent = latent * self.gate_proj(torch.cat([hidden, latent], -1)).sigmoid()
        if self.kind == "rnn":
            outputs = []
            for embedded, state in zip(latent.unbind(1), hidden.unbind(1), strict=True):
                gate, fresh, output = self.joint_proj(torch.cat([memory, embedded, state], -1)).chunk(3, -1)
                memory = torch.lerp(fresh.tanh(), memory, gate.sigmoid())
                outputs.append(output.tanh())
            latent = torch.stack(outputs, 1)
        return self.markov_w2(latent), memory


class ConfidenceHead(Module):
    is_optional = True

    def __init__(self, config: DSparkConfig) -> None:
        super().__init__()
        inputs = config.hidden_size + (config.markov_rank if config.confidence_with_markov else 0)
        self.proj = Linear(inputs, 1, bias=True)


class DSpark(DFlash):
    config_class = DSparkConfig
    config: DSparkConfig

    def __init__(self, config: DSparkConfig, teacher: Teacher) -> None:
        super().__init__(config, teacher)
        self.markov_head = MarkovHead(config)
        if config.confidence_head:
            self.confidence_head = ConfidenceHead(config)

    @property
    def needs_overlap(self) -> bool:
        return self.config.confidence_head

    def logits(self, hidden: Tensor, previous: Tensor) -> Tensor:
        return self.head(hidden) + self.markov_head(hidden, previous)[0]

    def refine(self, hidden: Tensor, previous: Tensor, logits: Tensor, scores: Scores) -> Scores:
        if not self.config.confidence_head:
            return scores
        assert scores.overlap is not None
        confidence = self._confidence_logit(hidden, previous)
        loss = F.binary_cross_entropy_with_logits(confidence, scores.overlap, reduction="none")
        return scores._replace(extra_loss=loss)

    def _confidence_logit(self, hidden: Tensor, previous: Tensor) -> Tensor:
        if self.config.confidence_with_markov:
            hidden = torch.cat([hidden, self.markov_head.markov_w1(previous)], -1)
        return upcast(self.confidence_head.proj(hidden)[..., 0])

    def _draw_block(self, hidden: Tensor, anchor: Tensor, draw: Draw, min_confidence: float) -> list[Tensor]:
        tokens, memory = [anchor], None
        is_cut = min_confidence > 0 and self.config.confidence_head
        for state, logits in zip(hidden[:, None, None], self.head(hidden), strict=True):
            previous = tokens[-1].view(1, 1)
            # Decided before the token is drawn: a cut that saw the token would bias the output.
            if is_cut and self._confidence_logit(state, previous).sigmoid() < min_confidence:
                break
            bias, memory = self.markov_head(state, previous, memory)
            tokens.append(draw(self.over_target_ids(logits + bias[0, 0])))
        return tokens[1:]
