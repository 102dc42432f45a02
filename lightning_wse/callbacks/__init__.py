"""Model Zoo's callbacks, and those behind `SimpleTrainConfig`. Each is also a Lightning callback."""

from lightning_wse.callbacks import _bridge  # noqa: F401  It starts to watch for our loggers.
from lightning_wse.callbacks._base import Callback, ValidationCallback
from lightning_wse.callbacks._big_code_eval_harness import BigCodeEvalHarness
from lightning_wse.callbacks._check_loss import CheckLoss
from lightning_wse.callbacks._checkpoint import Checkpoint
from lightning_wse.callbacks._compute_norm import ComputeNorm
from lightning_wse.callbacks._count_params import CountParams
from lightning_wse.callbacks._debug_args_path import DebugArgsPath
from lightning_wse.callbacks._dump_activations import DumpActivations
from lightning_wse.callbacks._dump_available_tensor_names import DumpAvailableTensorNames
from lightning_wse.callbacks._eleuther_eval_harness import EleutherEvalHarness
from lightning_wse.callbacks._email_notification import EmailNotification
from lightning_wse.callbacks._equal_micro_batches import EqualMicroBatches
from lightning_wse.callbacks._evaluation_schedule import EvaluationSchedule
from lightning_wse.callbacks._export_to_hugging_face import ExportToHuggingFace
from lightning_wse.callbacks._flags import GlobalFlags, ScopedTrainFlags, ScopedValidateFlags
from lightning_wse.callbacks._flop_utilization import FlopUtilization
from lightning_wse.callbacks._globals import register_global_callback
from lightning_wse.callbacks._hf_cache_dir import HFCacheDir
from lightning_wse.callbacks._int8_linear import Int8Linear
from lightning_wse.callbacks._keep_n_checkpoints import KeepNCheckpoints
from lightning_wse.callbacks._load_checkpoint_states import LoadCheckpointStates
from lightning_wse.callbacks._log_input_summaries import LogInputSummaries
from lightning_wse.callbacks._log_optimizer_param_group import LogOptimizerParamGroup
from lightning_wse.callbacks._log_sparsity import LogSparsity
from lightning_wse.callbacks._logging import Logging
from lightning_wse.callbacks._loops import LoopCallback, TrainingLoop, ValidationLoop
from lightning_wse.callbacks._lora import Lora
from lightning_wse.callbacks._model_eval_metrics import ModelEvalMetrics
from lightning_wse.callbacks._model_zoo_params_metadata import ModelZooParamsMetadata
from lightning_wse.callbacks._norm_tensor_listener import NormTensorListener
from lightning_wse.callbacks._op_profiler import OpProfiler
from lightning_wse.callbacks._periodic_export import PeriodicExport
from lightning_wse.callbacks._precision import MixedPrecision, Precision
from lightning_wse.callbacks._rate_profiler import RateProfiler
from lightning_wse.callbacks._rolling_checkpoints import RollingCheckpoints
from lightning_wse.callbacks._save_checkpoint_state import SaveCheckpointState
from lightning_wse.callbacks._save_performance_data import SavePerformanceData
from lightning_wse.callbacks._selective_grad import SelectiveGrad
from lightning_wse.callbacks._skip_bad_steps import SkipBadSteps
from lightning_wse.callbacks._sparsity import SparsityCallback
from lightning_wse.callbacks._starting_point import StartingPoint
from lightning_wse.callbacks._summary_tensor_listener import SummaryTensorListener
from lightning_wse.callbacks._watch import Watch
from lightning_wse.callbacks._weight_compression import WeightCompression
from lightning_wse.callbacks._weight_ema import WeightEMA
from lightning_wse.callbacks._z_loss import ZLoss

__all__ = [
    "BigCodeEvalHarness",
    "Callback",
    "CheckLoss",
    "Checkpoint",
    "ComputeNorm",
    "CountParams",
    "DebugArgsPath",
    "DumpActivations",
    "DumpAvailableTensorNames",
    "EleutherEvalHarness",
    "EmailNotification",
    "EqualMicroBatches",
    "EvaluationSchedule",
    "ExportToHuggingFace",
    "FlopUtilization",
    "GlobalFlags",
    "HFCacheDir",
    "Int8Linear",
    "KeepNCheckpoints",
    "LoadCheckpointStates",
    "LogInputSummaries",
    "LogOptimizerParamGroup",
    "LogSparsity",
    "Logging",
    "LoopCallback",
    "Lora",
    "MixedPrecision",
    "ModelEvalMetrics",
    "ModelZooParamsMetadata",
    "NormTensorListener",
    "OpProfiler",
    "PeriodicExport",
    "Precision",
    "RateProfiler",
    "RollingCheckpoints",
    "SaveCheckpointState",
    "SavePerformanceData",
    "ScopedTrainFlags",
    "ScopedValidateFlags",
    "SelectiveGrad",
    "SkipBadSteps",
    "SparsityCallback",
    "StartingPoint",
    "SummaryTensorListener",
    "TrainingLoop",
    "ValidationCallback",
    "ValidationLoop",
    "Watch",
    "WeightCompression",
    "WeightEMA",
    "ZLoss",
    "register_global_callback",
]
