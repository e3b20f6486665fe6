"""`killed_saving.py STAGE STEP RECIPE ...` trains, until a rank is killed with that checkpoint half done."""

import os
import shutil
import signal
import sys
import time
from pathlib import Path

from draftsmith.cli import main
from draftsmith.train import checkpoints


def writing(folder_name):
    """The second rank's shard is cut short, once the first rank's is in place."""
    real = checkpoints.save_file

    def save_or_die(state, path, header):
        real(state, path, header)
        if path.parent.name == folder_name and os.environ["RANK"] == "1":
            os.truncate(path, path.stat().st_size // 2)
            while not any(path.parent.glob("shard-00000-*.safetensors")):
                time.sleep(0.01)
            os.kill(os.getpid(), signal.SIGKILL)

    checkpoints.save_file = save_or_die


def removing(folder_name):
    """The old checkpoint has lost its first shard."""
    real = shutil.rmtree

    def remove_or_die(path, **options):
        if Path(path).name == folder_name:
            (path / "shard-00000-of-00002.safetensors").unlink(missing_ok=True)
            os.kill(os.getpid(), signal.SIGKILL)
        real(path, **options)

    shutil.rmtree = remove_or_die


if __name__ == "__main__":
    stage, step, *arguments = sys.argv[1:]
    {"writing": writing, "removing": removing}[stage](f"step-{int(step):08}")
    main(["train", *arguments])
