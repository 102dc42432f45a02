"""StochasticWeightAveraging sets itself up in `on_train_epoch_start`, which a resumed epoch does not call."""

import lightning.pytorch as pl
from lightning.pytorch.callbacks import StochasticWeightAveraging

from lightning_wse.plugin._patching import swapped


def catch_up(callback: StochasticWeightAveraging, trainer: "pl.Trainer", epoch: int) -> None:
    """``epoch`` is the last one whose start the callback had seen."""
    module, counters = trainer.lightning_module, trainer.fit_loop.epoch_progress.current
    if callback._scheduler_state is None:
        return
    # For an epoch that it has averaged already, the hook only makes the scheduler, which disturbs the rates.
    groups = [(group, dict(group)) for group in trainer.optimizers[0].param_groups]
    with swapped(counters, completed=callback._latest_update_epoch):
        callback.on_train_epoch_start(trainer, module)
    for group, before in groups:
        group.update(before)
    if epoch == callback.swa_end + 1:
        # The extra epoch that measures batch statistics. The hook clears them.
        buffers = {name: buffer.clone() for name, buffer in module.named_buffers()}
        with swapped(counters, completed=epoch):
            callback.on_train_epoch_start(trainer, module)
        for name, buffer in module.named_buffers():
            buffer.copy_(buffers[name])
        trainer.fit_loop._skip_backward = counters.completed == epoch
