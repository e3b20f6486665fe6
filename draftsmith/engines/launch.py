"""An engine as a plain server on loopback, stopped however this process ends."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from draftsmith.data.template import ChatTemplate
from draftsmith.engines.adapter import ServingEngine
from draftsmith.engines.client import Expected, Server
from draftsmith.engines.processes import LOOPBACK, Service, assign_gpus, free_port, stop
from draftsmith.engines.replica import is_ready
from draftsmith.errors import UserError
from draftsmith.recipe.schema import EngineSection, TargetSection

SPARE_POSITIONS = 128  # engines keep some of their context for draft tokens, and stop drafting near its end

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Launcher:
    engine: ServingEngine
    section: EngineSection
    target: TargetSection
    template: ChatTemplate
    longest: int  # tokens of the longest prompt with its answer

    @contextmanager
    def start(self, log: Path, flags: Sequence[str] = ()) -> Iterator[list[Server]]:
        """A server for each replica. Each logs to `log` with its number and .log added."""
        engine, timeout = self.engine, self.section.timeout
        context = self.longest + SPARE_POSITIONS
        variables = engine.variables(for_capture=False)
        services: dict[str, Service] = {}
        try:
            for index, gpus in enumerate(assign_gpus(self.section, trainers=0)):
                port, path = free_port(), log.with_name(f"{log.name}-{index}.log")
                command = engine.command(self.section, self.target, context, (LOOPBACK, port), flags)
                logger.info("Starting %s. Its log is %s", engine.name, path)
                try:
                    service = Service(f"{engine.name} server", command, path, gpus | variables)
                except OSError as error:
                    raise UserError(f"Cannot write {path}: {error.strerror}.") from None
                services[f"http://{LOOPBACK}:{port}"] = service
            for url, service in services.items():
                service.wait_until(partial(is_ready, url), timeout)
            expected = Expected(self.target.model, self.template)
            yield [Server(url, expected, timeout, service) for url, service in services.items()]
        finally:
            stop(services.values())
