"""What to tell the user about the engines, before training and after it."""

import logging
from pathlib import Path

from draftsmith.engines import support
from draftsmith.engines.registry import SERVING_ENGINES
from draftsmith.errors import UserError
from draftsmith.models.config import DraftConfig
from draftsmith.target.architecture import names_its_architecture, target_architecture
from draftsmith.target.info import TargetInfo

logger = logging.getLogger(__name__)


def check_capture(backend: str, config: DraftConfig, target: TargetInfo) -> None:
    """Refuse an `engine.backend` that cannot give this target's hidden states. It starts nothing."""
    if backend not in SERVING_ENGINES:
        return
    engine, architecture = SERVING_ENGINES[backend], target_architecture(target)
    serving = config.serving().get(backend)
    if not engine.can_capture(architecture, serving.method if serving else None):
        raise UserError(
            f"{engine.name} {engine.checked_version} cannot capture the hidden states of {architecture} for "
            f"{config.title}. Set engine.backend=transformers."
        )
    if not names_its_architecture(target):
        raise UserError(
            f"{engine.name} cannot load '{target.name}', whose config.json has no `architectures`. Add "
            f'"architectures": ["{architecture}"] to it, or set engine.backend=transformers.'
        )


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
