"""Which engines an environment has, and in which versions, found without importing them."""

import logging
import subprocess
from collections.abc import Iterable

from packaging.version import InvalidVersion, Version

from draftsmith.engines.adapter import Engine, ServingEngine, python_of
from draftsmith.engines.registry import ENGINE_NAMES, ENGINES, SERVING_ENGINES
from draftsmith.errors import UserError
from draftsmith.recipe.schema import EngineSection

MAX_SECONDS = 600
PRINT_VERSIONS = """
import importlib.metadata, importlib.util, sys
for name in filter(importlib.util.find_spec, sys.argv[1:]):
    print(name, next((found.version for found in importlib.metadata.distributions(name=name)), ""))
"""
LOAD_TRANSPORT = """
importlib.metadata.version("draftsmith")
from draftsmith.transport.store import import_mooncake
import_mooncake()
"""

logger = logging.getLogger(__name__)


def installed_versions(
    python: str, keys: Iterable[str], setting: str = "engine.python", for_capture: bool = False
) -> dict[str, str]:
    """The versions of those that `python` has. `setting` is how the user named that interpreter."""
    keys = list(keys)
    script = PRINT_VERSIONS + LOAD_TRANSPORT if for_capture else PRINT_VERSIONS
    try:
        done = subprocess.run(
            [python, "-c", script, *keys], capture_output=True, text=True, timeout=MAX_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        cause = error.strerror if isinstance(error, OSError) else "it does not answer"
        raise UserError(f"Cannot run {setting}, {python}: {cause}.") from None
    if done.returncode and for_capture:
        cause = done.stderr.strip().rpartition("\n")[2].removeprefix("draftsmith.errors.UserError: ")
        raise _cannot_capture(python, keys[0], cause.rstrip("."))
    if done.returncode:
        raise UserError(f"Cannot run {setting}, {python}: it is not a working Python.")
    lines = (line.partition(" ") for line in done.stdout.splitlines())
    return {key: version for key, _, version in lines if key in keys}


def _cannot_capture(python: str, key: str, cause: str) -> UserError:
    return UserError(
        f"{python} cannot run the {key} engine: {cause}. Set engine.python to an environment with {key}, "
        "Mooncake and Draftsmith (pip install --no-deps PATH, with the path of its checkout or wheel)."
    )


def check_engine(section: EngineSection) -> None:
    """Refuse what would otherwise stop a capture only after a model has loaded, or not at all."""
    engine, python = ENGINES[section.backend], python_of(section)
    engine.check_capture(section)
    versions = installed_versions(python, [engine.key], for_capture=True)
    if engine.key not in versions:
        raise _cannot_capture(python, engine.key, f"No module named {engine.key}")
    if engine.min_capture_version:
        check_version(python, engine, versions[engine.key], engine.min_capture_version, "Capture")


def find_engine(section: EngineSection, setting: str = "engine.python") -> tuple[ServingEngine, str]:
    """The backend if it can serve, else the first installed engine that can, and its version."""
    keys = [section.backend] if section.backend in SERVING_ENGINES else list(SERVING_ENGINES)
    versions = installed_versions(python_of(section), keys, setting)
    if not versions:
        raise UserError(
            f"{python_of(section)} has no {' or '.join(ENGINE_NAMES[key] for key in keys)}. Set {setting} "
            f"to the interpreter of an environment that has, or install one with `pip install {keys[0]}`, "
            "or give the URL of a running server."
        )
    key = next(iter(versions))
    return SERVING_ENGINES[key], versions[key]


def check_version(python: str, engine: Engine, stated: str, min_version: str, subject: str) -> None:
    """`subject` begins the message, as "Capture" or "This draft" do."""
    needs = f"{subject} needs {engine.name} {min_version} or later"
    try:
        release = Version(Version(stated).base_version)  # a release's candidates and nightlies count as it
    except InvalidVersion:
        release = Version("0")
    if release <= Version("0.1"):  # a build from a checkout without tags calls itself 0.0.0 or 0.1.devN
        logger.warning("%s. The one in %s does not state its version, so that is not checked.", needs, python)
    elif release < Version(min_version):
        remedy = f"Upgrade it there with `pip install --upgrade '{engine.key}>={min_version}'`."
        if Version(stated).is_devrelease:
            remedy += " If it was built from newer source, run `git fetch --tags` and install it again."
        raise UserError(f"{needs}, but {python} has {stated}. {remedy}")
