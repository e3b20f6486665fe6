"""The target's files, in a folder or on the Hub. Of a model on the Hub, only what is read is downloaded."""

import json
import os
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import torch
from huggingface_hub import get_hf_file_metadata, hf_hub_url, try_to_load_from_cache
from huggingface_hub.utils import build_hf_headers, http_stream_backoff
from safetensors import safe_open
from torch import Tensor
from transformers.utils import cached_file, has_file

from draftsmith.errors import UserError

# In the order in which transformers looks for them.
ENTRY_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
MODEL_SUFFIXES = (".safetensors", ".bin", ".json", ".jinja", ".model", ".py")
MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit

Read = Callable[[int, int], bytes]  # takes an offset and a size


@dataclass(frozen=True)
class StoredTensor:
    """A tensor as a range of bytes, which can be sampled without loading or downloading its file."""

    name: str
    shape: tuple[int, ...]
    start: int
    size: int
    read: Read


def tensor_bytes(tensor: Tensor) -> memoryview:
    return tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data


def find_config(source: str, file: str = "config.json") -> Path | None:
    """The config file of a folder, or of a Hub id in the cache. The Hub is not asked."""
    if Path(source).is_dir():
        path = Path(source, file)
        return path if path.is_file() else None
    try:
        cached = try_to_load_from_cache(source, file)
    except ValueError:  # it is no Hub id
        return None
    return Path(cached) if isinstance(cached, str) else None


