"""A user's own classes, which a file names as `mine.Name`."""

import os
import signal

from lightning_wse.callbacks import Callback

addresses = []


class Stop(Callback):
    """At the step that the variable STOP names, with SIGTERM or an error."""

    def on_train_batch_start(self, trainer, model, batch, batch_idx):
        how, _, step = os.environ.get("STOP", "").partition(" at ")
        if step == str(trainer.global_step + 1):
            if how == "crash":
                raise RuntimeError("the power is gone")
            signal.raise_signal(signal.SIGTERM)


class Addresses(Callback):
    def on_train_end(self, trainer, model, loop, loop_idx):
        tensors = [*model.parameters(), *(each["exp_avg"] for each in trainer.optimizer.state.values())]
        addresses.append([each.data_ptr() for each in tensors])


class Scaled(Callback):
    def __init__(self, factor: float):
        self.factor = factor

    def on_after_forward(self, trainer, model, outputs, batch):
        outputs["loss"] = outputs["loss"] * self.factor
