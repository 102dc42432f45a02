"""Checkpoint formats other than Lightning's own."""

from lightning_wse.formats._mdl_reader import load_mdl
from lightning_wse.formats._mdl_writer import save_mdl
from lightning_wse.formats._pickled import PickledObject

__all__ = ["PickledObject", "load_mdl", "save_mdl"]
