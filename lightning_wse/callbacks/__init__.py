"""Model Zoo's callbacks. Each is also a Lightning callback."""

from lightning_wse.callbacks import _bridge  # noqa: F401  It starts to watch for our loggers.
from lightning_wse.callbacks._base import Callback, ValidationCallback
from lightning_wse.callbacks._globals import register_global_callback

__all__ = ["Callback", "ValidationCallback", "register_global_callback"]
