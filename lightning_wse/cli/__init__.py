"""The ``lightning-wse`` command."""

from lightning_wse.cli._main import main

__all__ = ["main"]
