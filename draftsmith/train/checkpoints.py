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

from draftsmith.errors import UserError
from draftsmith.files import flush, replacing
from draftsmith.train.optimizer import Optimizer
from draftsmith.train.world import World

logger = logging.getLogger(__name__)

VERSION = 1


class Checkpoints:
    def __init__(self, folder: Path, identity: dict[str, Any], keep: int, world: World) -> None:
        """`identity` is all that must stay the same for a resumed run to be the same run."""
        self.folder, self.keep, self.world = folder, keep, world
        self.identity = json.loads(json.dumps(identity))
        self._writer = ThreadPoolExecutor(1, "checkpoint")
        self._pending: Future | None = None

    def latest(self) -> int:
        """The step to resume from, or 0. Refuses another run's checkpoint. Every rank must call it."""
        self._check_shared()
        steps = self._steps()
        step = max((number for number, is_whole in steps.items() if is_whole), default=0)
        if self.world.most(step) != -self.world.most(-step):  # and no rank is still looking after this
            raise UserError(f"The ranks see different checkpoints in {self.folder}. Run again in a minute.")
        if step:
            self._check_identity(step)
        for number, is_whole in steps.items() if self.world.is_first else ():
            if not is_whole:  # its shards must not mix with those that this run will write
                if number > step:
                    logger.warning("%s was never finished. Going on from step %d.", self._path(number), step)
                shutil.rmtree(self._path(number))
        self.world.barrier()
        return step

    def save(self, step: int, optimizer: Optimizer) -> None:
        """Returns once the state is copied. The write goes on behind; `wait` raises its errors."""
        self.wait()
        if self.world.replicas.rank:
            return
        state = {key: tensor.to("cpu", copy=True) for key, tensor in optimizer.state().items()}
        self._pending = self._writer.submit(self._write, step, state)

    def wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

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
                save_file(state, partial, {"version": str(VERSION), "identity": json.dumps(self.identity)})
            flush(self.folder)
        except (OSError, SafetensorError) as error:
            raise UserError(
                f"Cannot write {path}: {error}. Earlier checkpoints are whole: mend that, and run again."
            ) from None
        # No rank knows that it finished last, so each clears up, and may meet another doing the same.
        with suppress(OSError):
            for old in sorted(number for number, is_whole in self._steps().items() if is_whole)[: -self.keep]:
                shutil.rmtree(self._path(old), ignore_errors=True)

    def _check_shared(self) -> None:
        """With a folder to itself, each node would find every checkpoint unfinished."""
        world, run = self.world, self.folder.parent
        mark = run / f".shared-{world.most(secrets.randbits(62))}"
        if world.is_first:
            mark.touch()
        world.barrier()
        is_unseen = world.most(int(not mark.exists()))
        if world.is_first:
            mark.unlink()
        if is_unseen:
            raise UserError(f"{run} is not the same folder on every node. Put output_dir on shared storage.")

    def _check_identity(self, step: int) -> None:
        with self._open(_shards(self._path(step))[0]) as shard:
            header = shard.metadata() or {}
        if header.get("version") != str(VERSION):
            raise UserError(
                f"{self._path(step)} has format {header.get('version')}. Upgrade Draftsmith to read it."
            )
        saved = json.loads(header["identity"])
        changes = "".join(
            f"\n  {key} was {value}, and is now {self.identity.get(key)}"
            for key, value in saved.items()
            if self.identity.get(key) != value
        )
        if changes:
            raise UserError(
                f"{self._path(step)} belongs to another run:{changes}\nUndo the change to resume, or choose "
                "another output_dir. To build on this run's draft, name it in draft.init_from."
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
