"""The Mooncake wheels that GPU users get, run over TCP against CUDA libraries that report no driver."""

import os
import re
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest

pytestmark = pytest.mark.engines

SCRIPT = """
import sys
from pathlib import Path
from draftsmith.features.mooncake.transport_check import check_transport
from draftsmith.features.mooncake.services import master_command
from draftsmith.recipe.schema import EngineSection
print(master_command("127.0.0.1", 1, 2)[0])
print(check_transport(EngineSection(), Path(sys.argv[1])))
"""
NO_DRIVER = 35  # cudaErrorInsufficientDriver


def output_of(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, **options)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


def build_stand_ins(package, folder):
    """Of the CUDA and Mellanox libraries that the wheel links, with every function that it names."""
    binaries = [package / "mooncake_master", *package.glob("*store*.so")]
    undefined = output_of("nm", "--dynamic", "--undefined-only", *binaries)
    versions = defaultdict(set)
    for name, version in re.findall(r"U (cu(?:da)?[A-Z]\w+|mlx5\w+)@?(\S*)", undefined):
        versions[version].add(name)
    source = "".join(
        f"int {name}() {{ return {NO_DRIVER}; }}\n"
        for name in set().union(*versions.values()) - {"cudaGetErrorString"}
    )
    source += 'const char *cudaGetErrorString() { return "no driver"; }'
    script = "".join(
        f"{version} {{ {'; '.join(names)}; }};\n" for version, names in versions.items() if version
    )
    (folder / "versions").write_text(script)
    needed = output_of("readelf", "--dynamic", *binaries)
    for library in set(re.findall(r"\[(lib(?:cuda|cudart|mlx5)\.so\.\d+)\]", needed)):
        flags = ["-shared", "-fPIC", f"-Wl,--version-script={folder / 'versions'}", "-o", folder / library]
        output_of("cc", *flags, "-x", "c", "-", input=source)


@pytest.mark.parametrize("wheel", ["mooncake-transfer-engine", "mooncake-transfer-engine-cuda13"])
def test_the_master_is_found_and_known_bytes_arrive(wheel, tmp_path):
    site = tmp_path / "site"
    output_of(
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-compile",
        "--target",
        site,
        f"{wheel}<0.3.15",
    )
    build_stand_ins(site / "mooncake", tmp_path)
    paths = {"PYTHONPATH": f"{site}:{Path(__file__).parents[2]}", "LD_LIBRARY_PATH": str(tmp_path)}
    lines = output_of(sys.executable, "-c", SCRIPT, tmp_path, env=os.environ | paths).splitlines()
    assert str(site / "mooncake/mooncake_master") in lines and "Hidden states travel over TCP." in lines
