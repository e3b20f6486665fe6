"""The offline cache on disk.

`cache.json` names the version and the capture spec. A shard is `NAME.states`, its records end to end and
each on a page boundary, and `NAME.index`, a safetensors file of their names, lengths and tokens. The index
is written last, so a shard without one does not exist.
"""

import json
import logging
import mmap
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import lru_cache
from itertools import product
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
from draftsmith.target.fingerprint import is_newer_than
from draftsmith.transport.record import Layout, prefix_names, record_name

VERSION = 2
HEADER = "cache.json"
PAGE = 4096
OPEN_SHARDS = 256  # a large cache has more shards than a process may have open
ADVICE_BYTES = 1 << 20  # the kernel ignores what one call asks for beyond a drive's largest request
LOCATION = np.dtype([("shard", np.int64), ("offset", np.int64), ("rows", np.int64)])  # 0 rows if not cached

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
    written: list[Pack] = []
    with replacing(folder / f"{name}.states") as partial, partial.open("wb") as file:
        for pack, states in packs:
            for document in states.by_document(pack):
                record = torch.zeros(padded(len(document) * layout.token_bytes), dtype=torch.uint8)
                layout.write(record, 0, document)
                file.write(record.numpy().data)
            written.append(pack)
    index = {
        "names": np.concatenate([pack.names for pack in written]),
        "lengths": np.concatenate([pack.lengths for pack in written]),
        "tokens": np.concatenate([pack.tokens for pack in written]).astype(np.int32),
    }
    write_whole(folder / f"{name}.index", save(index))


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

    def locate(self, names: np.ndarray) -> np.ndarray:
        """The LOCATION of each name. A sample cut shorter since it was captured is the start of a record."""
        wanted, order = np.unique(names, return_inverse=True)
        locations = np.zeros(len(wanted), LOCATION)
        for by_prefix in (False, True):
            for shard in range(len(self.shards)):
                if locations["rows"].all():
                    break
                known, records = self._read_index(shard, by_prefix)
                at = np.searchsorted(wanted, known).clip(max=len(wanted) - 1)
                is_new = (wanted[at] == known) & (locations["rows"][at] == 0)
                locations[at[is_new]] = records[is_new]
        return locations[order]

    def _read_index(self, shard: int, by_prefix: bool) -> tuple[np.ndarray, np.ndarray]:
        states = self.shards[shard]
        try:
            with safe_open(states.with_suffix(".index"), "np") as index:
                names, lengths = index.get_tensor("names"), index.get_tensor("lengths")
                tokens = index.get_tensor("tokens") if by_prefix else None
            sizes = padded(lengths * self.layout.token_bytes)
            if states.stat().st_size != sizes.sum():
                raise ValueError(f"it should have {sizes.sum():,} bytes")
        except (OSError, ValueError, SafetensorError) as error:
            raise UserError(
                f"{states} is damaged: {error}. Remove it and its index, and run `draftsmith capture` again."
            ) from None
        records = np.empty(len(names), LOCATION)
        records["shard"], records["offset"], records["rows"] = shard, np.cumsum(sizes) - sizes, lengths
        if tokens is None:
            return names, records
        documents = np.split(tokens, np.cumsum(lengths)[:-1])
        return np.concatenate([prefix_names(each) for each in documents]), records.repeat(lengths)

    def _open_map(self, shard: int) -> Tensor:
        with self.shards[shard].open("rb") as file:
            memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        with suppress(OSError):  # a fault then reads megabytes at once, where the kernel has huge pages
            memory.madvise(mmap.MADV_HUGEPAGE)
        return torch.frombuffer(memory, dtype=torch.uint8)

    def record(self, location: np.void) -> Tensor:
        shard, offset, rows = location.item()
        return self.layout.view(self._map(shard)[offset:], rows)

    def read_ahead(self, location: np.void, slots: Iterable[int], ranges: list[RowRange]) -> None:
        """Have the kernel start reading only these rows. Page faults would read their neighbours too."""
        shard, offset, rows = location.item()
        with self.shards[shard].open("rb", buffering=0) as file:
            for slot, part in product(slots, ranges):
                start = offset + self.layout.offset(rows, slot, part.row)
                stop = start + part.size * self.layout.row_bytes
                for at in range(start, stop, ADVICE_BYTES):
                    os.posix_fadvise(file.fileno(), at, min(ADVICE_BYTES, stop - at), os.POSIX_FADV_WILLNEED)
