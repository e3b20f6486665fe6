"""What to tell the user about the engines, before training and after it."""

import logging
from pathlib import Path

from draftsmith.engines import support
from draftsmith.errors import UserError
from draftsmith.models.config import DraftConfig
from draftsmith.target.info import TargetInfo

logger = logging.getLogger(__name__)


def check_capture(backend: str, config: DraftConfig, target: TargetInfo) -> None:
    """Refuse an `engine.backend` that cannot give this target's hidden states. It starts nothing."""
    if backend in support.ENGINES and (problem := support.capture_problem(backend, config, target)):
        raise UserError(problem)


def warn_of_serving_problems(config: DraftConfig, target: TargetInfo) -> None:
    problems, doubts = support.serving_problems(config, target), support.serving_doubts(config, target)
    warnings = [warning for engine in problems for warning in problems[engine] or doubts[engine]]
    for warning in dict.fromkeys(warnings):
        logger.warning("%s", warning)


def print_serving_advice(folder: Path, config: DraftConfig, target: TargetInfo) -> None:
    commands, notes = support.serve_commands(folder, config, target), support.serve_notes(config, target)
    advice = "Serve it with:" if commands else "No engine can serve it, and its README.md says why."
    print(f"The draft is in {folder}. {advice}")
    for engine, command in commands.items():
        print(f"\n# {notes[engine]}\n{command}")
