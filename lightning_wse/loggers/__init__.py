"""Model Zoo's loggers. Each is also a Lightning logger."""

from lightning_wse.loggers._base import Logger

__all__ = ["Logger"]
