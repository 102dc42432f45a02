"""Every private name of Lightning that this package depends on."""

from lightning.fabric.utilities.init import _EmptyInit as EmptyInit

__all__ = ["EmptyInit"]
