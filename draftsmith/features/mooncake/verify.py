"""Before any training: is each engine the one that this run needs, and are its states the target's?"""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from draftsmith.data.pack import Pack
from draftsmith.engines.replica import Replica
from draftsmith.errors import UserError
from draftsmith.features.mooncake.receiver import StreamSource
from draftsmith.features.source import StatesRequest
from draftsmith.prefixes import MIN_SHARED
from draftsmith.target.teacher import median_error
from draftsmith.transport.store import Lost, object_key
from draftsmith.transport.writer import describe

PROBES, PROBE_ROWS = 8, MIN_SHARED  # so no probe borrows from another
TOLERANCE = 0.05  # of the way from the best logit down to the mean: rounding may break a near tie


def probe_tokens(longest: np.ndarray, pack_rows: int) -> np.ndarray:
    """A prefix of the longest sample, so short that all probes together fit in a pack."""
    return longest[: max(min(PROBE_ROWS, pack_rows // PROBES), 1)]


def verify(
    source: StreamSource, tokens: np.ndarray, longest: int, tries: int, reference: Sequence[Tensor] = ()
) -> None:
    """Tries every replica on prefixes of the tokens. `reference` has their states at the first boundaries."""
    prefixes = [tokens[:length] for length in np.unique(np.linspace(1, len(tokens), PROBES).astype(int))]
    pack = Pack.of(range(len(prefixes)), prefixes, prefixes)
    for replica in source.replicas.all:
        for attempt in range(1, tries + 1):
            try:
                aux = _probe(source, replica, pack, longest)
            except Lost as error:
                if attempt == tries:
                    raise UserError(
                        f"The engine at {replica.name} cannot capture: {error}.{source.explain()}"
                    ) from None
            else:
                _check_values(source, replica, aux[-len(tokens) :], reference)
                break


def _probe(source: StreamSource, replica: Replica, pack: Pack, longest: int) -> Tensor:
    """The aux hidden states of all rows."""
    check = partial(_check_description, source, replica, longest)
    with source.capture(replica, pack, True, check) as (key, next_tokens):
        for name, length in zip(pack.names.tolist(), pack.lengths.tolist(), strict=True):
            rows = source.store.size(object_key(key, name, 0)) / source.layout.row_bytes
            if rows != length:
                raise Lost(f"it sent {rows:g} rows for {length} tokens")
        states = source.read(key, StatesRequest(pack, np.arange(len(pack.tokens)), pack.last_rows))
    assert states.final is not None
    logits = source.teacher.logits(states.final).float().cpu()
    best, chosen = logits.amax(1), logits[range(len(logits)), list(next_tokens.values())]
    if not (best - chosen <= TOLERANCE * (best - logits.mean(1))).all():
        raise UserError(
            f"The engine at {replica.name} chooses other tokens than its own final states give, so a draft "
            "would learn from a wrong teacher. Use another engine.backend for this target."
        )
    return states.aux.cpu()


def _check_values(source: StreamSource, replica: Replica, aux: Tensor, reference: Sequence[Tensor]) -> None:
    layout = source.layout
    for boundary, states in zip(layout.aux_layers, aux.split(layout.hidden_size, 1), strict=False):
        if boundary >= len(reference):
            return
        error = median_error(states, reference[boundary])
        # Rounding and quantisation change a state far less than one layer does.
        one_layer = median_error(reference[boundary - 1], reference[boundary])
        if error > max(one_layer / 2, 4 * torch.finfo(layout.dtype).eps):
            raise UserError(
                f"The states that the engine at {replica.name} gives for aux layer {boundary} are "
                f"{error:.0%} away from the target's own, where one layer changes them by {one_layer:.0%}. "
                "A draft would learn from wrong inputs. Use another engine.backend for this target, or "
                "remove what changes the model from engine.args."
            )


def _check_description(source: StreamSource, replica: Replica, longest: int, theirs: dict) -> None:
    fingerprint = source.embedding_and_head.fingerprint
    for fact, ours in describe(source.replicas.engine.key, source.layout, fingerprint).items():
        if theirs.get(fact) != ours:
            raise UserError(
                f"The engine at {replica.name} runs '{theirs.get('model')}' with {fact} {theirs.get(fact)}, "
                f"and this run needs {ours}. Start it from the same recipe."
            )
    if theirs["longest"] < longest:
        raise UserError(
            f"The engine at {replica.name} takes {theirs['longest']:,} tokens, and the longest sample has "
            f"{longest:,}. Start it with data.max_length={longest} or more."
        )
