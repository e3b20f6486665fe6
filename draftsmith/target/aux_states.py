"""Reading aux layers from a running target, as the engines hand them to a draft."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

from draftsmith.target.info import TargetInfo

STREAM_KEYS = ("hc_mult", "hc_count", "altup_num_inputs")


def residual_streams(info: TargetInfo) -> int:
    return max(info.setting(key, 1) for key in STREAM_KEYS)


def layer_input(args: tuple, kwargs: dict) -> Tensor:
    return args[0] if args else kwargs["hidden_states"]


def merge_streams(states: Tensor) -> Tensor:
    """Of streams on an axis of their own, both engines take the mean."""
    return states.mean(2) if states.dim() == 4 else states


@contextmanager
def tapping(
    layers: Iterable[nn.Module], boundaries: Sequence[int], take: Callable[[int, Tensor], None]
) -> Iterator[None]:
    """For one pass, `take` gets each boundary's index in `boundaries` and its [batch, rows, hidden size].

    Boundaries count the layers as they run, so a layer that a model loops over counts each time.
    """
    slots, calls = {boundary: slot for slot, boundary in enumerate(boundaries)}, itertools.count()

    def enter(layer: nn.Module, args: tuple, kwargs: dict) -> None:
        if (slot := slots.get(next(calls))) is None:
            return
        states = layer_input(args, kwargs)
        # Qwen4 lays its streams side by side, and SGLang takes the mix of them that attention reads.
        if mixer := getattr(layer, "attn_hyper_connection", None):

            def take_mix(module: nn.Module, inputs: tuple, output: Any) -> None:
                once.remove()
                take(slot, output[0])

            once = hooks.enter_context(mixer.register_forward_hook(take_mix))
        else:
            take(slot, merge_streams(states))

    with ExitStack() as hooks:
        for layer in itertools.islice(layers, max(boundaries, default=-1) + 1):
            hooks.enter_context(layer.register_forward_pre_hook(enter, with_kwargs=True))
        yield
