"""Which engines can capture for a draft and serve it as it was trained, and what to tell the user."""

import logging
from collections.abc import Iterator
from pathlib import Path

from packaging.version import Version

from draftsmith.engines.adapter import Runtime
from draftsmith.engines.registry import RUNTIMES, SERVING_ENGINES
from draftsmith.errors import UserError
from draftsmith.models.config import DraftConfig, ShippedConfig
from draftsmith.run_directory import is_checkpoint
from draftsmith.target.aux_states import residual_streams
from draftsmith.target.info import TargetInfo, names_its_architecture, target_architecture
from draftsmith.target.merge import merged_in_shell

logger = logging.getLogger(__name__)


def check_streams(target: TargetInfo) -> None:
    """With several residual streams, only an engine can say what a draft will read."""
    architecture = target_architecture(target)
    if residual_streams(target) > 1 and not any(e.drafts_for(architecture) for e in SERVING_ENGINES.values()):
        raise UserError(
            f"No engine hands the {residual_streams(target)} residual streams of {architecture} to a draft, "
            "so there is nothing to train one on: choose another target."
        )


def check_capture(backend: str, config: DraftConfig, target: TargetInfo, will_load: bool = True) -> None:
    """Refuse an `engine.backend` that cannot give this target's hidden states. It starts nothing."""
    if backend not in SERVING_ENGINES:
        return
    engine = SERVING_ENGINES[backend]
    architecture = target_architecture(target)
    serving = config.serving().get(backend)
    if not engine.can_capture(architecture, serving.method if serving else None):
        raise UserError(
            f"{engine.name} {engine.checked_version} cannot capture the hidden states of {architecture} for "
            f"{config.title}. Set engine.backend=transformers."
        )
    if will_load and not names_its_architecture(target):
        raise UserError(
            f"{engine.name} cannot load '{target.name}', whose config.json has no `architectures`. Add "
            f'"architectures": ["{architecture}"] to it, or set engine.backend=transformers.'
        )


def serving_problems(config: DraftConfig, target: TargetInfo) -> dict[str, list[str]]:
    """For each engine, what it would refuse or compute wrongly. Empty lists if nothing."""
    architecture = target_architecture(target)
    problems = {}
    for key, engine in RUNTIMES.items():
        if not (serving := config.serving().get(key)):
            unsupported = [config.title]
        elif _takes_target(engine, config, architecture) is False:
            unsupported = [
                f"{config.title} on {architecture}: as of {engine.checked_version}, "
                "it cannot hand that target's hidden states to such a draft"
            ]
        else:
            unsupported = [*_unsupported_everywhere(config), *serving.unsupported]
            unsupported += engine.unsupported(config, serving, architecture)
        problems[key] = [f"{engine.name} cannot serve {what}." for what in unsupported]
    return problems


def _takes_target(engine: Runtime, config: DraftConfig, architecture: str) -> bool | None:
    """A draft that ships with its target needs no hook for hidden states. None if unknown."""
    method = config.serving()[engine.key].method
    return isinstance(config, ShippedConfig) or engine.hands_over_states(architecture, method)


def _unsupported_everywhere(config: DraftConfig) -> Iterator[str]:
    if isinstance(config, ShippedConfig):
        return
    if config.has_unequal_windows:
        yield "sliding windows of different sizes (draft.sliding_window)"
    if not config.qk_norm and config.hidden_size % config.heads != 0:
        yield "a head count that does not divide the draft's width (draft.heads)"


def serving_doubts(config: DraftConfig, target: TargetInfo) -> dict[str, list[str]]:
    """For each engine, what about the target could stop its command from working."""
    architecture = target_architecture(target)
    doubts: dict[str, list[str]] = {key: [] for key in RUNTIMES}
    for key in config.serving():
        engine = RUNTIMES[key]
        if _takes_target(engine, config, architecture) is None:
            doubts[key].append(
                f"Draftsmith does not know whether {engine.name} can draft for {architecture}."
            )
        if not names_its_architecture(target):
            doubts[key].append("The target's config.json must first name its class under `architectures`.")
    return doubts


def min_versions(config: DraftConfig) -> dict[str, str]:
    """Of each engine. An older release refuses the draft, or skips a key that it does not know."""
    return {key: max(serving.versions, key=Version) for key, serving in config.serving().items()}


def serve_commands(
    folder: str | Path, config: DraftConfig, target: TargetInfo, target_name: str | None = None
) -> dict[str, str]:
    """A shell command for each engine that can serve the draft in `folder`."""
    if is_checkpoint(folder):
        return {}
    problems = serving_problems(config, target)
    weights = merged_in_shell(target.adapter, target_name) if target.adapter else None
    return {
        key: engine.serve_command(target_name or target.name, str(folder), config, weights)
        for key, engine in RUNTIMES.items()
        if not problems[key]
    }


def serve_notes(config: DraftConfig, target: TargetInfo) -> dict[str, str]:
    """For each engine, what to say beside its command."""
    doubts = serving_doubts(config, target)
    return {
        key: " ".join([RUNTIMES[key].requirement(version), *doubts[key]])
        for key, version in min_versions(config).items()
    }


def suggest_keys(backend: str, config: DraftConfig, target: TargetInfo) -> None:
    """Name the recipe keys that would make a new draft fit a runtime, if nothing else stands in the way."""
    if backend in SERVING_ENGINES:  # the user has chosen an engine already
        return
    problems = serving_problems(config, target)
    for key, serving in config.serving().items():
        runtime, keys = RUNTIMES[key], " ".join(serving.remedies)
        fits_target = runtime.hands_over_states(target_architecture(target), serving.method)
        if fits_target and 0 < len(serving.remedies) == len(problems[key]):
            logger.info("If you will serve with %s, set %s.", runtime.name, keys)


def warn_of_serving_problems(config: DraftConfig, target: TargetInfo) -> None:
    """Only in the engines, where most drafts go. The model card has those of the other runtimes."""
    problems, doubts = serving_problems(config, target), serving_doubts(config, target)
    warnings = [warning for engine in SERVING_ENGINES for warning in problems[engine] or doubts[engine]]
    for warning in dict.fromkeys(warnings):
        logger.warning("%s", warning)


def print_serving_advice(folder: Path, config: DraftConfig, target: TargetInfo) -> None:
    commands, notes = serve_commands(folder, config, target), serve_notes(config, target)
    advice = "Serve it with:" if commands else "No engine can serve it, and its README.md says why."
    print(f"The draft is in {folder}. {advice}")
    for engine, command in commands.items():
        print(f"\n# {notes[engine]}\n{command}")
