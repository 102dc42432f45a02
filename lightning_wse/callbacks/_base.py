"""The hooks of a Model Zoo callback."""

# mypy: disable-error-code="override"

from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import lightning.pytorch as pl
from torch.nn import Module
from torch.optim import Optimizer

from lightning_wse.loggers import Logger

if TYPE_CHECKING:
    from lightning_wse.callbacks._view import TrainerView

Outputs = dict[str, Any]

# Lightning's hooks that Model Zoo has too, with other arguments.
COLLIDING = frozenset(
    {
        "setup",
        "on_fit_start",
        "on_fit_end",
        "on_train_start",
        "on_train_end",
        "on_train_batch_start",
        "on_train_batch_end",
        "on_before_backward",
        "on_after_backward",
        "on_before_optimizer_step",
        "on_save_checkpoint",
        "on_load_checkpoint",
    }
)
BRIDGED = COLLIDING | {
    "teardown",
    "on_exception",
    "on_before_zero_grad",
    "on_validation_start",
    "on_validation_batch_start",
    "on_validation_batch_end",
    "on_validation_epoch_end",
    "on_validation_end",
}


class Callback(pl.Callback):
    """Has Model Zoo's hooks, and runs in `lightning_wse.Trainer` and in Lightning's."""

    if not TYPE_CHECKING:

        def __getattribute__(self, name: str) -> Any:
            # Lightning looks its hooks up on the instance, while `super()` and mixins see only the classes' own
            # methods. A hook that was set on the instance is left alone: an exact resume mutes hooks that way.
            found = super().__getattribute__(name)
            if name not in BRIDGED or name in vars(self):
                return found
            from lightning_wse.callbacks._bridge import for_either_trainer

            return for_either_trainer(self, name, found)

    def pre_setup(self, trainer: "TrainerView") -> None: ...

    def setup(self, trainer: "TrainerView") -> None: ...

    def on_enter_fit(
        self, trainer: "TrainerView", stack: ExitStack, train_dataloader: Any, val_dataloader: Any, loop: Any
    ) -> None: ...

    def on_fit_start(self, trainer: "TrainerView", train_dataloader: Any, val_dataloader: Any, loop: Any) -> None: ...

    def on_fit_end(self, trainer: "TrainerView", loop: Any) -> None: ...

    def on_fit_exception(self, trainer: "TrainerView", exception: BaseException) -> None: ...

    def on_enter_train(
        self, trainer: "TrainerView", stack: ExitStack, train_dataloader: Any, loop: Any, loop_idx: int
    ) -> None: ...

    def on_train_start(
        self, trainer: "TrainerView", model: Module, train_dataloader: Any, loop: Any, loop_idx: int
    ) -> None: ...

    def on_train_end(self, trainer: "TrainerView", model: Module, loop: Any, loop_idx: int) -> None: ...

    def on_train_exception(self, trainer: "TrainerView", exception: BaseException) -> None: ...

    def on_train_batch_start(self, trainer: "TrainerView", model: Module, batch: Any, batch_idx: int) -> None: ...

    def on_train_batch_end(
        self, trainer: "TrainerView", model: Module, outputs: Outputs, batch: Any, batch_idx: int
    ) -> None: ...

    def on_before_forward(
        self, trainer: "TrainerView", model: Module, batch: Any, args: list, kwargs: dict
    ) -> None: ...

    def on_after_forward(self, trainer: "TrainerView", model: Module, outputs: Outputs, batch: Any) -> None: ...

    def on_before_backward(self, trainer: "TrainerView", model: Module, outputs: Outputs) -> None: ...

    def on_after_backward(self, trainer: "TrainerView", model: Module, outputs: Outputs) -> None: ...

    def on_before_optimizer_step(self, trainer: "TrainerView", model: Module, optimizer: Optimizer) -> None: ...

    def on_after_optimizer_step(self, trainer: "TrainerView", model: Module, optimizer: Optimizer) -> None: ...

    def on_before_optimizer_zero_grad(self, trainer: "TrainerView", model: Module, optimizer: Optimizer) -> None: ...

    def on_after_optimizer_zero_grad(self, trainer: "TrainerView", model: Module, optimizer: Optimizer) -> None: ...

    def on_before_scheduler_step(
        self, trainer: "TrainerView", model: Module, optimizer: Optimizer, scheduler: Any
    ) -> None: ...

    def on_after_scheduler_step(
        self, trainer: "TrainerView", model: Module, optimizer: Optimizer, scheduler: Any
    ) -> None: ...

    def on_enter_validate_all(
        self, trainer: "TrainerView", stack: ExitStack, val_dataloaders: Any, loop: Any
    ) -> None: ...

    def on_enter_validate(self, trainer: "TrainerView", stack: ExitStack, val_dataloader: Any, loop: Any) -> None: ...

    def on_validate_start(self, trainer: "TrainerView", model: Module, val_dataloader: Any, loop: Any) -> None: ...

    def on_validate_end(self, trainer: "TrainerView", model: Module, loop: Any) -> None: ...

    def on_validate_exception(self, trainer: "TrainerView", exception: BaseException) -> None: ...

    def on_validate_batch_start(self, trainer: "TrainerView", model: Module, batch: Any, batch_idx: int) -> None: ...

    def on_validate_batch_end(
        self, trainer: "TrainerView", model: Module, outputs: Outputs, batch: Any, batch_idx: int
    ) -> None: ...

    def on_before_load_checkpoint(self, trainer: "TrainerView", ckpt_path: str | None) -> None: ...

    def preprocess_checkpoint(self, trainer: "TrainerView", state_dict: dict) -> None: ...

    def on_load_checkpoint(self, trainer: "TrainerView", state_dict: dict) -> None: ...

    def on_save_checkpoint(self, trainer: "TrainerView", state_dict: dict) -> None: ...

    def postprocess_checkpoint(self, trainer: "TrainerView", state_dict: dict) -> None: ...

    def on_after_save_checkpoint(self, trainer: "TrainerView", ckpt_path: str | None) -> None: ...

    def finalize(self) -> None: ...

    def _prepare_model(self, model: Module) -> None:
        """Changes the model's structure, before any optimizer sees it. The weights may be on the meta device."""


# A Model Zoo logger is a callback too, so its hooks may call `super()`.
for _name, _hook in vars(Callback).items():
    if not _name.startswith("_") and not hasattr(Logger, _name):
        setattr(Logger, _name, _hook)


class ValidationCallback(Callback):
    """Runs a validation of its own, after those of the validation loaders."""

    def run_validation(self, trainer: "TrainerView", loop_idx: int | None, is_last: bool) -> None:
        raise NotImplementedError(f"{type(self).__name__} must define run_validation.")
