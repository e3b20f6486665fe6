import subprocess
import sys

import pytest

from draftsmith.engines.probe import check_version, installed_versions
from draftsmith.engines.registry import ENGINES
from draftsmith.errors import UserError


def check_engine_version(python, key, min_version, subject):
    check_version(python, ENGINES[key], installed_versions(python, [key])[key], min_version, subject)


@pytest.fixture
def python_with(tmp_path):
    """The interpreter of a new environment, with an engine that cannot be imported."""

    def make(engine, version):
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
        [packages] = tmp_path.glob("env/lib/*/site-packages")
        (packages / f"{engine}.py").write_text("raise SystemExit('imported')")
        if version:
            (packages / f"{engine}-1.dist-info").mkdir()
            (packages / f"{engine}-1.dist-info/METADATA").write_text(f"Name: {engine}\nVersion: {version}\n")
        return str(tmp_path / "env/bin/python")

    return make


@pytest.mark.parametrize(
    "version", ["0.30.0", "0.30.0+cpu", "0.30.0rc2.dev7+g1a2b3c", "0.100.1", "1.0.post1"]
)
def test_new_enough_engines_pass_in_silence(version, python_with, caplog):
    check_engine_version(python_with("vllm", version), "vllm", "0.30.0", "Capture")
    assert not caplog.records


@pytest.mark.parametrize("version", ["0.5.9", "0.5.22.post3", "0.5.22+cu130", "0.5.22.dev4+g1a2b3c"])
def test_old_engines_are_refused_with_the_remedy(version, python_with):
    python = python_with("sglang", version)
    with pytest.raises(UserError) as refusal:
        check_engine_version(python, "sglang", "0.5.23", "Capture")
    assert f"Capture needs SGLang 0.5.23 or later, but {python} has {version}." in str(refusal.value)
    assert "pip install --upgrade 'sglang>=0.5.23'" in str(refusal.value)
    assert ("git fetch --tags" in str(refusal.value)) == ("dev" in version)


@pytest.mark.parametrize("version", ["0.1.dev1+g1a2b3c", "0.0.0.dev0", "dev", None])
def test_source_builds_without_a_version_pass_with_a_warning(version, python_with, caplog):
    check_engine_version(python_with("vllm", version), "vllm", "0.30.0", "Capture")
    assert "does not state its version" in caplog.text


def test_a_missing_interpreter_is_named(tmp_path):
    with pytest.raises(UserError, match=r"Cannot run .*nowhere"):
        check_engine_version(str(tmp_path / "nowhere"), "vllm", "0.30.0", "Capture")
