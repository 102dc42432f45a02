"""Model Zoo's hooks around validation. Lightning's loop draws the batches from these generators."""

import contextlib
from collections.abc import Generator, Sequence
from typing import TYPE_CHECKING, Any

from lightning_wse.callbacks._base import Outputs
from lightning_wse.callbacks._loops import ValidationLoop
from lightning_wse.plugin._patching import swapped
from lightning_wse.trainer._data import validation_batches
from lightning_wse.trainer._sources import Source
from lightning_wse.trainer._steps import Batch

if TYPE_CHECKING:
    from lightning_wse.trainer._trainer import Trainer

Batches = Generator[Any, None, None]
_END = object()


class Validation:
    def __init__(self, trainer: "Trainer", loop: ValidationLoop | None) -> None:
        self._trainer = trainer
        self._loop = loop or ValidationLoop(trainer.loop.eval_steps)
        self._index = 0

    def of_all(self, loaders: list[Any], paths: Sequence[Source], loop_idx: int | None, is_last: bool) -> Batches:
        trainer = self._trainer
        with contextlib.ExitStack() as stack:
            trainer.call("on_enter_validate_all", stack, loaders, self._loop)
            for path in paths:
                trainer._load(path)
                for loader in loaders:
                    yield from self.of_one(loader, None)
                for callback in trainer.validation_callbacks:
                    callback.run_validation(trainer, loop_idx, is_last)

    def of_one(self, loader: Any, path: Source) -> Batches:
        trainer, loop, hook = self._trainer, self._loop, self._loop.hook
        with trainer.on_exception(hook), contextlib.ExitStack() as stack:
            stack.enter_context(trainer.name_scope(trainer.get_val_dataloader_scope(loader)))
            trainer.call(f"on_enter_{hook}", stack, loader, loop)
            trainer._load(path)
            stack.enter_context(trainer._folders.executing(mode=hook, global_step=trainer.global_step))
            stack.enter_context(swapped(trainer, _batch=None))
            trainer.call(f"on_{hook}_start", trainer.model, loader, loop)
            batches = validation_batches(loader, loop.eval_steps)
            self._index, batch = 0, next(batches)
            while batch is not _END:
                following = next(batches, _END)
                final = following is _END
                logs = final or trainer.logging._logs(self._index + 1)
                trainer._batch = Batch(first=self._index == 0, final=final, logs=logs, step=trainer.global_step)
                yield batch
                self._index, batch = self._index + 1, following
            trainer._batch = None
            trainer.call(f"on_{hook}_end", trainer.model, loop)

    def step(self, batch: Any) -> Outputs:
        trainer, hook = self._trainer, self._loop.hook
        assert trainer._batch is not None
        trainer.call(f"on_{hook}_batch_start", trainer.model, batch, self._index)
        outputs = trainer._in_parts(trainer.validation_step, batch, "validate")
        trainer._batch.loss = trainer._loss_of_all_ranks(outputs)
        trainer.call(f"on_{hook}_batch_end", trainer.model, outputs, batch, self._index)
        return outputs
