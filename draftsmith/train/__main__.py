"""`torchrun -m draftsmith.train RECIPE [key=value ...]`"""

import sys

from draftsmith.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
