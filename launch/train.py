"""`popshift train` as a script, for torchrun."""

import sys

from distrib.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
