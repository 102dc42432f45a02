"""Model Zoo's callbacks. Each is also a Lightning callback."""

from lightning_wse.callbacks import _bridge  # noqa: F401  It starts to watch for our loggers.
from lightning_wse.callbacks._base import Callback, ValidationCallback
from lightning_wse.callbacks._check_loss import CheckLoss
from lightning_wse.callbacks._compute_norm import ComputeNorm
from lightning_wse.callbacks._debug_args_path import DebugArgsPath
from lightning_wse.callbacks._dump_available_tensor_names import DumpAvailableTensorNames
from lightning_wse.callbacks._email_notification import EmailNotification
from lightning_wse.callbacks._flags import GlobalFlags, ScopedTrainFlags, ScopedValidateFlags
from lightning_wse.callbacks._globals import register_global_callback
from lightning_wse.callbacks._hf_cache_dir import HFCacheDir
from lightning_wse.callbacks._keep_n_checkpoints import KeepNCheckpoints
from lightning_wse.callbacks._load_checkpoint_states import LoadCheckpointStates
from lightning_wse.callbacks._log_optimizer_param_group import LogOptimizerParamGroup
from lightning_wse.callbacks._model_eval_metrics import ModelEvalMetrics
from lightning_wse.callbacks._model_zoo_params_metadata import ModelZooParamsMetadata
from lightning_wse.callbacks._rate_profiler import RateProfiler
from lightning_wse.callbacks._save_checkpoint_state import SaveCheckpointState
from lightning_wse.callbacks._save_performance_data import SavePerformanceData

__all__ = [
    "Callback",
    "CheckLoss",
    "ComputeNorm",
    "DebugArgsPath",
    "DumpAvailableTensorNames",
    "EmailNotification",
    "GlobalFlags",
    "HFCacheDir",
    "KeepNCheckpoints",
    "LoadCheckpointStates",
    "LogOptimizerParamGroup",
    "ModelEvalMetrics",
    "ModelZooParamsMetadata",
    "RateProfiler",
    "SaveCheckpointState",
    "SavePerformanceData",
    "ScopedTrainFlags",
    "ScopedValidateFlags",
    "ValidationCallback",
    "register_global_callback",
]
