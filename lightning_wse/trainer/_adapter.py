"""The LightningModule in which a Trainer's model runs."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import lightning.pytorch as pl
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch.optim import Optimizer

from lightning_wse.callbacks import SparsityCallback
from lightning_wse.callbacks._base import Outputs
from lightning_wse.plugin._lightning import steering
from lightning_wse.plugin._patching import evaluating, swapped
from lightning_wse.trainer._data import Feed
from lightning_wse.trainer._fit import Fit
from lightning_wse.trainer._validation import Batches, Validation

if TYPE_CHECKING:
    from lightning_wse.trainer._trainer import Trainer

Validating = Callable[[], tuple[Validation, Batches]]
# A validation's length is not always known. Lightning stops when the batches do.
_UNKNOWN_LENGTH = 2**40


class Adapter(pl.LightningModule):
    """Lightning iterates, and each of its hooks is passed on to the Trainer's fit or validation."""

    _saves_on_sigterm = True

    def __init__(self, owner: "Trainer", fit: Fit | None = None, validating: Validating | None = None) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.model = owner.model
        self._owner = owner
        self._fit = fit
        self._validating = validating
        self._validation: tuple[Validation, Batches] | None = None
        self._outputs: Outputs = {}
        self._scope = contextlib.ExitStack()

    def configure_callbacks(self) -> list[pl.Callback]:
        # Callbacks such as EarlyStopping read this to decide that they act after a validation, not after an epoch.
        self.trainer.check_val_every_n_epoch = None
        return [*self._owner._lightning_callbacks, _Failures()]

    def configure_optimizers(self) -> Optimizer:
        return self._owner._required_optimizer()

    def setup(self, stage: str) -> None:
        owner, lightning = self._owner, self.trainer
        self._scope.enter_context(swapped(owner, _running=lightning, _adapter=self, _fit=self._fit))
        self._scope.enter_context(owner._folders.logging(owner.logging.log_level))
        self._scope.enter_context(_without_epoch_message())
        owner._give_notice()
        for callback in owner.get_callbacks(SparsityCallback):
            callback._expect(owner, getattr(owner.loop, "max_steps", None))
        lightning.loggers = [*lightning.loggers, *owner.loggers]
        lightning.enable_autolog_hparams = False
        # A checkpoint may be loaded inside this loop, and its tensors be trained afterwards.
        lightning.validate_loop.inference_mode = lightning.validate_loop.verbose = False
        # Where Lightning, and so the streaming engine, looks for it.
        lightning.precision_plugin.scaler = owner.precision.scaler  # type: ignore[attr-defined]

    def on_fit_start(self) -> None:
        self._training.start(self.trainer)

    @property
    def _training(self) -> Fit:
        assert self._fit is not None
        return self._fit

    def train_dataloader(self) -> Feed:
        return self._training.feed()

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        self._training.start_batch(batch)

    def training_step(self, batch: Any) -> Outputs:
        self._outputs = self._owner._in_parts(self._owner.training_step, batch, "fit")
        steering.set_global_step(self.trainer, self._owner.global_step)
        return self._outputs

    def backward(self, loss: Any, *args: Any, **kwargs: Any) -> None:
        self._owner._differentiate(loss)

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        own, self._outputs = self._outputs, {}
        self._training.end_batch(self.trainer, own, batch)

    def on_train_end(self) -> None:
        # These are still due if a Lightning callback has stopped the fit early.
        self._training.end_segment()
        self._training.save_end()

    def on_fit_end(self) -> None:
        self._training.end()

    def val_dataloader(self) -> Feed:
        return Feed(self._validation_batches, _UNKNOWN_LENGTH)

    def _validation_batches(self) -> Batches:
        self._validation = (self._validating or self._training.validation)()
        yield from self._validation[1]
        self._validation = None

    def validation_step(self, batch: Any) -> Outputs:
        assert self._validation is not None
        return self._validation[0].step(batch)

    def _validate_now(self, validating: Validating) -> None:
        """For a hook that validates, inside a run that Lightning is already iterating."""
        strategy = self.trainer.strategy
        with swapped(self, _validation=validating()), evaluating(self):
            assert self._validation is not None
            batches = self._validation[1]
            try:
                for batch in batches:
                    strategy.validation_step(strategy.batch_to_device(batch))
            except Exception as error:
                batches.throw(error)

    def teardown(self, stage: str) -> None:
        self._scope.close()

    def _fail(self, error: BaseException) -> None:
        with self._scope:
            if self._validation is not None:
                with contextlib.suppress(type(error)):
                    self._validation[1].throw(error)
            if self._fit is not None:
                try:
                    if isinstance(error, SIGTERMException):
                        self._fit.save_for_restart()
                finally:
                    self._fit.fail(error)


@contextlib.contextmanager
def _without_epoch_message() -> Iterator[None]:
    """Lightning would report that its one epoch is over, which is no limit of the user's."""

    def passes(record: logging.LogRecord) -> bool:
        return not record.getMessage().startswith("`Trainer.fit` stopped")

    logger = logging.getLogger("lightning.pytorch.utilities.rank_zero")
    logger.addFilter(passes)
    try:
        yield
    finally:
        logger.removeFilter(passes)


class _Failures(pl.Callback):
    """Lightning tells callbacks of an exception, but not the module."""

    def on_exception(self, trainer: pl.Trainer, pl_module: pl.LightningModule, exception: BaseException) -> None:
        assert isinstance(pl_module, Adapter)
        pl_module._fail(exception)
