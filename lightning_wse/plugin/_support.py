"""The part of the strategy that fits Lightning's other features to streaming, or refuses them."""

from typing import Any

import lightning.pytorch as pl

from lightning_wse.plugin._ranks import Ranks
from lightning_wse.plugin._refusals import check_model, check_optimizer, check_precision
from lightning_wse.streaming._model_copies import ModelCopies


class Support(Ranks):
    _awaiting_setup: tuple[pl.Callback, ...] = ()

    def set_world_ranks(self) -> None:
        check_precision(self.precision_plugin)
        super().set_world_ranks()

    def setup_environment(self) -> None:
        assert self.lightning_module is not None
        check_model(self.lightning_module, self.root_device)
        super().setup_environment()
        callbacks = self.lightning_module.trainer.callbacks  # type: ignore[attr-defined]
        self._awaiting_setup = tuple(each for each in callbacks if _has_setup_method(each))
        for callback in self._awaiting_setup:
            self._wrap_next_setup(callback)

    def _wrap_next_setup(self, callback: pl.Callback) -> None:
        """Weight averaging and pruning copy the model in this hook, which Lightning calls without the strategy."""

        def setup(trainer: "pl.Trainer", module: "pl.LightningModule", *args: Any, **kwargs: Any) -> None:
            del vars(callback)["setup"]
            with self._engine.building(), ModelCopies(self._engine.store, module, self.root_device):
                callback.setup(trainer, module, *args, **kwargs)

        vars(callback)["setup"] = setup

    def on_exception(self, exception: BaseException) -> None:
        for callback in self._awaiting_setup:
            vars(callback).pop("setup", None)
        super().on_exception(exception)

    def setup_optimizers(self, trainer: "pl.Trainer") -> None:
        super().setup_optimizers(trainer)
        for optimizer in self.optimizers:
            check_optimizer(optimizer, self.root_device)

    def setup_precision_plugin(self) -> None:
        assert self.lightning_module is not None
        check_model(self.lightning_module, self.root_device)  # Again, now that ``configure_model`` has run.
        super().setup_precision_plugin()


def _has_setup_method(callback: pl.Callback) -> bool:
    return type(callback).setup is not pl.Callback.setup and "setup" not in vars(callback)
