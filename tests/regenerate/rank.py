"""One rank of `draftsmith regenerate`, slowed so that no rank does it all. Rank 1 may die part of the way."""

import os
import sys
import time
from pathlib import Path

from draftsmith.cli import main
from draftsmith.regenerate import regeneration, team

recipe, dies_after = Path(sys.argv[1]), int(sys.argv[2])
rank, work = os.environ["RANK"], regeneration._Job.work
team.BEAT_SECONDS, team.MAX_SILENCE_SECONDS = 0.1, 5 if dies_after else 600


def work_in_company(*arguments):
    for number, conversation in enumerate(work(*arguments), 1):
        yield conversation
        if rank == "1" and number == dies_after:
            (recipe.parent / "enough").touch()
            os._exit(1)
        if rank == "1" and not dies_after:
            (recipe.parent / "enough").touch()
        while rank == "0" and not (recipe.parent / "enough").exists():
            time.sleep(0.01)


regeneration._Job.work = work_in_company
main(["regenerate", str(recipe), "--json"])
