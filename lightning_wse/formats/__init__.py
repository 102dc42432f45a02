"""Checkpoint formats other than Lightning's own."""

from lightning_wse.formats._mdl_io import MdlCheckpointIO
from lightning_wse.formats._mdl_reader import load_mdl
from lightning_wse.formats._mdl_writer import save_mdl
from lightning_wse.formats._pickled import PickledObject

__all__ = ["MdlCheckpointIO", "PickledObject", "load_mdl", "save_mdl"]
