"""The offline cache on disk.

`cache.json` names the version and the capture spec. A shard is `NAME.states`, its records end to end and
each on a page boundary, and `NAME.index`, a safetensors file of their names, lengths and tokens. A record
borrows its first `shared` rows, with their tokens, from an earlier one of the shard, which `parents` names.
The index is written last, so a shard without one does not exist.
"""

import json
import logging
import mmap
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict
from functools import lru_cache
from itertools import chain, pairwise, product
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save
from torch import Tensor

from draftsmith.atomic import replacing, write_whole
from draftsmith.data.corpus import Corpus
from draftsmith.data.pack import Pack
from draftsmith.errors import UserError
from draftsmith.features.reading import RowRange
from draftsmith.features.source import HiddenStates
from draftsmith.ops.device import take_rows
from draftsmith.prefixes import Forest, PrefixIndex
from draftsmith.target.fingerprint import is_newer_than
from draftsmith.transport.record import Layout, prefix_names, record_name

VERSION = 2
HEADER = "cache.json"
PAGE = 4096
OPEN_SHARDS = 256  # a large cache has more shards than a process may have open
ADVICE_BYTES = 1 << 20  # the kernel ignores what one call asks for beyond a drive's largest request
NO_RECORDS = Forest.unshared(np.empty(0, np.int64))

logger = logging.getLogger(__name__)


