"""The master and the engines of one node: started, waited for, and stopped on any exit."""

import logging
import os
import shlex
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from draftsmith.engines.sizes import stream_sizes
from draftsmith.engines.stream import commands
from draftsmith.engines.stream.client import is_ready
from draftsmith.engines.stream.store import Link, choose_protocol, route_to
from draftsmith.engines.stream.writer import Settings
from draftsmith.errors import UserError
from draftsmith.recipe import EngineSection, Recipe
from draftsmith.spec import CaptureSpec

logger = logging.getLogger(__name__)

LOOPBACK = "127.0.0.1"
LOG_LINES = 15
# An engine that saw these would take itself for a rank of the trainers.
LAUNCHER_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_", "GROUP_", "ROLE_", "MASTER_", "TORCHELASTIC_")
ENGINE_DEFAULTS = {
    # A replica is on one node. Unless told so, engines look for their address by way of a public DNS server.
    **dict.fromkeys(("VLLM_HOST_IP", "SGLANG_HOST_IP"), LOOPBACK),
    **dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo"),
    **dict.fromkeys(("VLLM_NO_USAGE_STATS", "DO_NOT_TRACK", "PYTHONUNBUFFERED"), "1"),
    # The context has spare positions past the longest sample, which are never run.
    **dict.fromkeys(("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN"), "1"),
}


def link_to(master: str, section: EngineSection) -> Link:
    host = route_to(master)
    return Link(master, section.host or host, choose_protocol(section.protocol), section.rdma_devices)


class Service:
    def __init__(self, name: str, command: list[str], log: Path, variables: dict[str, str]) -> None:
        self.name, self.log = name, log
        inherited = {
            key: value for key, value in os.environ.items() if not key.startswith(LAUNCHER_VARIABLES)
        }
        log.parent.mkdir(parents=True, exist_ok=True)
        log.write_text(shlex.join(["env", *map("=".join, variables.items()), *command]) + "\n")
        with log.open("ab") as file:
            # In a session of its own, so that Ctrl-C lets the trainer finish its step and save.
            self.process = subprocess.Popen(
                [sys.executable, "-I", str(Path(__file__).with_name("guard.py")), *command],
                stdin=subprocess.PIPE,
                stdout=file,
                stderr=file,
                env=ENGINE_DEFAULTS | inherited | variables,
                start_new_session=True,
            )

    @property
    def has_ended(self) -> bool:
        return self.process.poll() is not None

    def report(self) -> str:
        lines = self.log.read_text(errors="replace").splitlines()[1:]
        # The cause is often far above the last lines, which only tell of the processes that it took along.
        errors = [line for line in lines[:-LOG_LINES] if "Error: " in line or "Cannot send" in line]
        state = f"ended with status {self.process.returncode}" if self.has_ended else "is running"
        return "\n  ".join([f"The {self.name} {state}. From {self.log}:", *errors[:3], *lines[-LOG_LINES:]])

    def wait_until(self, is_up: Callable[[], bool], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not is_up():
            if self.has_ended:
                raise UserError(self.report())
            if time.monotonic() > deadline:
                raise UserError(f"Not ready after engine.timeout, {seconds:g} s. {self.report()}")
            time.sleep(0.2)


class Services:
    def __init__(self, recipe: Recipe, has_fixed_ports: bool = False) -> None:
        self.recipe, self.section, self.has_fixed_ports = recipe, recipe.engine, has_fixed_ports
        self.master: Service | None = None
        self.engines: list[Service] = []

    def _port(self, host: str, index: int) -> int:
        return commands.free_port(host, self.section.port + index if self.has_fixed_ports else 0)

    def _log(self, name: str, host: str, port: int) -> Path:
        """Nodes may share the run directory."""
        suffix = f"-{host}-{port}" if self.has_fixed_ports else ""
        return self.recipe.output_dir / "logs" / f"{name}{suffix}.log"

    def start_master(self) -> str:
        """Its address. If the recipe gives one, nothing starts."""
        if self.section.master:
            return self.section.master
        host = self.section.host or LOOPBACK
        port = self._port(host, 0)
        command = commands.master_command(host, port, commands.free_port())
        self.master = Service(
            "Mooncake master", command, self._log("master", host, port), {"GLOG_minloglevel": "1"}
        )

        def is_up() -> bool:
            try:
                return bool(route_to(f"{host}:{port}"))
            except UserError:
                return False

        self.master.wait_until(is_up, self.section.timeout)
        return f"{host}:{port}"

    def start_engines(self, spec: CaptureSpec, settings: Settings, trainers: int) -> list[str]:
        """Their URLs, once all are ready. `trainers` is how many of this node's GPUs are taken."""
        section, host, urls = self.section, settings.link.host, []
        for index, variables in enumerate(deal_gpus(section, trainers)):
            port = self._port(host, 1 + index)
            command = commands.engine_command(self.recipe, spec, settings.longest, host, port)
            log = self._log(f"engine-{index}", host, port)
            told = variables | commands.engine_variables(section) | settings.as_environment()
            self.engines.append(Service(f"{section.backend} engine", command, log, told))
            urls.append(f"http://{host}:{port}")
            logger.info("Starting %s at %s. Its log is %s", section.backend, urls[-1], log)
        for engine, url in zip(self.engines, urls, strict=True):
            engine.wait_until(partial(is_ready, url), section.timeout)
        return urls

    @property
    def have_failed(self) -> bool:
        """One replica is enough to go on with."""
        return bool(self.master and self.master.has_ended) or all(engine.has_ended for engine in self.engines)

    def explain(self) -> str:
        ended = [service for service in (self.master, *self.engines) if service and service.has_ended]
        return "".join(f"\n{service.report()}" for service in (ended or self.engines)[:1])

    def close(self) -> None:
        for group in (self.engines, [self.master] if self.master else []):  # engines take leave of the master
            for service in group:
                assert service.process.stdin
                service.process.stdin.close()
            for service in group:
                service.process.wait()


def engine_settings(
    recipe: Recipe, spec: CaptureSpec, link: Link, fingerprint: str, longest: int
) -> Settings:
    staging = stream_sizes(spec, recipe, longest).staging
    return Settings(link, recipe.engine.backend, recipe.target.model, fingerprint, longest, staging)


def deal_gpus(section: EngineSection, trainers: int) -> list[dict[str, str]]:
    """The environment that confines each replica to its GPUs."""
    if not (count := torch.cuda.device_count()):
        return [{}] * section.replicas
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = visible.split(",") if visible else [str(index) for index in range(count)]
    gpus = range(trainers, count) if section.gpus is None else section.gpus
    each = section.tensor_parallel * section.pipeline_parallel
    if len(gpus) < each * section.replicas or max(gpus) >= count:
        raise UserError(
            f"The engines need {each * section.replicas} of this node's {count} GPUs, and have {list(gpus)}. "
            "Start fewer trainers, set engine.gpus, or use engine.backend=local."
        )
    shares = (gpus[replica * each : (replica + 1) * each] for replica in range(section.replicas))
    return [{"CUDA_VISIBLE_DEVICES": ",".join(names[gpu] for gpu in share)} for share in shares]
