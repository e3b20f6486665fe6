"""Served acceptance against ours. A draft that an engine computes wrongly still gives the right text."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from draftsmith.bench.replay import Pass
from draftsmith.errors import UserError
from draftsmith.evaluate.decode import Verifier, decode
from draftsmith.evaluate.loading import load_models
from draftsmith.formats import Checkpoint
from draftsmith.host import format_size, host_memory
from draftsmith.ops.device import default_device
from draftsmith.plan.target import EmptyTarget
from draftsmith.recipe.schema import TargetSection
from draftsmith.target.generate import GenerationRequest
from draftsmith.target.info import read_target
from draftsmith.target.sampling import Sampling

TOLERANCE = 0.05  # of the acceptance length; for rounding that changes a draft's guess
MIN_AGREEMENT = 0.9  # share of served tokens that are our target's first choice


class _Follower(Verifier):
    """Decides on the served answer's tokens, so that a near tie cannot send the two texts apart."""

    def __init__(self, served: list[int], device: torch.device) -> None:
        super().__init__(Sampling(), False, torch.Generator(device))
        self.rest = torch.tensor(served, device=device)
        self.agreed = 0

    def verify(self, logits: Tensor, proposed: Tensor) -> Tensor:
        known = self.rest[: len(logits), None]  # past the answer's end, our own target decides
        decided = super().verify(logits.scatter(1, known, torch.inf), proposed)
        passed, self.rest = self.rest[: len(decided)], self.rest[len(decided) :]
        self.agreed += int((logits[: len(passed)].argmax(-1) == passed).sum())
        return decided


def compare(
    section: TargetSection, checkpoint: Checkpoint, requests: Sequence[GenerationRequest], served: Pass
) -> dict[str, Any]:
    """Draft along the greedy answers of `served` here, with as many tokens a round."""
    assert served.acceptance
    info, device, depth = read_target(section), default_device(), len(served.acceptance.accepted)
    weights = EmptyTarget(section, info, device.type == "cuda").whole.total
    free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else host_memory()
    if weights > 0.9 * free:
        raise UserError(f"The target's {format_size(weights)} do not fit in one process here.")
    target, draft = load_models(section, replace(checkpoint, config=replace(checkpoint.config, depth=depth)))
    accepted, agreed = [], 0
    for request, answer in zip(requests, served.answers, strict=True):
        follower = _Follower(answer, device)
        accepted += decode(target, draft, request.prompt, follower, len(answer), ()).accepted
        agreed += follower.agreed
    return {
        "draft_tokens": depth,
        "rounds": served.acceptance.rounds,
        "served": served.acceptance.length,
        "ours": 1 + sum(accepted) / max(len(accepted), 1),
        "agreement": agreed / served.tokens,
    }


def differences(comparison: dict[str, Any]) -> list[str]:
    served, ours, agreement = (comparison[key] for key in ("served", "ours", "agreement"))
    if agreement < MIN_AGREEMENT:
        return [
            f"Only {agreement:.0%} of the served greedy tokens are the target's first choice here. The "
            "server runs other weights, or quantises them heavily."
        ]
    if abs(served - ours) > TOLERANCE * ours:
        return [
            f"Served acceptance length is {served:.2f}, but {ours:.2f} in Draftsmith on the same answers. "
            "The engine computes the draft differently, or serves another one. If the draft is from another "
            "trainer, try `draftsmith convert`."
        ]
    return []
