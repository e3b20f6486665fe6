"""Servers as child processes: given a port and GPUs, waited for, and stopped however this process ends."""

import os
import random
import shlex
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Collection
from pathlib import Path

import torch

from draftsmith.errors import UserError
from draftsmith.recipe.schema import EngineSection
from draftsmith.redaction import redact
from draftsmith.wording import count

LOOPBACK = "127.0.0.1"
# Above Mooncake's own, and below those that any connection could take while an engine is still starting.
PORTS = range(20000, 32000)
LOG_LINES = 15
# An engine that saw these would take itself for a rank of the trainers.
LAUNCHER_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_", "GROUP_", "ROLE_", "MASTER_", "TORCHELASTIC_")
DEFAULT_VARIABLES = {
    "GLOO_SOCKET_IFNAME": "lo",  # a replica is on one node
    "NCCL_SOCKET_IFNAME": "lo",
    "DO_NOT_TRACK": "1",
    "PYTHONUNBUFFERED": "1",
}


class Service:
    def __init__(self, name: str, command: list[str], log: Path, variables: dict[str, str]) -> None:
        self.name, self.log = name, log
        inherited = {
            key: value for key, value in os.environ.items() if not key.startswith(LAUNCHER_VARIABLES)
        }
        log.parent.mkdir(parents=True, exist_ok=True)
        log.write_text(redact(shlex.join(["env", *map("=".join, variables.items()), *command])) + "\n")
        with log.open("ab") as file:
            # In a session of its own, so that Ctrl-C lets the trainer finish its step and save.
            self.process = subprocess.Popen(
                [sys.executable, "-I", str(Path(__file__).with_name("guard.py")), *command],
                stdin=subprocess.PIPE,
                stdout=file,
                stderr=file,
                env=DEFAULT_VARIABLES | inherited | variables,
                start_new_session=True,
            )

    @property
    def has_ended(self) -> bool:
        return self.process.poll() is not None

    def report(self) -> str:
        lines = self.log.read_text(errors="replace").splitlines()[1:]
        # The cause is often far above the last lines, which only report other processes ending.
        errors = [line for line in lines[:-LOG_LINES] if "Error: " in line or "Cannot send" in line]
        state = f"ended with status {self.process.returncode}" if self.has_ended else "is running"
        return "\n  ".join([f"The {self.name} {state}. From {self.log}:", *errors[:3], *lines[-LOG_LINES:]])

    def wait_until(self, is_up: Callable[[], bool], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not is_up():
            if self.has_ended:
                raise UserError(self.report())
            if time.monotonic() > deadline:
                raise UserError(
                    f"The server was not ready within engine.timeout, {seconds:g} s. {self.report()}"
                )
            time.sleep(0.2)


def stop(services: Collection[Service]) -> None:
    """Each one's guard ends it once the pipe closes."""
    for service in services:
        assert service.process.stdin
        service.process.stdin.close()
        service.process.send_signal(signal.SIGCONT)  # it may be frozen
    for service in services:
        service.process.wait()


def free_port(host: str = LOOPBACK, port: int = 0) -> int:
    """That port if it is free, or with 0 any free one. No other caller is given it for a minute."""
    for each in [port] if port else random.SystemRandom().sample(PORTS, 50):
        try:
            with socket.socket() as listener:
                listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, bool(port))
                listener.bind((host, each))
                # A closed connection lingers on the port. Only a socket that asks to reuse the address, as
                # every server does, can bind it meanwhile.
                listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
                listener.listen()
                with socket.create_connection(listener.getsockname(), timeout=10):
                    listener.accept()[0].close()
            return each
        except OSError as error:
            problem = f"{host}:{each}: {error}"
    raise UserError(f"Cannot listen at {problem}. Change engine.host or engine.port.")


def assign_gpus(section: EngineSection, trainers: int) -> list[dict[str, str]]:
    """The environment that confines each replica to its GPUs."""
    if not (present := torch.cuda.device_count()):
        return [{}] * section.replicas
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = visible.split(",") if visible else [str(index) for index in range(present)]
    gpus = range(trainers, present) if section.gpus is None else section.gpus
    ranks = section.tensor_parallel * section.pipeline_parallel
    if len(gpus) < ranks * section.replicas or max(gpus) >= present:
        raise UserError(
            f"The engines need {ranks * section.replicas} of this node's {count(present, 'GPU')}, and have "
            f"{list(gpus)}. Start fewer trainers, set engine.gpus, or use engine.backend=local."
        )
    shares = (gpus[replica * ranks : (replica + 1) * ranks] for replica in range(section.replicas))
    return [{"CUDA_VISIBLE_DEVICES": ",".join(names[gpu] for gpu in share)} for share in shares]
