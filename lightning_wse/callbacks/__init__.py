"""Model Zoo's callbacks. Each is also a Lightning callback."""

from lightning_wse.callbacks import _bridge  # noqa: F401  It starts to watch for our loggers.
from lightning_wse.callbacks._base import Callback, ValidationCallback
from lightning_wse.callbacks._check_loss import CheckLoss
from lightning_wse.callbacks._compute_norm import ComputeNorm
from lightning_wse.callbacks._dump_available_tensor_names import DumpAvailableTensorNames
from lightning_wse.callbacks._globals import register_global_callback

__all__ = [
    "Callback",
    "CheckLoss",
    "ComputeNorm",
    "DumpAvailableTensorNames",
    "ValidationCallback",
    "register_global_callback",
]