class WeightFiles:
    config_file = "config.json"
    entry_files: tuple[str, ...] = ENTRY_FILES

    def __init__(self, model: str) -> None:
        self.model = model
        config = cached_file(model, self.config_file)
        if config is None:
            raise UserError(f"The target '{model}' has no config.json. Give a complete checkpoint.")
        # For a Hub id, the cache's folder of the commit that the id names now. Offline, the last one seen.
        self.folder = Path(config).parent
        self.commit = None if Path(model).is_dir() else self.folder.name

    def state(self) -> tuple:
        """It changes whenever one of the model's files does."""
        if self.commit:
            return self.model, self.commit
        paths = (path for path in sorted(self.folder.resolve().iterdir()) if path.suffix in MODEL_SUFFIXES)
        stats = {str(path): path.stat() for path in paths if path.is_file()}
        return tuple((name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats.items())

    def has(self, file: str) -> bool:
        """It downloads nothing."""
        return (self.folder / file).is_file() or has_file(self.model, file, revision=self.commit)

    def fetch(self, file: str) -> Path:
        return Path(cached_file(self.model, file, revision=self.commit))

    def read_json(self, file: str) -> dict[str, Any]:
        """Empty if there is no such file."""
        path = cached_file(
            self.model, file, revision=self.commit, _raise_exceptions_for_missing_entries=False
        )
        try:
            return json.loads(Path(path).read_bytes()) if path else {}
        except ValueError as error:
            raise UserError(f"{file} of the target '{self.model}' is not valid JSON: {error}") from None

    def entry(self) -> str:
        """The file that holds or lists the weights."""
        named = self.read_json(self.config_file).get("transformers_weights")
        for file in [named] if named else self.entry_files:
            if self.has(file):
                return file
        raise UserError(
            f"Cannot load '{self.model}': it has no {named or self.entry_files[0]} or other weights that can "
            "be reached from here. Give a complete checkpoint."
        )

    @contextmanager
    def reading(self, file: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # a broken file or download raises the errors of whichever library read it
            raise UserError(
                f"Cannot read {file} of the target '{self.model}'. Give a complete checkpoint, or for a Hub "
                f"id run once with the Hub in reach.\n{type(error).__name__}: {error}"
            ) from None

    def _weight_map(self, index: str) -> dict[str, str]:
        with self.reading(index):
            return dict(json.loads(self.fetch(index).read_bytes())["weight_map"])

    def shards(self) -> list[str]:
        entry = self.entry()
        return sorted(set(self._weight_map(entry).values())) if entry.endswith(".json") else [entry]

    @cached_property
    def shard_of(self) -> dict[str, str]:
        """The safetensors file that holds each tensor."""
        if ".safetensors" not in (entry := self.entry()):
            raise UserError(f"Engines and caches need '{self.model}' as safetensors. Convert its {entry}.")
        if entry.endswith(".json"):
            return self._weight_map(entry)
        with self.reading(entry):
            return dict.fromkeys(safe_open(self.fetch(entry), "pt").keys(), entry)

    def unnumbered(self) -> list[str]:
        """Tensors' names outside numbered modules, since extra prediction layers may hold copies of them."""
        return [name for name in self.shard_of if not re.search(r"\.\d+\.|^mtp\.", name)]

    def matches(self, suffix: str) -> list[str]:
        return [name for name in self.unnumbered() if f".{name}".endswith(f".{suffix}")]

    def find(self, suffix: str) -> str:
        if not (names := self.matches(suffix)):
            raise UserError(f"The target '{self.model}' lacks {suffix}. Give a complete checkpoint.")
        return min(names, key=len)

    def read_tensors(self, names: Iterable[str]) -> dict[str, Tensor]:
        opened, tensors = {}, {}
        for name in names:
            with self.reading(shard := self.shard_of[name]):
                if shard not in opened:
                    opened[shard] = safe_open(self.fetch(shard), "pt")
                tensors[name] = opened[shard].get_tensor(name)
        return tensors

    @contextmanager
    def byte_ranges(self, shard: str) -> Iterator[list[StoredTensor]]:
        path = self.folder / shard
        if not shard.endswith(".safetensors"):
            yield _list_pickled(self.fetch(shard))
        elif self.commit and not path.is_file():
            yield _list_safetensors(*_open_remote(hf_hub_url(self.model, shard, revision=self.commit)))
        else:
            with path.open("rb", buffering=0) as file:
                descriptor = file.fileno()
                yield _list_safetensors(lambda at, size: os.pread(descriptor, size, at), path.stat().st_size)


def _list_safetensors(read: Read, file_size: int) -> list[StoredTensor]:
    header_size = int.from_bytes(read(0, 8), "little")
    if header_size > min(file_size - 8, MAX_HEADER_BYTES):
        raise ValueError("it is not a whole safetensors file")
    header = json.loads(read(8, header_size))
    header.pop("__metadata__", None)
    tensors = []
    for name, entry in header.items():
        start, stop = (8 + header_size + offset for offset in entry["data_offsets"])
        if stop > file_size:
            raise ValueError(f"it ends before {name} does")
        tensors.append(StoredTensor(name, tuple(entry["shape"]), start, stop - start, read))
    return tensors


def _list_pickled(path: Path) -> list[StoredTensor]:
    def describe(name: str, tensor: Tensor) -> StoredTensor:
        if hasattr(tensor, "__tensor_flatten__"):  # a quantised tensor that wraps its codes and scales
            parts = [getattr(tensor, part) for part in tensor.__tensor_flatten__()[0]]
            data = memoryview(b"".join(tensor_bytes(part) for part in parts))
        else:
            data = tensor_bytes(tensor)
        return StoredTensor(name, tuple(tensor.shape), 0, len(data), lambda at, n: bytes(data[at : at + n]))

    # Files from before torch 1.6 are no archives, and cannot be mapped.
    stored = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    return [describe(name, tensor) for name, tensor in stored.items() if isinstance(tensor, Tensor)]


def _open_remote(url: str) -> tuple[Read, int]:
    """Reads go straight to where the Hub keeps the file, so they do not count against its rate limit."""
    metadata, headers = get_hf_file_metadata(url), build_hf_headers()
    if urlsplit(metadata.location).netloc != urlsplit(url).netloc:
        headers.pop("authorization", None)

    def read(start: int, size: int) -> bytes:
        wanted = headers | {"range": f"bytes={start}-{start + size - 1}"}
        with http_stream_backoff("GET", metadata.location, headers=wanted, timeout=60) as response:
            if response.status_code != 206:
                raise OSError(f"the Hub answered {response.status_code} when asked for a part of it")
            return response.read()

    return read, metadata.size or 0