def padded(size: Any) -> Any:
    return -(-size // PAGE) * PAGE


def sample_names(corpus: Corpus) -> np.ndarray:
    return np.array([record_name(corpus.tokens(i)) for i in range(len(corpus.lengths))], np.uint64)


def describe(layout: Layout, model: str, fingerprint: str) -> dict[str, Any]:
    return {
        "version": VERSION,
        "aux_layers": list(layout.aux_layers),
        "width": layout.hidden_size,
        "weights": fingerprint,
        "model": model,
        "dtype": str(layout.dtype).removeprefix("torch."),
        "fp8": layout.fp8,
    }


def create(folder: Path, header: dict[str, Any]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "cache.lock"):
        if not (folder / HEADER).exists():
            if other := next(folder.glob("*.index"), None):
                raise UserError(
                    f"{other} is not from a cache, or its {HEADER} is lost. Set another cache.dir."
                )
            write_whole(folder / HEADER, json.dumps(header, indent=1).encode())


def write_shard(folder: Path, name: str, layout: Layout, packs: Iterable[tuple[Pack, HiddenStates]]) -> None:
    names: list[int] = []
    own_tokens: list[np.ndarray] = []
    prefixes = PrefixIndex(lambda record, _: own_tokens[record])
    with replacing(folder / f"{name}.states") as partial, partial.open("wb") as file:
        for pack, states in packs:
            slots = states.by_slot()
            for path in pack.split(pack.paths):
                rows = path[prefixes.add(pack.tokens[path]) :]
                own_tokens.append(pack.tokens[rows])
                record = torch.zeros(padded(len(rows) * layout.token_bytes), dtype=torch.uint8)
                layout.write(record, len(rows), 0, take_rows(slots, rows))
                file.write(record.numpy().data)
            names += pack.names.tolist()
    index: dict[str, np.ndarray] = {
        "names": np.array(names, np.uint64),
        "tokens": np.concatenate(own_tokens).astype(np.int32),
    }
    write_whole(folder / f"{name}.index", save(index | asdict(prefixes.forest())))


def _check_target(
    folder: Path, header: dict[str, Any], wanted: dict[str, Any], old_fingerprint: Callable[[], str]
) -> None:
    is_old = header["version"] == 1
    if header["weights"] != (old_fingerprint() if is_old else wanted["weights"]):
        raise UserError(
            f"{folder} holds hidden states of '{header['model']}' as it was at the capture, and "
            f"'{wanted['model']}' has other weights, settings or end tokens. Capture into another cache.dir, "
            "or set target.model to the model that made the cache."
        )
    # The old fingerprint also passes some fine-tunes, so upgrade only for the target that the cache names.
    if is_old and is_newer_than(wanted["model"], folder / HEADER):
        logger.warning(
            "The weights of '%s' are newer than the cache in %s, whose format cannot show every change to "
            "them. If they have changed, capture into another cache.dir.",
            wanted["model"],
            folder,
        )
    elif is_old and header["model"] == wanted["model"]:
        upgraded = header | {"version": VERSION, "weights": wanted["weights"]}
        with suppress(OSError), FileLock(folder / "cache.lock"):  # the cache may be read-only
            write_whole(folder / HEADER, json.dumps(upgraded, indent=1).encode())


class CacheFiles:
    def __init__(
        self,
        folder: Path,
        wanted: dict[str, Any],
        fixed: Iterable[str] = (),
        old_fingerprint: Callable[[], str] = lambda: "",
    ) -> None:
        """The header must match `wanted` in its target, layers and hidden size, and in the `fixed` keys."""
        try:
            header = json.loads((folder / HEADER).read_bytes())
            if header["version"] not in (1, VERSION):
                raise UserError(f"{folder} is a cache of version {header['version']}. Upgrade Draftsmith.")
            for key in ("aux_layers", "width", *fixed):
                if header[key] != wanted[key]:
                    raise UserError(
                        f"{folder} is a cache of '{header['model']}' with {key} {header[key]}, and this "
                        f"run needs {wanted[key]}. Change the recipe, or capture into another cache.dir."
                    )
            _check_target(folder, header, wanted, old_fingerprint)
            dtype = getattr(torch, header["dtype"])
            self.layout = Layout(tuple(header["aux_layers"]), header["width"], dtype, header["fp8"])
        except FileNotFoundError:
            raise UserError(f"{folder} holds no cache. Run `draftsmith capture`, or set cache.dir.") from None
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise UserError(
                f"{folder / HEADER} is damaged, or not from Draftsmith ({error!r}). Restore it, or capture "
                "into another cache.dir."
            ) from None
        self.shards = [path.with_suffix(".states") for path in sorted(folder.glob("*.index"))]
        self._map = lru_cache(OPEN_SHARDS)(self._open_map)
        names, forests = zip(
            (np.empty(0, np.uint64), NO_RECORDS), *map(self._read_index, self.shards), strict=True
        )
        self._names, self.forest = np.concatenate(names), Forest.concatenate(forests)
        self._firsts = np.cumsum(list(map(len, names)))  # each shard's first record, and the end
        self._offsets = np.append(0, np.cumsum(padded(self.forest.own * self.layout.token_bytes)))

    def locate(self, names: np.ndarray) -> np.ndarray:
        """The record of each name, or -1. A sample cut shorter since its capture is the start of a record."""
        wanted, order = np.unique(names, return_inverse=True)
        found = np.full(len(wanted), -1)
        for known, records in chain([(self._names, np.arange(len(self._names)))], self._prefixes()):
            at = np.searchsorted(wanted, known).clip(max=len(wanted) - 1)
            is_new = (wanted[at] == known) & (found[at] < 0)
            found[at[is_new]] = records[is_new]
            if (found >= 0).all():
                break
        return found[order]

    def _read_index(self, states: Path) -> tuple[np.ndarray, Forest]:
        try:
            with safe_open(states.with_suffix(".index"), "np") as index:
                names, forest = index.get_tensor("names"), Forest.unshared(index.get_tensor("lengths"))
                if "shared" in index.keys():  # noqa: SIM118
                    forest = Forest(forest.lengths, index.get_tensor("parents"), index.get_tensor("shared"))
            size = padded(forest.own * self.layout.token_bytes).sum()
            if states.stat().st_size != size:
                raise ValueError(f"it should have {size:,} bytes")
        except (OSError, ValueError, SafetensorError) as error:
            raise UserError(
                f"{states} is damaged: {error}. Remove it and its index, and run `draftsmith capture` again."
            ) from None
        return names, forest

    def _prefixes(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """For each shard: the name of the prefix that ends at each of its rows, and that row's record."""
        for states, (first, last) in zip(self.shards, pairwise(self._firsts), strict=True):
            forest = self._read_index(states)[1]
            with safe_open(states.with_suffix(".index"), "np") as index:
                own = np.split(index.get_tensor("tokens"), np.cumsum(forest.own)[:-1])
            names = [
                prefix_names(forest.join(i, own.__getitem__))[start:] for i, start in enumerate(forest.shared)
            ]
            yield np.concatenate(names), np.arange(first, last).repeat(forest.own)

    def place(self, record: int) -> tuple[int, int, int]:
        """Its shard, its offset there and its rows."""
        shard = int(np.searchsorted(self._firsts, record, side="right")) - 1
        return (
            shard,
            int(self._offsets[record] - self._offsets[self._firsts[shard]]),
            int(self.forest.own[record]),
        )

    def _open_map(self, shard: int) -> Tensor:
        with self.shards[shard].open("rb") as file:
            memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        with suppress(OSError):  # a fault then reads megabytes at once, where the kernel has huge pages
            memory.madvise(mmap.MADV_HUGEPAGE)
        return torch.frombuffer(memory, dtype=torch.uint8)

    def view(self, record: int) -> Tensor:
        shard, offset, rows = self.place(record)
        return self.layout.view(self._map(shard)[offset:], rows)

    def read_ahead(self, record: int, slots: Iterable[int], ranges: list[RowRange]) -> None:
        """Have the kernel start reading only these rows. Page faults would read their neighbours too."""
        shard, offset, rows = self.place(record)
        with self.shards[shard].open("rb", buffering=0) as file:
            for slot, part in product(slots, ranges):
                start = offset + self.layout.offset(rows, slot, part.row)
                stop = start + part.size * self.layout.row_bytes
                for at in range(start, stop, ADVICE_BYTES):
                    os.posix_fadvise(file.fileno(), at, min(ADVICE_BYTES, stop - at), os.POSIX_FADV_WILLNEED)
