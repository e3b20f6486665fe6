"""The version of vLLM or SGLang in an environment, found without importing the engine."""

import logging
import subprocess

from packaging.version import InvalidVersion, Version

from draftsmith.engines.support import ENGINE_NAMES
from draftsmith.errors import UserError

# vLLM lays its captured states out as the connector reads them from 0.29, and relays them in a pipeline
# from 0.30. SGLang gained --enable-return-aux-hidden-states in 0.5.23.
MIN_CAPTURE_VERSIONS: dict[str, str] = {"vllm": "0.30.0", "sglang": "0.5.23"}

PRINT_VERSION = """
import importlib.metadata, sys
print(next((found.version for found in importlib.metadata.distributions(name=sys.argv[1])), "unknown"))
"""

logger = logging.getLogger(__name__)


def check_engine_version(python: str, engine: str, least: str, purpose: str) -> None:
    """`purpose` is the subject of the message, such as "Capture" or "This draft"."""
    found = _installed_version(python, engine)
    needs = f"{purpose[:1].upper()}{purpose[1:]} needs {ENGINE_NAMES[engine]} {least} or later"
    if found is None:
        logger.warning("%s. The one in %s does not state its version, so that is not checked.", needs, python)
    elif Version(found.base_version) < Version(least):  # a release's candidates and nightlies count as it
        remedy = f"Upgrade it there with `pip install --upgrade '{engine}>={least}'`."
        if found.is_devrelease:
            remedy += " If it was built from newer source, run `git fetch --tags` and install it again."
        raise UserError(f"{needs}, but {python} has {found}. {remedy}")


def _installed_version(python: str, engine: str) -> Version | None:
    try:
        done = subprocess.run([python, "-c", PRINT_VERSION, engine], capture_output=True, text=True)
    except OSError as error:
        raise UserError(f"Cannot run {python}: {error.strerror}.") from None
    try:
        version = Version(done.stdout.strip().rpartition("\n")[2])
    except InvalidVersion:
        return None
    # A build from a checkout without tags calls itself 0.0.0 or 0.1.devN.
    return None if Version(version.base_version) <= Version("0.1") else version
