"""Weight streaming for PyTorch Lightning.

Importing this package registers ``"wse"`` as the name of a strategy and of an accelerator.
"""

from lightning_wse import callbacks, loggers, registry, simple_train, sparsity
from lightning_wse._summaries import summarize_scalar, summarize_tensor
from lightning_wse.data import DataLoader
from lightning_wse.plugin._accelerator import WSEAccelerator
from lightning_wse.plugin._other_namespace import explain_mixed_imports as _explain_mixed_imports
from lightning_wse.plugin._strategy import WSEStrategy
from lightning_wse.plugin._tensor_parallel import TensorParallelStrategy
from lightning_wse.plugin._wse_precision import WSEPrecision
from lightning_wse.simple_train import SimpleTrainConfig
from lightning_wse.streaming._errors import MemoryXError
from lightning_wse.trainer import ClusterConfig, Trainer, backend

__all__ = [
    "ClusterConfig",
    "DataLoader",
    "MemoryXError",
    "SimpleTrainConfig",
    "TensorParallelStrategy",
    "Trainer",
    "WSEAccelerator",
    "WSEPrecision",
    "WSEStrategy",
    "backend",
    "callbacks",
    "loggers",
    "registry",
    "simple_train",
    "sparsity",
    "summarize_scalar",
    "summarize_tensor",
]

_explain_mixed_imports()
