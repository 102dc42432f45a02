import importlib.util
import logging
import re

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray
from zoo_hooks import Memory, fit, rows

from lightning_wse.callbacks import Callback
from lightning_wse.loggers import ProgressLogger, TensorBoardLogger, WandbLogger

RATES = {"local_samples_per_sec", "avg_samples_per_sec", "avg_steps_per_sec"}
# Each has four finite values.
AWKWARD = {
    "diverged": torch.tensor([1e20] * 4 + [torch.nan]),
    "close": torch.tensor([1, 1, 1, 1 + 2**-52], dtype=torch.float64),
    "hashes": torch.full((4,), 2**60),
    "zeros": torch.zeros(4),
    "sparse": torch.eye(2).to_sparse(),
}


def events(folder):
    return EventAccumulator(str(folder)).Reload()


def series(folder, tag):
    return [(event.step, event.value) for event in events(folder).Scalars(tag)]


def test_progress_needs_no_callback_and_reports_whole_steps(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("lightning.pytorch.wse"), "handlers", [caplog.handler])
    memory = Memory()
    module = fit(tmp_path, logger=[ProgressLogger(), memory], val=rows(3), accumulate_grad_batches=2)
    values, losses = memory.values, [sum(module.losses[at : at + 2]) / 2 for at in (0, 2)]
    assert values["loss"] == pytest.approx({1: losses[0], 2: losses[1]})
    assert values["validate_0/loss"] == pytest.approx({2: sum(module.val_losses) / 3})
    assert RATES | {f"validate_0/{tag}" for tag in RATES} < values.keys()
    assert values["avg_samples_per_sec"][2] == pytest.approx(4 * values["avg_steps_per_sec"][2])
    assert re.search(rf"Train Device=CPU, Step=2, Loss={losses[1]:.5f}, Rate=\S+ samples/sec, GlobalRate=", caplog.text)
    assert "Eval Device=CPU, GlobalStep=2, Batch=3" in caplog.text


def test_a_logger_gets_its_hooks_and_one_finalize(tmp_path):
    class Counting(Memory):
        def on_train_batch_end(self, trainer, *args):
            super().on_train_batch_end(trainer, *args)
            self.name = f"step {trainer.global_step}"

        def finalize(self):
            super().finalize()
            self.name += " finalized"

    logger = Counting()
    fit(tmp_path, Callback(), logger=logger)
    assert logger.name == "step 4 finalized"


def test_tensorboard_shows_one_run_after_an_interruption(tmp_path):
    def run(**options):
        saver = ModelCheckpoint(filename="{step}", every_n_train_steps=2, save_top_k=-1)
        options |= {"logger": [TensorBoardLogger(), ProgressLogger()], "enable_checkpointing": True}
        return fit(tmp_path, saver, path="host", **options)

    first, second = run(max_steps=3), run(ckpt_path=tmp_path / "checkpoints" / "step=2.ckpt")
    assert series(tmp_path / "events", "loss") == list(enumerate(first.losses[:2] + second.losses, start=1))
    assert (
        make_ndarray(events(tmp_path / "events").Tensors("row")[-1].tensor_proto) == rows().dataset[6].numpy()
    ).all()
    assert events(tmp_path / "events").Histograms("row/histogram")[-1].histogram_value.num == 3


def test_legacy_folders_and_a_second_use(tmp_path):
    logger = TensorBoardLogger(tmp_path / "old", legacy_event_dirs=True)
    assert not (tmp_path / "old").exists()
    module = fit(tmp_path, logger=[logger, ProgressLogger()], val=rows(1))
    module.trainer.fit_loop.max_epochs = 2
    module.trainer.fit(module, rows(), rows(1))
    assert sorted(series(tmp_path / "old" / "train", "loss")) == list(enumerate(module.losses, start=1))
    assert sorted(series(tmp_path / "old" / "eval", "loss")) == list(zip((4, 8), module.val_losses, strict=True))


def test_tensorboard_takes_any_value(tmp_path):
    tensors = {"half": torch.tensor([1.5, torch.inf]).bfloat16(), "mask": torch.tensor([[True, False]])}
    logger = TensorBoardLogger(tmp_path)
    logger.log_metrics({**tensors, "text": "<b>a</b>", "group": {"one": 1}, "empty": torch.empty(0)}, 1)
    logger.finalize()
    found = events(tmp_path / "events")
    for tag, value in tensors.items():
        assert make_ndarray(found.Tensors(tag)[0].tensor_proto).tolist() == value.tolist()
    assert found.Tensors("text/text_summary")[0].tensor_proto.string_val == [b"    <b>a</b>"]
    assert found.Scalars("group/one")[0].value == 1


def test_tensorboard_makes_a_histogram_of_awkward_tensors(tmp_path):
    logger = TensorBoardLogger(tmp_path)
    logger.log_metrics(AWKWARD, 1)
    logger.finalize()
    found = events(tmp_path / "events")
    for tag in AWKWARD:
        assert sum(found.Histograms(f"{tag}/histogram")[0].histogram_value.bucket) == 4


def test_wandb_makes_a_histogram_of_awkward_tensors(tmp_path, wandb):
    seen = {}

    class Awkward(Callback):
        def on_train_batch_end(self, trainer, *args):
            trainer.log_metrics(**AWKWARD, nothing=torch.full((2,), torch.nan))
            seen.update({tag: sum(wandb.run.summary[tag]["values"]) for tag in (*AWKWARD, "nothing")})

    fit(tmp_path, Awkward(), logger=WandbLogger("p"), max_steps=1)
    assert seen == dict.fromkeys(AWKWARD, 4) | {"nothing": 0}


@pytest.mark.skipif(importlib.util.find_spec("wandb") is not None, reason="wandb is installed")
def test_wandb_names_its_extra():
    with pytest.raises(ModuleNotFoundError, match=r"lightning-wse\[wandb\]"):
        WandbLogger()


def test_wandb_continues_the_run_in_model_dir(tmp_path, wandb):
    seen = []

    class Look(Callback):
        def on_fit_end(self, trainer, loop):
            seen.append((wandb.run.id, wandb.run.group, wandb.run.summary["global_step"], wandb.run.summary["loss"]))

    for resume in ("auto", "auto", "never"):
        module = fit(tmp_path, Look(), logger=[WandbLogger("p", "g", resume=resume), ProgressLogger()])
    assert seen[0] == seen[1] == (seen[0][0], "g", 4, module.losses[-1])
    assert seen[2][0] != seen[0][0]
    assert wandb.run is None
    assert list((tmp_path / "wandb").glob(f"offline-run-*-{seen[0][0]}"))
