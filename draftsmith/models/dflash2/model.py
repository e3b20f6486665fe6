"""DFlash2: DFlash with short convolutions along the block, and a selector that picks each draft token among
its slot's best, given the token before it. Both start as the identity."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from draftsmith.models.dflash.model import BlockLayer, DFlash
from draftsmith.models.dflash2.config import DFlash2Config
from draftsmith.models.draft import Draw
from draftsmith.models.linear import Linear, Module, Role
from draftsmith.ops.device import upcast
from draftsmith.ops.losses import Scores
from draftsmith.target.teacher import Teacher


def _convolve(blocks: Tensor, base: Tensor, offsets: Tensor, side: int) -> Tensor:
    """Tap t of slot j reads slot j - t. Its weight is one per channel plus an offset per channel group."""
    taps, groups = offsets.shape[-2:]
    grouped = upcast(blocks).unflatten(-1, (groups, -1))  # [blocks, slots, groups, channels]
    weights = upcast(base[side]).unflatten(-1, (groups, -1))
    output = torch.zeros_like(grouped)
    for tap in range(taps):
        shifted = F.pad(grouped, (0, 0, 0, 0, tap, -tap))
        output = output + (weights[tap] + offsets[:, :, side, tap, :, None]) * shifted
    return output.flatten(-2).to(blocks.dtype)


class BlockConvolution(Module):
    """Convolves a sublayer's input and its output. The input sets the offsets of both."""

    is_optional = True

    def __init__(self, config: DFlash2Config) -> None:
        super().__init__()
        self.taps = config.conv_kernel_size
        self.base_kernel = nn.Parameter(torch.zeros(2, self.taps, config.hidden_size))
        groups = config.hidden_size // config.conv_group_size
        self.kernel_projection = Linear(config.hidden_size, 2 * self.taps * groups, Role.LAYER)
        nn.init.ones_(self.base_kernel[:, 0])
        nn.init.zeros_(self.kernel_projection.weight)

    def forward(self, states: Tensor, sublayer: Callable[[Tensor], Tensor], slots: int) -> Tensor:
        offsets = self.kernel_projection(states).view(len(states) // slots, slots, 2, self.taps, -1)

        def convolve(rows: Tensor, side: int) -> Tensor:
            blocks = rows.unflatten(0, (-1, slots))
            return self.backend.fused(_convolve, blocks, self.base_kernel, offsets, side).flatten(0, 1)

        return convolve(sublayer(convolve(states, 0)), 1)


class ConvolvedLayer(BlockLayer):
    def __init__(self, config: DFlash2Config) -> None:
        super().__init__(config)
        self.attention_conv, self.mlp_conv = BlockConvolution(config), BlockConvolution(config)

    def forward(
        self, states: Tensor, update: Tensor | None, attention: Callable[[Tensor], Tensor], slots: int
    ) -> tuple[Tensor, Tensor]:
        states, normed = self.input_layernorm.after_adding(states, update)
        update = self.attention_conv(normed, attention, slots)
        states, normed = self.post_attention_layernorm.after_adding(states, update)
        return states, self.mlp_conv(normed, self.mlp, slots)


class Selector(Module):
    is_optional = True

    def __init__(self, config: DFlash2Config) -> None:
        super().__init__()
        shape, scale = (config.vocab_size, config.selector_rank), config.selector_rank**-0.5
        self.predecessor_codebook = nn.Parameter(torch.randn(shape) * scale)
        self.successor_codebook = nn.Parameter(torch.randn(shape) * scale)
        self.hidden_projection = Linear(config.hidden_size, config.selector_rank)
        nn.init.zeros_(self.hidden_projection.weight)

    def forward(self, hidden: Tensor, previous: Tensor, candidates: Tensor) -> Tensor:
        """What to add to the logit of each candidate."""
        query = F.embedding(previous, self.predecessor_codebook) * self.hidden_projection(hidden)
        successors = upcast(F.embedding(candidates, self.successor_codebook))
        return (successors * upcast(query)[..., None, :]).sum(-1)


class DFlash2(DFlash):
    config_class = DFlash2Config
    config: DFlash2Config
    layer_class = ConvolvedLayer

    def __init__(self, config: DFlash2Config, teacher: Teacher) -> None:
        super().__init__(config, teacher)
        self.candidate_selector = Selector(config)

    def refine(self, hidden: Tensor, previous: Tensor, logits: Tensor, scores: Scores) -> Scores:
        unary, candidates = logits.topk(self.config.selector_top_k)
        selected = upcast(unary) + self.candidate_selector(hidden, previous, candidates)
        # A slot whose label is no candidate is lost whatever the selector does, and teaches it nothing.
        loss = -(selected.log_softmax(-1) * (candidates == scores.labels[..., None])).sum(-1)
        guesses = candidates.gather(-1, selected.argmax(-1, keepdim=True))[..., 0]
        return scores._replace(extra_loss=loss, guesses=guesses)

    def _draw_block(self, hidden: Tensor, anchor: Tensor, draw: Draw, min_confidence: float) -> list[Tensor]:
        tokens, logits = [anchor], upcast(self.head(hidden))
        for state, unary, candidates in zip(hidden, *logits.topk(self.config.selector_top_k), strict=True):
            selected = unary + self.candidate_selector(state[None], tokens[-1].view(1), candidates[None])[0]
            tokens.append(draw(torch.full_like(logits[0], -torch.inf).index_copy_(0, candidates, selected)))
        return tokens[1:]
