"""Runs stages against a deadline, each in a process of its own.

The stages of a wave work side by side. A timed one compiles meanwhile and then waits for its turn, which it
gets once nothing else is at work. A stage and the runner speak through files in the stage's folder.
"""

import json
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from draftsmith.engines.processes import Service, stop

RESULT, READY, TURN = "result.json", "ready", "turn"
PASSED, FAILED, OUT_OF_TIME, NOT_RUN = "passed", "failed", "out of time", "not run"
POLL_SECONDS = 0.1
SHARED_PART = 0.75  # of the time that is left: after it, a wave's slow stages give way to those that wait

Record = dict[str, Any]


@dataclass(frozen=True)
class Stage:
    name: str
    command: list[str]  # the stage's folder is added to it
    is_timed: bool = False


def wait_for_turn(folder: Path) -> None:
    (folder / READY).touch()
    while not (folder / TURN).exists():
        time.sleep(POLL_SECONDS)


def write_result(folder: Path, problem: str | None, detail: str, **figures: Any) -> None:
    result = {"status": FAILED if problem else PASSED, "detail": f"{problem or ''} {detail}".strip()}
    (folder / RESULT).write_text(json.dumps(result | figures))


class Running:
    def __init__(self, stage: Stage, folder: Path, variables: dict[str, str]) -> None:
        self.stage, self.folder, self.start = stage, folder / stage.name, time.monotonic()
        self.service = Service(stage.name, [*stage.command, str(self.folder)], self.folder / "log", variables)

    @property
    def is_waiting(self) -> bool:
        return (self.folder / READY).exists() and not (self.folder / TURN).exists()

    def outcome(self) -> Record:
        """Of a stage that ended by itself."""
        status = self.service.process.returncode
        if status == 0 and (self.folder / RESULT).exists():
            return json.loads((self.folder / RESULT).read_text())
        lines = self.service.log.read_text(errors="replace").splitlines()[1:]
        errors = [line for line in lines if "Error: " in line] or lines
        return {"status": FAILED, "detail": " ".join([f"It ended with status {status}.", *errors[-1:]])}


@dataclass
class Runner:
    folder: Path
    deadline: float  # on the monotonic clock
    jobs: int
    variables: dict[str, str]
    report: Callable[[Stage, Record, str], None]  # given each stage once, with its outcome and its log

    def run_wave(self, stages: list[Stage]) -> None:
        queue, running = list(stages), list[Running]()
        now = time.monotonic()
        give_way_at = now + SHARED_PART * (self.deadline - now)
        try:
            while time.monotonic() < self.deadline:
                for each in [each for each in running if each.service.has_ended]:
                    running.remove(each)
                    self._report(each, each.outcome())
                working = [each for each in running if not each.is_waiting]
                has_turn = any((each.folder / TURN).exists() for each in working)
                must_give_way = time.monotonic() > give_way_at and len(working) < len(running)
                if has_turn:
                    time.sleep(POLL_SECONDS)
                elif must_give_way and working:
                    running = [each for each in running if each not in working]
                    self._end(working)
                elif queue and len(working) < self.jobs and not must_give_way:
                    running.append(Running(queue.pop(0), self.folder, self.variables))
                elif working:
                    time.sleep(POLL_SECONDS)
                elif running:
                    (running[0].folder / TURN).touch()
                else:
                    break
        finally:
            self._end(running)
        for stage in queue:
            self.report(stage, {"status": NOT_RUN, "detail": "No time was left.", "seconds": 0}, "")

    def _end(self, running: list[Running]) -> None:
        late = {"status": OUT_OF_TIME, "detail": "It was ended. Its log shows where it was."}
        outcomes = [each.outcome() if each.service.has_ended else late for each in running]
        stop([each.service for each in running])
        for each, outcome in zip(running, outcomes, strict=True):
            self._report(each, outcome)

    def _report(self, each: Running, outcome: Record) -> None:
        seconds = round(time.monotonic() - each.start, 1)
        self.report(each.stage, outcome | {"seconds": seconds}, each.service.log.read_text(errors="replace"))
