"""slurm.sh, with stand-ins for Slurm and the name service. Its first node's own name gives 127.0.1.1."""

import os
import socket
import subprocess
from pathlib import Path

from tests.features.helpers import wait_for

COMMANDS = {
    "scontrol": "printf 'first\\nsecond\\n'",
    "getent": '[ "$2" = first ] && echo "127.0.1.1 STREAM" || echo "10.77.0.3 STREAM"',
    "ip": '[ "$4" = 10.77.0.3 ] && echo "10.77.0.3 dev ib0 src 127.0.0.1 uid 0"',
    "curl": "true",
    "squeue": "printf '7.0 draftsmith\\n7.1 trainers\\n'",
    "scancel": '[ "$*" = "--signal TERM 7.1" ] && touch signalled',
    "srun": """
        case "$*" in
        *torchrun*)
            echo "$GLOO_SOCKET_IFNAME $*" > trainers
            until [ -e signalled ]; do sleep 0.05; done
            sleep 0.5
            kill -0 "$(cat engines)" && touch saved
            exit 9;;
        *) echo $$ > engines; exec sleep 300;;
        esac""",
}


def test_the_master_is_reachable_and_sigterm_lets_the_trainers_save(tmp_path):
    for name, text in COMMANDS.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)
    script, trainers = Path(__file__).parents[2] / "examples/slurm.sh", tmp_path / "trainers"
    with socket.create_server(("127.0.0.1", 0)) as master:
        port = master.getsockname()[1]
        variables = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "first,second", "PORT": str(port)}
        variables["PATH"] = f"{tmp_path}:{os.environ['PATH']}"
        job = subprocess.Popen(["bash", script, "recipe.yaml"], cwd=tmp_path, env=variables)
        try:
            wait_for(lambda: job.poll() is not None or (trainers.exists() and trainers.read_text()), 60)
        finally:
            job.terminate()
        assert job.wait(60) == 9 and (tmp_path / "saved").exists()
    assert trainers.read_text().startswith("ib0 ") and f"master=127.0.0.1:{port}" in trainers.read_text()
    assert not Path("/proc", (tmp_path / "engines").read_text().strip()).exists()
