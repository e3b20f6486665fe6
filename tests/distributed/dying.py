"""`dying.py PID_FILE RECIPE ...` trains, but at the first attempt its second rank is killed before step 4."""

import os
import signal
import sys
from itertools import count
from pathlib import Path

from draftsmith.cli import main
from draftsmith.train.trainer import Trainer

if __name__ == "__main__":
    numbers, step = count(1), Trainer.step

    def step_or_die(*arguments, **options):
        if next(numbers) == 4 and (os.environ["RANK"], os.environ["TORCHELASTIC_RESTART_COUNT"]) == (
            "1",
            "0",
        ):
            os.kill(os.getpid(), signal.SIGKILL)
        return step(*arguments, **options)

    Trainer.step = step_or_die
    with Path(sys.argv[1]).open("a") as pids:
        pids.write(f"{os.getpid()}\n")
    main(["train", *sys.argv[2:]])
