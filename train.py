"""Train a language model. The same program as `mhc train`; `python train.py --help` lists the settings."""

import sys

from mhc.training.cli.app import main

if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
