"""vLLM or SGLang as a plain server on loopback, stopped however this process ends."""

import logging
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from draftsmith.data.template import ChatTemplate
from draftsmith.engines.capture_client import is_ready
from draftsmith.engines.client import Expected, Server
from draftsmith.engines.processes import LOOPBACK, Service, deal_gpus, free_port, split_args, stop
from draftsmith.engines.support import ENGINE_NAMES
from draftsmith.errors import UserError
from draftsmith.recipe.schema import EngineSection, TargetSection

SPARE_POSITIONS = 128  # engines keep some of their context for drafted tokens, and stop drafting near its end
FIND_MODULES = "import importlib.util, sys; print(*filter(importlib.util.find_spec, sys.argv[1:]))"

logger = logging.getLogger(__name__)


def find_engine(section: EngineSection, python_setting: str = "engine.python") -> str:
    """The backend, if that is vLLM or SGLang, else whichever of them is installed."""
    wanted = [section.backend] if section.backend in ENGINE_NAMES else list(ENGINE_NAMES)
    python = str(section.python or sys.executable)
    try:
        done = subprocess.run([python, "-c", FIND_MODULES, *wanted], capture_output=True, text=True)
    except OSError as error:
        raise UserError(f"Cannot run {python_setting}, {python}: {error.strerror}.") from None
    for engine in wanted:
        if engine in done.stdout.split():
            return engine
    raise UserError(
        f"{python} has no {' or '.join(ENGINE_NAMES[engine] for engine in wanted)}. Set {python_setting} to "
        f"the interpreter of an environment that has, or install one with `pip install {wanted[0]}`, "
        "or give the URL of a running server."
    )


@dataclass(frozen=True)
class Launcher:
    engine: str
    section: EngineSection
    target: TargetSection
    template: ChatTemplate
    longest: int  # a prompt with its answer

    def command(self, port: int, flags: Sequence[str] = ()) -> list[str]:
        section, context = self.section, self.longest + SPARE_POSITIONS
        tensor, pipeline = section.tensor_parallel, section.pipeline_parallel
        if self.engine == "vllm":
            start = ["vllm.entrypoints.cli.main", "serve", self.target.model, "--generation-config=vllm"]
            sizes = {"max-model-len": context, "tensor-parallel-size": tensor}
            sizes["pipeline-parallel-size"] = pipeline
            experts = "--enable-expert-parallel"
        else:
            start = ["sglang.launch_server", "--model-path", self.target.model]
            sizes = {"context-length": context, "tp-size": tensor, "pp-size": pipeline}
            experts = f"--ep-size={tensor}"
        return [
            *(str(section.python or sys.executable), "-m", *start, f"--dtype={self.target.dtype}"),
            *(f"--{name}={size}" for name, size in sizes.items()),
            *[experts] * section.expert_parallel,
            *["--trust-remote-code"] * self.target.trust_remote_code,
            *flags,
            *split_args(section.args),
            *("--host", LOOPBACK, "--port", str(port)),
        ]

    @contextmanager
    def start(self, log: Path, flags: Sequence[str] = ()) -> Iterator[list[Server]]:
        """A server for each replica. `log` gains the replica's number and a suffix."""
        name, timeout = ENGINE_NAMES[self.engine], self.section.timeout
        services: dict[str, Service] = {}
        try:
            for index, gpus in enumerate(deal_gpus(self.section, trainers=0)):
                port, path = free_port(), log.with_name(f"{log.name}-{index}.log")
                logger.info("Starting %s. Its log is %s", name, path)
                try:
                    services[f"http://{LOOPBACK}:{port}"] = Service(
                        f"{name} server", self.command(port, flags), path, gpus | {"VLLM_API_KEY": ""}
                    )
                except OSError as error:
                    raise UserError(f"Cannot write {path}: {error.strerror}.") from None
            for url, service in services.items():
                service.wait_until(partial(is_ready, url), timeout)
            expected = Expected(self.target.model, self.template)
            yield [Server(url, expected, timeout, service) for url, service in services.items()]
        finally:
            stop(services.values())
