"""`train`, with something amiss on the second rank."""

import os
import sys

from draftsmith.cli import main
from draftsmith.features.cache import tiers


def refuse(path):
    raise PermissionError(path)


if __name__ == "__main__":
    fault, *arguments = sys.argv[1:]
    if os.environ["RANK"] == "1" and fault == "no_proc":
        tiers._map = refuse
    if os.environ["RANK"] == "1" and fault == "other_free_memory":
        tiers.free_host_memory = lambda: 0
    main(["train", *arguments])
