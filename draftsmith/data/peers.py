"""The feature caches of SpecForge, speculators and DeepSpec, read where they lie.

Each holds its own tokens and masks, so it stands in for `data.train`. In all, row t belongs to token t.
"""

import gzip
import io
import json
import mmap
import os
import pickle
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from draftsmith.data.sources import Row
from draftsmith.errors import UserError
from draftsmith.recipe.schema import Recipe

DAMAGE = (OSError, EOFError, ValueError, RuntimeError, zlib.error, pickle.UnpicklingError, SafetensorError)


@dataclass(frozen=True)
class Stored:
    place: Path
    tokens: Tensor
    mask: Tensor
    aux: Tensor  # [rows, layers * width], still on disk where the format allows
    final: Tensor | None
    scales: Tensor | None = None  # [rows, 1], which FP8 hidden states are yet to be multiplied by


class PeerCache(ABC):
    is_normed = True  # whether the final hidden state has been through the target's norm
    aux_layers: list[int] | None = None  # where the cache records them

    def __init__(self, folder: Path, files: list[Path], count: int) -> None:
        self.folder, self.files, self.count = folder, files, count

    @abstractmethod
    def _read(self, index: int) -> Stored: ...

    def _place(self, index: int) -> Path:
        return self.files[index]

    def read(self, index: int) -> Stored:
        try:
            stored = self._read(index)
        except KeyError as error:
            raise UserError(f"{self._place(index)} lacks {error}. Capture it again, or remove it.") from None
        except (*DAMAGE, TypeError, AttributeError, IndexError) as error:
            raise UserError(f"{self._place(index)} is damaged: {error}. Capture it again.") from None
        parts = (stored.tokens, stored.mask, stored.aux, stored.final, stored.scales)
        if len(lengths := {len(part) for part in parts if part is not None}) > 1:
            raise UserError(f"{stored.place} has tensors of {sorted(lengths)} rows. Capture it again.")
        return stored

    def identify(self) -> list:
        return [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in self.files]

    def rows(self, limit: int | None) -> Iterator[Row]:
        """Reading them checks every file, before any training."""
        first = self.read(0)
        for index in range(min(self.count, limit or self.count)):
            stored = self.read(index)
            if (stored.final is None) != (first.final is None):
                lacking = stored if stored.final is None else first
                raise UserError(f"{lacking.place} lacks 'target_last_hidden_states', which others have.")
            if (stored.aux.shape[1:], stored.aux.dtype) != (first.aux.shape[1:], first.aux.dtype):
                raise UserError(
                    f"{stored.place} has hidden states of another width or dtype than {first.place}."
                )
            row = {"input_ids": stored.tokens.tolist(), "loss_mask": stored.mask.tolist()}
            yield Row(str(stored.place), index + 1, row)


class SpecForge(PeerCache):
    def _read(self, index: int) -> Stored:
        path = self.files[index]
        is_plain = path.suffix != ".gz"
        source = path if is_plain else io.BytesIO(gzip.decompress(path.read_bytes()))
        saved = torch.load(source, map_location="cpu", weights_only=True, mmap=is_plain)
        if "aux_hidden_state" in saved or "hidden_state" in saved:  # made for Eagle3
            aux, final = saved["aux_hidden_state"], saved["hidden_state"]
        else:
            aux, final = saved["hidden_states"], saved.get("target_last_hidden_states")
        final = None if final is None else final.flatten(0, -2)
        tokens, mask = saved["input_ids"].flatten(), saved["loss_mask"].flatten()
        return Stored(path, tokens, mask, aux.flatten(0, -2), final)


