"""Runs the command as ``python -m lightning_wse``."""

import sys

from lightning_wse.cli import main

if __name__ == "__main__":
    sys.exit(main())
