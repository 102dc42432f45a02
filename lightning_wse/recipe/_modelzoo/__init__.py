"""Translates Model Zoo trainer files into native recipes."""

from lightning_wse.recipe._modelzoo._flags import Flags, add_flags, split_flags
from lightning_wse.recipe._modelzoo._translation import Translation, recognizes, translate

__all__ = ["Flags", "Translation", "add_flags", "recognizes", "split_flags", "translate"]
