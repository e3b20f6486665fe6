"""What to tell the user about serving a draft."""

import logging
from pathlib import Path

from draftsmith.models.config import DraftConfig
from draftsmith.models.formats import serve_commands, serving_problems
from draftsmith.spec import TargetInfo

logger = logging.getLogger(__name__)


def warn_of_serving_problems(config: DraftConfig, target: TargetInfo) -> None:
    for problems in serving_problems(config, target).values():
        for problem in problems:
            logger.warning("%s", problem)


def print_serving_advice(folder: Path, config: DraftConfig, target: TargetInfo) -> None:
    commands = serve_commands(folder, config, target).values()
    print(f"The draft is in {folder}." + " Serve it with:" * bool(commands), *commands, sep="\n\n")
