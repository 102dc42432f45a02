"""Code that imports ``pytorch_lightning`` works, or is told the line to change."""

import importlib

import harness  # First, so that this process imports lightning_wse before pytorch_lightning.
import lightning as L
import pytest
import pytorch_lightning as old

import lightning_wse
from lightning_wse import WSEAccelerator, WSEStrategy

ADVICE = "Change `import pytorch_lightning as pl` to `import lightning.pytorch as pl`"


class Model(old.LightningModule):
    pass


class Data(old.LightningDataModule):
    pass


class Counter(old.Callback):
    batches = 0

    def on_train_batch_end(self, *_):
        self.batches += 1


@pytest.mark.parametrize(
    "options",
    [{"strategy": WSEStrategy()}, {"strategy": "wse"}, {"accelerator": WSEAccelerator()}, {"accelerator": "wse"}],
)
def test_the_other_trainer_is_told_the_line_to_change(options):
    with pytest.raises(TypeError, match=f"the Trainer is built on.*{ADVICE}"):
        old.Trainer(**options)


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("Model", lambda: harness.make_trainer("host").fit(Model(), harness.batches())),
        ("Model", lambda: harness.make_trainer("host").predict(model=Model())),
        ("Data", lambda: harness.make_trainer("host").fit(harness.Task(), Data())),
        ("Data", lambda: harness.make_trainer("host").test(harness.EvaluatedTask(), datamodule=Data())),
        ("Counter", lambda: harness.make_trainer("host", callbacks=Counter())),
        ("DoublePrecision", lambda: harness.make_trainer("host", plugins=[old.plugins.DoublePrecision()])),
    ],
)
def test_the_other_packages_objects_are_told_the_line_to_change(name, call):
    with pytest.raises(TypeError, match=f"{name} is built on.*{ADVICE}"):
        call()


def test_the_other_packages_callbacks_run_from_a_list():
    counter = Counter()
    harness.assert_same(harness.train("disk", callbacks=[counter]), harness.train("plain"))
    assert counter.batches == 6


def test_trainers_that_do_not_stream_are_left_alone():
    assert old.Trainer(accelerator="cpu", max_epochs=3, logger=False).max_epochs == 3
    with pytest.raises(TypeError, match="`model` must be a `LightningModule`"):
        harness.make_trainer("plain").fit(Model())


def test_the_advice_is_the_same_when_the_other_package_is_imported_first(monkeypatch):
    methods = ("__init__", "fit", "validate", "test", "predict")
    for owner, name in [(old.Trainer, "__init__"), *((L.Trainer, name) for name in methods)]:
        monkeypatch.setattr(owner, name, getattr(owner, name).__wrapped__)
    with pytest.raises(ValueError, match="invalid strategy name"):
        old.Trainer(strategy="wse")
    importlib.reload(lightning_wse)
    with pytest.raises(TypeError, match=ADVICE):
        old.Trainer(strategy="wse")
