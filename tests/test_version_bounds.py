"""pyproject.toml's bounds are the versions that `make test-versions` installs."""

import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

ROOT = Path(__file__).parents[1]


def versions_of(name, lines):
    """Such as {">=": Version("2.11")}."""
    (requirement,) = (each for each in map(Requirement, lines) if each.name == name)
    return {clause.operator: Version(clause.version) for clause in requirement.specifier}


def pinned(name, environment):
    lines = (ROOT / f"tests/engines/requirements/{environment}.txt").read_text().splitlines()
    return versions_of(name, [line for line in lines if not line.startswith("#")])["=="]


@pytest.mark.parametrize("name", ["torch", "transformers"])
def test_the_bounds_are_the_tested_versions(name):
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    newest = pinned(name, "newest")
    next_release = Version(f"{newest.major}.{newest.minor + 1}")
    assert versions_of(name, declared) == {">=": pinned(name, "oldest"), "<": next_release}
