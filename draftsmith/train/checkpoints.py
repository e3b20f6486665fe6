"""Checkpoints: `step-N/shard-I-of-K.safetensors`, each holding one rank's rows of every tensor.

A shard appears by rename once it is on disk, and a checkpoint counts once all K are there. So ranks
write in the background without talking to each other, and a kill at any moment loses only that save.
"""

import json
import logging
import secrets
import shutil
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from draftsmith.atomic import flush, replacing
from draftsmith.distributed.world import World
from draftsmith.errors import UserError
from draftsmith.train.optimizer import Optimizer

logger = logging.getLogger(__name__)

VERSION = 2  # version 1 knew the target and `draft.init_from` by name, and not by fingerprint
RENAMED_KEYS = {  # since version 1
    "the draft's width": "the draft's hidden_size",
    "the draft's target_width": "the draft's target_hidden_size",
    "the draft's conv_taps": "the draft's conv_kernel_size",
}


class Checkpoints:
    def __init__(self, folder: Path, keep: int, world: World) -> None:
        self.folder, self.keep, self.world = folder, keep, world
        self._identity: dict[str, Any] = {}
        self._writer = ThreadPoolExecutor(1, "checkpoint")
        self._pending: list[Future] = []

    def latest(self) -> int:
        """The step to resume from, or 0. Every rank must call it."""
        self._check_shared()
        step = max((number for number, is_whole in self._steps().items() if is_whole), default=0)
        if self.world.all_reduce_max(step) != -self.world.all_reduce_max(
            -step
        ):  # and no rank is still looking after this
            raise UserError(f"The ranks see different checkpoints in {self.folder}. Run again in a minute.")
        return step

    def begin(self, start: int, identity: dict[str, Any]) -> None:
        """`identity` is all that must stay the same for a resumed run to be the same run."""
        self._identity = identity
        for number, is_whole in self._steps().items() if self.world.is_first else ():
            if not is_whole:  # its shards must not mix with those that this run will write
                if number > start:
                    logger.warning("%s was never finished. Going on from step %d.", self._path(number), start)
                shutil.rmtree(self._path(number))
        self.world.barrier()

    def save(self, step: int, optimizer: Optimizer) -> None:
        """Returns once the state is copied. The write goes on behind; `wait` raises its errors."""
        self.wait()
        if not self.world.replicas.rank:
            state = {key: tensor.to("cpu", copy=True) for key, tensor in optimizer.state().items()}
            self._pending.append(self._writer.submit(self._write, step, state))

    def remove_older(self, healthy_step: int) -> None:
        """Once that checkpoint is written, keep only the last few up to it."""

        def remove() -> None:
            # No rank knows that it finished last, so each clears up, and may meet another doing the same.
            with suppress(OSError):
                whole = [
                    step for step, is_whole in self._steps().items() if is_whole and step <= healthy_step
                ]
                for old in sorted(whole)[: -self.keep]:
                    shutil.rmtree(self._path(old), ignore_errors=True)

        self._pending.append(self._writer.submit(remove))

    def set_aside(self, step: int) -> None:
        """So that no run resumes from it. Every rank must call it."""
        if self.world.is_first:
            aside = self._path(step).with_name(f"diverged-{step:08}")
            shutil.rmtree(aside, ignore_errors=True)
            self._path(step).rename(aside)
        self.world.barrier()

    def wait(self) -> None:
        while self._pending:
            self._pending.pop(0).result()

    @torch.no_grad()
    def restore(self, step: int, optimizer: Optimizer) -> None:
        """Each rank reads just its own rows, however many ranks wrote them."""
        with ExitStack() as files:
            shards = [files.enter_context(self._open(path)) for path in _shards(self._path(step))]
            for key, tensor in optimizer.state().items():
                if not tensor.dim():
                    tensor.copy_(shards[0].get_tensor(key))
                    continue
                wanted, offset = optimizer.own_rows(key), 0
                for stored in (shard.get_slice(key) for shard in shards):
                    rows = stored.get_shape()[0]
                    first, last = max(wanted.start, offset), min(wanted.stop, offset + rows)
                    if first < last:
                        tensor[first - wanted.start : last - wanted.start] = stored[
                            first - offset : last - offset
                        ]
                    offset += rows
        optimizer.publish()

    def _write(self, step: int, state: dict[str, Tensor]) -> None:
        path = (
            self._path(step) / f"shard-{self.world.shards.rank:05}-of-{self.world.shards.size:05}.safetensors"
        )
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(path) as partial:
                save_file(state, partial, {"version": str(VERSION), "identity": json.dumps(self._identity)})
            flush(self.folder)
        except (OSError, SafetensorError) as error:
            raise UserError(
                f"Cannot write {path}: {error}. Earlier checkpoints are whole: mend that, and run again."
            ) from None

    def _check_shared(self) -> None:
        """With a folder to itself, each node would find every checkpoint unfinished."""
        world, run = self.world, self.folder.parent
        mark = run / f".shared-{world.all_reduce_max(secrets.randbits(62))}"
        if world.is_first:
            mark.touch()
        world.barrier()
        is_unseen = world.all_reduce_max(int(not mark.exists()))
        if world.is_first:
            mark.unlink()
        if is_unseen:
            raise UserError(f"{run} is not the same folder on every node. Put output_dir on shared storage.")

    def check_identity(self, step: int, identity: dict[str, Any]) -> None:
        """Refuse a checkpoint that differs in any of these."""
        with self._open(_shards(self._path(step))[0]) as shard:
            header = shard.metadata() or {}
        if header.get("version") not in ("1", str(VERSION)):
            raise UserError(
                f"{self._path(step)} has format {header.get('version')}. Upgrade Draftsmith to read it."
            )
        saved, identity = json.loads(header["identity"]), json.loads(json.dumps(identity))
        saved = {RENAMED_KEYS.get(key, key): value for key, value in saved.items()}
        changes = "".join(
            f"\n  {key} was {saved[key]}, and is now {value}"
            for key, value in identity.items()
            if saved.get(key, value) != value
        )
        if changes:
            raise UserError(
                f"{self._path(step)} belongs to another run:{changes}\nUndo the change to resume, or choose "
                "another output_dir. To start that new run from this one's draft, set "
                f"draft.init_from={self.folder.with_name('draft')}."
            )

    def _open(self, path: Path) -> Any:
        try:
            return safe_open(path, "pt")
        except (OSError, SafetensorError) as error:
            raise UserError(
                f"{path} is damaged ({error}). Remove {path.parent} to resume from the checkpoint before."
            ) from None

    def _path(self, step: int) -> Path:
        return self.folder / f"step-{step:08}"

    def _steps(self) -> dict[int, bool]:
        """Whether each is whole."""
        folders = self.folder.glob("step-" + "[0-9]" * 8)
        return {int(folder.name.removeprefix("step-")): bool(_shards(folder)) for folder in folders}


def _shards(folder: Path) -> list[Path]:
    """In order, or none if any is missing."""
    try:
        paths = sorted(path for path in folder.iterdir() if path.match("shard-*-of-?????.safetensors"))
    except FileNotFoundError:  # another rank has just removed it
        return []
    return paths if paths and len(paths) == int(paths[0].stem.rpartition("-")[2]) else []
