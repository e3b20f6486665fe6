"""The hardware that a plan is for, and what this machine has."""

import shutil
from dataclasses import dataclass, field
from pathlib import Path

import torch

from draftsmith.errors import UserError
from draftsmith.host import GIB, host_memory
from draftsmith.recipe.schema import Recipe
from draftsmith.train.trainer import peak_tflops

# By `--gpu`: the name, GiB of memory, and its bandwidth in GB/s. `peak_tflops` knows each name.
CARDS = {
    "a100-40gb": ("A100-SXM4-40GB", 39, 1555),
    "a100": ("A100", 79, 2039),
    "h100-pcie": ("H100 PCIe", 79, 2000),
    "h100-nvl": ("H100 NVL", 93, 3900),
    "h100": ("H100", 79, 3350),
    "h200": ("H200", 139, 4800),
    "b200": ("B200", 178, 7700),
}
USABLE_SHARE = 0.9  # the rest is for the driver, collectives, kernels' workspaces and fragmentation
SUSTAINED_SHARE, CPU_TFLOPS_PER_THREAD = 0.5, 0.1
CPU_BANDWIDTH_PER_THREAD = 20e9
NODE_GPUS = 8


@dataclass(frozen=True)
class Machine:
    gpus: int  # with none, the run is on this machine's CPU
    memory: int = field(default_factory=host_memory)  # of one GPU, else of the host
    name: str = "H100"
    is_here: bool = False

    @classmethod
    def here(cls) -> "Machine":
        if not torch.cuda.is_available():
            return cls(0, name="CPU", is_here=True)
        gpu = torch.cuda.get_device_properties(torch.cuda.current_device())
        return cls(torch.cuda.device_count(), gpu.total_memory, gpu.name, is_here=True)

    @classmethod
    def given(cls, gpus: int | None, gib: float | None, card: str | None = None) -> "Machine":
        """What is not given is as on this machine, or as on one H100 if this has no GPU."""
        here = cls.here()
        if gpus is None and gib is None and card is None:
            return here
        like = here
        if card is not None or not here.gpus:
            if (key := "h100" if card is None else card.lower()) not in CARDS:
                raise UserError(
                    f"The GPU '{card}' is not known. Choose from {', '.join(CARDS)}, and adjust the nearest "
                    "with --gpu-memory and --tflops."
                )
            name, memory, _ = CARDS[key]
            like = cls(here.gpus or 1, memory * GIB, name)
        return cls(gpus or like.gpus, int((gib or 0) * GIB) or like.memory, like.name)

    @property
    def usable(self) -> int:
        return int(self.memory * USABLE_SHARE)

    @property
    def sustained_tflops(self) -> float:
        if not self.gpus:
            return CPU_TFLOPS_PER_THREAD * torch.get_num_threads()
        return SUSTAINED_SHARE * (peak_tflops(self.name) or peak_tflops("H100") or 0)

    @property
    def bandwidth(self) -> float:
        """Of one device's memory, in bytes a second. An unknown GPU is taken for an H100."""
        if not self.gpus:
            return CPU_BANDWIDTH_PER_THREAD * torch.get_num_threads()
        return 1e9 * next((card for card in CARDS.values() if card[0] in self.name), CARDS["h100"])[2]

    def trainers(self, recipe: Recipe) -> int:
        """Every GPU that the recipe's own engines leave, in whole sequence groups."""
        sequence = recipe.parallel.ring * recipe.parallel.ulysses
        if not self.gpus:
            return max(sequence, recipe.parallel.shards or 1)
        if (left := self.gpus - engine_gpus(recipe)) < sequence:
            raise UserError(
                f"This recipe needs {engine_gpus(recipe)} GPUs for engines and {sequence} for training, and "
                f"the plan is for {self.gpus}. Raise --gpus, or lower the engine and parallel keys."
            )
        return left - left % sequence


def is_streamed(recipe: Recipe) -> bool:
    return recipe.engine.backend not in ("local", "cache")


def engine_gpus(recipe: Recipe) -> int:
    """Engines that already run somewhere take none of the plan's GPUs."""
    engine = recipe.engine
    each = engine.tensor_parallel * engine.pipeline_parallel
    return each * engine.replicas if is_streamed(recipe) and not engine.urls else 0


def free_disk(folder: Path) -> int:
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    return shutil.disk_usage(existing).free
