"""What this machine offers a run."""

import subprocess
import sys

import torch
import transformers

from draftsmith.errors import UserError
from draftsmith.host import format_size, host_memory
from draftsmith.plan.machine import Machine, free_disk
from draftsmith.recipe.schema import Recipe
from draftsmith.transport.rdma import rdma_devices
from draftsmith.transport.store import import_mooncake

ENGINE_VERSIONS = """
from importlib.metadata import distributions
print(", ".join(f"{d.name} {d.version}" for name in ("vllm", "sglang") for d in distributions(name=name)))
"""


def check_environment(recipe: Recipe) -> dict[str, str]:
    here = Machine.here()
    return {
        "gpu": f"{here.gpus} x {here.name}, {format_size(here.memory)}" if here.gpus else "none",
        "host_memory": format_size(host_memory()),
        "free_disk": format_size(free_disk(recipe.output_dir)),
        "rdma": ", ".join(rdma_devices()) or "no device, so Mooncake would use TCP",
        "mooncake": _mooncake(),
        "libraries": f"torch {torch.__version__}, transformers {transformers.__version__}",
        "engines": _engines(str(recipe.engine.python or sys.executable)),
    }


def _mooncake() -> str:
    try:
        import_mooncake()
    except UserError as error:
        return f"absent, and needed only to stream states from an engine. {error}"
    return "loads"


def _engines(python: str) -> str:
    try:
        done = subprocess.run(
            [python, "-c", ENGINE_VERSIONS], capture_output=True, text=True, timeout=60, check=True
        )
    except (OSError, subprocess.SubprocessError) as error:
        return f"Cannot run {python}: {getattr(error, 'strerror', None) or 'it is not a working Python'}."
    return done.stdout.strip() or f"neither vLLM nor SGLang in {python}"