class Speculators(PeerCache):
    is_normed = False

    def __init__(self, folder: Path) -> None:
        from datasets import load_from_disk

        self.table = load_from_disk(str(folder)).with_format(None)
        if missing := {"input_ids", "loss_mask"} - set(self.table.column_names):
            raise UserError(f"The dataset in {folder} lacks the column '{min(missing)}'.")
        named = (folder / "hidden_states" / f"hs_{row}.safetensors" for row in range(len(self.table)))
        self.samples = [(row, path) for row, path in enumerate(named) if path.exists()]
        files = [path for _, path in self.samples] + sorted(folder.glob("*.arrow"))
        super().__init__(folder, files, len(self.samples))

    def _read(self, index: int) -> Stored:
        number, path = self.samples[index]
        row, saved = self.table[number], load_file(path)
        if saved["token_ids"].tolist() != row["input_ids"]:
            raise UserError(f"The 'token_ids' of {path} are not those of row {number} of the dataset.")
        states, mask = saved["hidden_states"], torch.tensor(row["loss_mask"])
        scales = saved["hidden_states_scales"].flatten(1) if states.element_size() == 1 else None
        return Stored(path, saved["token_ids"], mask, states[:, :-1].flatten(1), states[:, -1], scales)


class DeepSpec(PeerCache):
    VERSION = 2
    # The offsets are those of tokens, attention mask, loss mask, aux states and final state.
    RECORD = np.dtype([("id", "<u8"), ("shard", "<u4"), ("rows", "<u4"), ("offsets", "<u8", 5)])

    def __init__(self, folder: Path) -> None:
        path, index_path = folder / "manifest.json", folder / "samples.idx"
        manifest = json.loads(path.read_bytes())
        if missing := {"version", "num_samples", "hidden_size", "target_layer_ids"} - manifest.keys():
            raise UserError(f"{path} lacks '{min(missing)}'.")
        if manifest["version"] != self.VERSION:
            raise UserError(f"{path} has version {manifest['version']}, not {self.VERSION}.")
        self.index = np.fromfile(index_path, self.RECORD)
        if len(self.index) != manifest["num_samples"]:
            raise UserError(f"{index_path} lists {len(self.index)} of {manifest['num_samples']} samples.")
        self.aux_layers: list[int] = [layer + 1 for layer in manifest["target_layer_ids"]]
        self.hidden_size = manifest["hidden_size"]
        self._map = lru_cache(256)(_map_file)
        super().__init__(folder, [index_path, *sorted(folder.glob("shard-*.bin"))], len(self.index))

    def _place(self, index: int) -> Path:
        return self.folder / f"shard-{self.index[index]['shard']:05d}.bin"

    def _read(self, index: int) -> Stored:
        path = self._place(index)
        _, _, rows, offsets = self.index[index].item()

        def field(number: int, dtype: torch.dtype, width: int = 1) -> Tensor:
            data, offset = self._map(path), int(offsets[number])
            return torch.frombuffer(data, dtype=dtype, count=rows * width, offset=offset).view(rows, width)

        aux = field(3, torch.bfloat16, len(self.aux_layers) * self.hidden_size)
        final = field(4, torch.bfloat16, self.hidden_size)
        return Stored(path, field(0, torch.int32)[:, 0], field(2, torch.uint8)[:, 0], aux, final)


def _map_file(path: Path) -> Any:
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)


def find_peer_cache(recipe: Recipe) -> PeerCache | None:
    """The cache that `data.train` names, if the recipe trains from one."""
    folder = Path(os.path.expanduser(recipe.data.train[0]))  # noqa: PTH111
    if recipe.engine.backend != "cache" or not folder.is_dir():
        return None
    cache: PeerCache
    try:
        if (folder / "samples.idx").exists():
            cache = DeepSpec(folder)
        elif (folder / "hidden_states").is_dir() and (folder / "state.json").exists():
            cache = Speculators(folder)
        elif paths := sorted([*folder.rglob("*.ckpt"), *folder.rglob("*.ckpt.gz")]):
            cache = SpecForge(folder, paths, len(paths))
        else:
            return None
    except DAMAGE as error:
        raise UserError(f"Cannot read the cache in {folder}: {error}") from None
    if not cache.count:
        raise UserError(f"{folder} holds no hidden states.")
    if len(recipe.data.train) > 1 or recipe.data.validation or recipe.data.regenerate:
        raise UserError(f"{folder} brings its own tokens. Give no other source, and no data.regenerate.")
    return cache
