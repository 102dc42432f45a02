"""Weight streaming for PyTorch Lightning.

Importing this package registers ``"wse"`` as the name of a strategy and of an accelerator.
"""

from lightning_wse import callbacks, loggers
from lightning_wse._summaries import summarize_scalar, summarize_tensor
from lightning_wse.plugin._accelerator import WSEAccelerator
from lightning_wse.plugin._other_namespace import explain_mixed_imports as _explain_mixed_imports
from lightning_wse.plugin._strategy import WSEStrategy
from lightning_wse.streaming._errors import MemoryXError

__all__ = [
    "MemoryXError",
    "WSEAccelerator",
    "WSEStrategy",
    "callbacks",
    "loggers",
    "summarize_scalar",
    "summarize_tensor",
]

_explain_mixed_imports()
