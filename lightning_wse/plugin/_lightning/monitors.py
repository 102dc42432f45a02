"""Keeps ModelCheckpoint and EarlyStopping from judging by a value of an earlier step."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

from lightning_wse.plugin._patching import swapped

MONITORS = (EarlyStopping, ModelCheckpoint)


def judging_only(monitor: EarlyStopping | ModelCheckpoint, is_fresh: Callable[[], bool]) -> AbstractContextManager:
    name = "_run_early_stopping_check" if isinstance(monitor, EarlyStopping) else "_save_topk_checkpoint"
    judge = getattr(monitor, name)

    def judge_if_fresh(*args: Any) -> None:
        if is_fresh():
            judge(*args)

    return swapped(monitor, **{name: judge_if_fresh})
