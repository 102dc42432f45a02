"""A whole training run from one flat set of fields, with the names and meanings of Marin's `SimpleTrainConfig`."""

from lightning_wse.data import ScheduleStep
from lightning_wse.simple_train._config import SimpleTrainConfig
from lightning_wse.simple_train._monitoring import ProfilerConfig, WatchConfig
from lightning_wse.simple_train._optimizers import AdamConfig, CustomConfig, LionConfig, MuonConfig, OptimizerConfig
from lightning_wse.simple_train._resources import DeviceConfig, ResourceConfig

__all__ = [
    "AdamConfig",
    "CustomConfig",
    "DeviceConfig",
    "LionConfig",
    "MuonConfig",
    "OptimizerConfig",
    "ProfilerConfig",
    "ResourceConfig",
    "ScheduleStep",
    "SimpleTrainConfig",
    "WatchConfig",
]
