"""A wafer's debug settings."""

import os

from lightning_wse.callbacks._base import Callback


class DebugArgsPath(Callback):
    """Is accepted and named in a notice. The file is for a wafer's compiler, and is not read.

    Args:
        debug_args_path: The file.
    """

    def __init__(self, debug_args_path: str | os.PathLike) -> None:
        if not isinstance(debug_args_path, (str, os.PathLike)):
            raise ValueError(f"debug_args_path must be the path of a file, not {debug_args_path!r}.")
        self.debug_args_path = debug_args_path

    def notices(self) -> list[str]:
        """The settings that have no effect here."""
        return ["DebugArgsPath debug_args_path"]
