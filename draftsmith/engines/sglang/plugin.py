"""SGLang returns hidden states as JSON, and only for a prompt's last chunk. This sends all over Mooncake."""

from collections.abc import Callable
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import torch
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from sglang.srt.runtime_context import get_exec, get_parallel
from torch import Tensor

from draftsmith.transport.record import Layout
from draftsmith.transport.writer import RecordWriter, Settings, Ticket, first_wanted_row

PROCESSOR = "sglang.srt.managers.scheduler_components.batch_result_processor.SchedulerBatchResultProcessor"
REQUEST = "sglang.srt.managers.schedule_batch.Req"
SETUP = "sglang.srt.model_executor.model_runner_components.attention_backend_setup"

_chunks: WeakKeyDictionary[Any, list[Tensor]] = WeakKeyDictionary()


def register() -> None:
    HookRegistry.register(f"{PROCESSOR}._append_prefill_hidden_states", _on_chunk, HookType.AROUND)
    HookRegistry.register(f"{SETUP}.configure_aux_hidden_state_capture", _shift_layers, HookType.AFTER)
    HookRegistry.register(f"{REQUEST}._compute_max_prefix_len", _limit_prefix, HookType.AROUND)


def _ticket(request: Any) -> Ticket | None:
    return (request.sampling_params.custom_params or {}).get("draftsmith")


def _limit_prefix(original: Callable[..., int], request: Any, input_len: int) -> int:
    """The radix cache holds no hidden states, so it may serve only the rows that are not wanted."""
    limit, ticket = original(request, input_len), _ticket(request)
    return min(limit, first_wanted_row(ticket, request.origin_input_ids)) if ticket else limit


def _shift_layers(result: None, *, model: Any, eagle_aux_hidden_state_layer_ids: Any, **others: Any) -> None:
    """An id means a layer's output. Unless the first is 1, the Eagle3 hook of DeepSeek's family takes it for
    the layer's input. The family's DFlash hook captures the same states, and always counts correctly."""
    ids = eagle_aux_hidden_state_layer_ids
    if ids and any(getattr(module, "layers_to_capture", None) == list(ids) for module in model.modules()):
        model.set_dflash_layers_to_capture(ids)


@cache
def _writer(width: int, dtype: torch.dtype) -> RecordWriter:
    outputs_of = sorted(get_exec().features.return_aux_hidden_state_layer_ids or ())
    return RecordWriter(Settings.from_environment(), Layout(tuple(i + 1 for i in outputs_of), width, dtype))


def _on_chunk(original: Callable[..., int], processor: Any, **chunk: Any) -> int:
    """Runs for each request of each prefill batch. `store` is true for a request's last chunk."""
    request, output = chunk["req"], chunk["logits_output"]
    if not (ticket := _ticket(request)):
        return original(processor, **chunk)
    if get_parallel().attn_tp_rank == 0:
        rows = slice(chunk["hidden_state_offset"], chunk["hidden_state_offset"] + chunk["extend_input_len"])
        # With no aux layer, the first are the final states, and there are no others.
        parts = [each[rows] for each in (output.hidden_states, output.last_hidden_states) if each is not None]
        final = parts[-1]
        states = torch.cat([part.to(final.device) for part in parts], 1)
        _chunks.setdefault(request, []).append(states.unflatten(1, (-1, final.shape[1])))
        if chunk["store"]:
            tokens = list(request.origin_input_ids)
            wanted = len(tokens) - first_wanted_row(ticket, tokens)
            states = torch.cat(_chunks.pop(request))[-wanted:]  # a retracted request starts over
            _writer(final.shape[1], final.dtype).write(ticket, [tokens], 0, states)
    return original(processor, **chunk | {"store": False})
