"""What this machine offers a run."""

import torch
import transformers

from draftsmith.engines.adapter import python_of
from draftsmith.engines.probe import installed_versions
from draftsmith.engines.registry import ENGINE_NAMES
from draftsmith.errors import UserError
from draftsmith.host import format_size, host_memory
from draftsmith.plan.machine import Machine, free_disk
from draftsmith.recipe.schema import Recipe
from draftsmith.transport.rdma import rdma_devices
from draftsmith.transport.store import import_mooncake


def check_environment(recipe: Recipe) -> dict[str, str]:
    here = Machine.here()
    return {
        "gpu": f"{here.gpus} x {here.name}, {format_size(here.memory)}" if here.gpus else "none",
        "host_memory": format_size(host_memory()),
        "free_disk": format_size(free_disk(recipe.output_dir)),
        "rdma": ", ".join(rdma_devices()) or "no device, so Mooncake would use TCP",
        "mooncake": _mooncake(),
        "libraries": f"torch {torch.__version__}, transformers {transformers.__version__}",
        "engines": _engines(python_of(recipe.engine)),
    }


def _mooncake() -> str:
    try:
        import_mooncake()
    except UserError as error:
        return f"absent, and needed only to stream hidden states from an engine. {error}"
    return "loads"


def _engines(python: str) -> str:
    try:
        versions = installed_versions(python, ENGINE_NAMES)
    except UserError as error:
        return str(error)
    found = ", ".join(f"{key} {version}" for key, version in versions.items())
    return found or f"neither {' nor '.join(ENGINE_NAMES.values())} in {python}"
