"""The master and the engines of one node: started, waited for, and stopped on any exit."""

import logging
from functools import partial
from importlib.resources import files
from pathlib import Path

from draftsmith.engines.processes import LOOPBACK, Service, assign_gpus, free_port, stop
from draftsmith.engines.registry import ENGINES
from draftsmith.engines.replica import is_ready
from draftsmith.errors import UserError
from draftsmith.features.sizes import stream_sizes
from draftsmith.recipe.schema import Recipe
from draftsmith.run_directory import RunDirectory
from draftsmith.target.info import CaptureSpec
from draftsmith.transport.store import Link, import_mooncake, route_to
from draftsmith.transport.writer import Settings

logger = logging.getLogger(__name__)


def master_command(host: str, port: int, metrics_port: int) -> list[str]:
    import_mooncake()
    return [
        str(files("mooncake") / "mooncake_master"),
        f"--rpc_address={host}",
        f"--rpc_port={port}",
        "--rpc_thread_num=4",
        f"--metrics_host={LOOPBACK}",
        f"--metrics_port={metrics_port}",
        "--default_kv_lease_ttl=600000",  # milliseconds; a read that outlasts its lease fails
    ]


def start_master(host: str, port: int, log: Path, seconds: float) -> Service:
    command = master_command(host, port, free_port())
    master = Service("Mooncake master", command, log, {"GLOG_minloglevel": "1"})

    def is_up() -> bool:
        try:
            return bool(route_to(f"{host}:{port}"))
        except UserError:
            return False

    try:
        master.wait_until(is_up, seconds)
    except BaseException:
        stop([master])
        raise
    return master


class Services:
    def __init__(self, recipe: Recipe, has_fixed_ports: bool = False) -> None:
        self.recipe, self.section, self.has_fixed_ports = recipe, recipe.engine, has_fixed_ports
        self.master: Service | None = None
        self.engines: list[Service] = []

    def _port(self, host: str, index: int) -> int:
        return free_port(host, self.section.port + index if self.has_fixed_ports else 0)

    def _log(self, name: str, host: str, port: int) -> Path:
        """Nodes may share the run directory."""
        suffix = f"-{host}-{port}" if self.has_fixed_ports else ""
        return RunDirectory.of(self.recipe).logs / f"{name}{suffix}.log"

    def start_master(self) -> str:
        """Its address. If the recipe gives one, nothing starts."""
        if self.section.master:
            return self.section.master
        host = self.section.host or LOOPBACK
        port = self._port(host, 0)
        self.master = start_master(host, port, self._log("master", host, port), self.section.timeout)
        return f"{host}:{port}"

    def start_engines(self, spec: CaptureSpec, settings: Settings, trainers: int) -> list[str]:
        """Their URLs, once all are ready. `trainers` is how many of this node's GPUs are taken."""
        section, host = self.section, settings.link.host
        urls = []
        engine = ENGINES[section.backend]
        variables = engine.variables(for_capture=True) | settings.as_environment()
        dtype = str(spec.target.dtype).removeprefix("torch.")  # an engine may resolve `auto` differently
        target = self.recipe.target.model_copy(update={"dtype": dtype})
        for index, gpus in enumerate(assign_gpus(section, trainers)):
            port = self._port(host, 1 + index)
            command = engine.capture_command(section, target, spec, settings.longest, (host, port))
            log = self._log(f"engine-{index}", host, port)
            self.engines.append(Service(f"{section.backend} engine", command, log, gpus | variables))
            urls.append(f"http://{host}:{port}")
            logger.info("Starting %s at %s. Its log is %s", section.backend, urls[-1], log)
        for service, url in zip(self.engines, urls, strict=True):
            service.wait_until(partial(is_ready, url), section.timeout)
        return urls

    @property
    def have_failed(self) -> bool:
        """One replica is enough to go on with."""
        return bool(self.master and self.master.has_ended) or all(engine.has_ended for engine in self.engines)

    def explain(self) -> str:
        ended = [service for service in (self.master, *self.engines) if service and service.has_ended]
        suspects = ended or self.engines
        return f"\n{suspects[0].report()}" if suspects else ""

    def close(self) -> None:
        stop(self.engines)  # first, since they unregister from the master
        stop([self.master] if self.master else [])


def engine_settings(
    recipe: Recipe, spec: CaptureSpec, link: Link, fingerprint: str, longest: int
) -> Settings:
    staging = stream_sizes(spec, recipe, longest).staging
    return Settings(
        link, recipe.engine.backend, recipe.target.model, fingerprint, longest, staging, recipe.train.compile
    )
