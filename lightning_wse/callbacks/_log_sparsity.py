"""Logs how sparse the weights are meant to be, and are."""

import os
from typing import Any

from lightning_wse.callbacks._base import Callback
from lightning_wse.callbacks._sparsity import SparsityCallback
from lightning_wse.callbacks._view import TrainerView
from lightning_wse.sparsity import DynamicSparsityAlgorithm


class LogSparsity(Callback):
    """Logs `sparsity/<common prefix>*/target` for each algorithm, and `sparsity/<parameter>/actual`."""

    def setup(self, trainer: TrainerView) -> None:
        if not trainer.get_callbacks(SparsityCallback):
            trainer.logger.warning("LogSparsity has nothing to log, since this run has no sparsity.")

    def on_train_batch_end(self, trainer: TrainerView, *_: Any) -> None:
        for callback in trainer.get_callbacks(SparsityCallback) if trainer.is_log_step else ():
            sparsifier = callback._sparsifier
            for algorithm in callback._algorithms:
                weights = {name: own for name, own in sparsifier.weights.items() if own.algorithm is algorithm}
                glob = os.path.commonprefix([*weights]) + "*"  # noqa: RUF071
                actual = {name: 1 - own.density for name, own in weights.items()}
                if not isinstance(algorithm, DynamicSparsityAlgorithm):
                    glob = "*" if len(callback._algorithms) == 1 else glob
                    live = sum(own.live for own in weights.values())
                    actual = {glob: 1 - live / sum(own.weight.numel() for own in weights.values())}
                values = {f"sparsity/{name}/actual": value for name, value in actual.items()}
                trainer.log_metrics(**{f"sparsity/{glob}/target": algorithm._target(sparsifier.step)}, **values)
