"""Before any training: is each engine the one that this run needs, and are its states its own?"""

from functools import partial

import numpy as np

from draftsmith.data.pack import Pack
from draftsmith.engines.record import record_name
from draftsmith.engines.source import Request
from draftsmith.engines.stream.client import Replica
from draftsmith.engines.stream.source import RETRIES, StreamSource
from draftsmith.engines.stream.store import Lost, object_key
from draftsmith.engines.stream.writer import describe
from draftsmith.errors import UserError

PROBES, PROBE_ROWS = 8, 64
TOLERANCE = 0.05  # of the way from the best logit down to the mean: rounding may break a near tie


def verify(source: StreamSource, longest: np.ndarray, pack_rows: int) -> None:
    """Tries every replica on some prefixes of the longest sample, which together fit in a pack."""
    most = min(len(longest), PROBE_ROWS, pack_rows // PROBES)
    prefixes = [longest[:length] for length in np.unique(np.linspace(1, max(most, 1), PROBES).astype(int))]
    pack = Pack.of(range(len(prefixes)), prefixes, prefixes)
    for replica in source.replicas.all:
        for tries_left in range(RETRIES, -1, -1):
            try:
                _probe(source, replica, pack, len(longest))
                break
            except Lost as error:
                if not tries_left:
                    raise UserError(
                        f"The engine at {replica.url} cannot capture: {error}.{source.explain()}"
                    ) from None


def _probe(source: StreamSource, replica: Replica, pack: Pack, longest: int) -> None:
    with source.capture(replica, pack, True, partial(_check, source, replica, longest)) as (key, next_tokens):
        for tokens in pack.split():
            rows = source.store.size(object_key(key, record_name(tokens), 0)) / source.layout.row_bytes
            if rows != len(tokens):
                raise Lost(f"it sent {rows:g} rows for {len(tokens)} tokens")
        last_rows = pack.starts + pack.lengths - 1
        final = source.read(key, Request(pack, last_rows, last_rows)).final
    assert final is not None
    logits = source.teacher.logits(final).float().cpu()
    best, chosen = logits.amax(1), logits[range(len(logits)), list(next_tokens.values())]
    if not (best - chosen <= TOLERANCE * (best - logits.mean(1))).all():
        raise UserError(
            f"The engine at {replica.url} chooses other tokens than its own final states give, so a draft "
            "would learn from a wrong teacher. Use another engine.backend for this target."
        )


def _check(source: StreamSource, replica: Replica, longest: int, theirs: dict) -> None:
    for fact, ours in describe(source.replicas.backend, source.layout, source.ends.fingerprint).items():
        if theirs.get(fact) != ours:
            raise UserError(
                f"The engine at {replica.url} runs '{theirs.get('model')}' with {fact} {theirs.get(fact)}, "
                f"and this run needs {ours}. Start it from the same recipe."
            )
    if theirs["longest"] < longest:
        raise UserError(
            f"The engine at {replica.url} takes {theirs['longest']:,} tokens, and the longest sample has "
            f"{longest:,}. Start it with data.max_length={longest} or more."
        )
