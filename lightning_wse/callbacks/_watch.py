"""Logs norms and histograms of gradients, weights, updates and optimizer state."""

import collections
import math
import re
from collections.abc import Sequence
from typing import Any, Literal

import lightning.pytorch as pl
import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_wse._checks import check_choice, check_counts
from lightning_wse.callbacks._histograms import histogram_of, log_histogram, shows_histograms
from lightning_wse.callbacks._norms import squares
from lightning_wse.callbacks._stepping import GradientCallback, copy_of
from lightning_wse.plugin._lightning import progress
from lightning_wse.streaming._compact import stored
from lightning_wse.streaming._optimizer import is_array
from lightning_wse.streaming._shards import is_split, whole

Target = Literal["grads", "params", "updates", "opt_state"]
_PREFIXES = {"grads": "grad", "params": "params", "updates": "updates", "opt_state": "opt_state"}
_LAYER_NUMBER = re.compile(r"(?<=\.)\d+\.|^\d+\.")


class Watch(GradientCallback):
    """Logs `<prefix>/norm/total`, `<prefix>/norm/<name>` and `<prefix>/hist/<name>`.

    The prefix is `grad` for the unclipped gradients, `params` for the trainable weights before the step, `updates` for
    their change in it, and `opt_state` for the optimizer's arrays after it.

    Args:
        watch_targets: Some of `grads`, `params`, `updates` and `opt_state`.
        include_norms: Whether L2 norms are logged.
        include_per_parameter_norms: Whether each tensor's is, beside the total.
        include_histograms: Whether each tensor's histogram is. That takes TensorBoard or Weights & Biases.
        split_scan_layers: If false, the same tensor of every layer counts as one, without the layer's number.
        interval: It logs at the steps 0, `interval`, 2 * `interval`, and so on.
    """

    def __init__(
        self,
        watch_targets: Sequence[Target] = ("grads", "params"),
        include_norms: bool = True,
        include_per_parameter_norms: bool = True,
        include_histograms: bool = False,
        split_scan_layers: bool = True,
        interval: int = 10,
    ) -> None:
        super().__init__()
        self.watch_targets = [watch_targets] if isinstance(watch_targets, str) else list(watch_targets)
        for target in self.watch_targets:
            check_choice("watch_targets", target, _PREFIXES)
        check_counts(1, interval=interval)
        self.include_norms = include_norms
        self.include_per_parameter_norms = include_per_parameter_norms
        self.include_histograms = include_histograms
        self.split_scan_layers = split_scan_layers
        self.interval = interval
        # From the step that is being watched, until it has been made.
        self._before: dict[str, Tensor] | None = None

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        self._before = None
        if stage == "fit" and self.include_histograms and not any(map(shows_histograms, trainer.loggers)):
            raise ValueError(
                "include_histograms: no logger can show them. Add one for TensorBoard or Weights & Biases."
            )

    def on_before_optimizer_step(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, optimizer: Optimizer
    ) -> None:
        if trainer.global_step % self.interval:
            return
        weights = {name: each for name, each in pl_module.named_parameters() if each.requires_grad}
        # Split tensors are put together by all their ranks.
        if not (trainer.is_global_zero or any(map(is_split, weights.values()))):
            return
        self._log(trainer, "grads", {name: each.grad for name, each in weights.items() if each.grad is not None})
        self._log(trainer, "params", weights)
        copied = weights if "updates" in self.watch_targets else {}
        self._before = {name: copy_of(trainer, each) for name, each in copied.items()}

    def on_train_batch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule, *_: Any, **__: Any) -> None:
        before, self._before = self._before, None
        if before is None:
            return
        weights: dict[str, Any] = dict(pl_module.named_parameters())
        self._log(trainer, "updates", {name: old.neg_().add_(weights[name].detach()) for name, old in before.items()})
        states = [(name, each.state.get(weight, {})) for each in trainer.optimizers for name, weight in weights.items()]
        arrays = {f"{key}/{name}": value for name, state in states for key, value in state.items() if is_array(value)}
        self._log(trainer, "opt_state", arrays)

    def _log(self, trainer: pl.Trainer, target: str, tensors: dict[str, Any]) -> None:
        if target not in self.watch_targets or not tensors:
            return
        prefix, step = _PREFIXES[target], progress.logger_step(trainer)
        groups: dict[str, list[str]] = collections.defaultdict(list)
        for name in tensors:
            groups[name if self.split_scan_layers else _LAYER_NUMBER.sub("", name, count=1)].append(name)
        if self.include_norms:
            sums = {name: each() for name, each in zip(tensors, squares(trainer, [*tensors.values()]), strict=True)}
            norms = {f"{prefix}/norm/total": math.sqrt(sum(sums.values()))}
            progress.offer_to_monitors(trainer, {name: torch.tensor(each) for name, each in norms.items()})
            for tag, names in groups.items() if self.include_per_parameter_norms else ():
                norms[f"{prefix}/norm/{tag}"] = math.sqrt(sum(sums[name] for name in names))
            for logger in trainer.loggers if trainer.is_global_zero else ():
                logger.log_metrics(dict(norms), step)
        for tag, names in groups.items() if self.include_histograms else ():
            found = histogram_of([whole(stored(tensors[name])) for name in names])
            for logger in filter(shows_histograms, trainer.loggers if trainer.is_global_zero else ()):
                if found is not None:
                    log_histogram(logger, f"{prefix}/hist/{tag}", found, step)
