"""The built-in callbacks and loggers leave an exact resume exact, in Lightning's Trainer."""

import pytest
import torch
from harness import assert_same
from lightning.pytorch.callbacks import ModelCheckpoint
from zoo_hooks import Memory, fit, rows

from lightning_wse import callbacks as C
from lightning_wse.loggers import ProgressLogger, TensorBoardLogger


def watching(url):
    return [
        *[C.CheckLoss(), C.ComputeNorm(), C.LogOptimizerParamGroup("lr"), C.ModelEvalMetrics(), C.RateProfiler()],
        *[C.SavePerformanceData(), C.ModelZooParamsMetadata({"a": 1}), C.DumpAvailableTensorNames()],
        *[C.LoadCheckpointStates(), C.KeepNCheckpoints(9), C.SaveCheckpointState(2), C.LogInputSummaries()],
        *[C.CountParams(), C.SummaryTensorListener("seen", "net.1"), C.NormTensorListener("size", "net.*")],
        *[C.DumpActivations(), C.OpProfiler(8, 8), C.EmailNotification("a@example.org", f"{url}/200")],
        *[C.GlobalFlags(), C.ScopedTrainFlags(), C.ScopedValidateFlags(), C.DebugArgsPath("debug.yaml")],
    ]


def changing(kind):
    lora, selective = C.Lora({"r": 2, "dropout": 0.3}), C.SelectiveGrad({"param_filter": "net.0.weight"})
    return {"none": [], "lora": [lora], "selective": [selective]}[kind]


@pytest.mark.slow_after_first
@pytest.mark.filterwarnings("error:.*(not exact|was still due)")
@pytest.mark.parametrize(("path", "kind"), [("host", "none"), ("disk", "lora"), ("disk", "selective")])
def test_a_resumed_run_has_the_same_weights_and_logs(tmp_path, mail, path, kind):
    def run(name, *callbacks, **options):
        options |= {"train": rows(8, shuffle=True), "val": rows(1), "val_check_interval": 4, "max_epochs": 2}
        return fit(tmp_path / name, *changing(kind), *callbacks, path=path, accumulate_grad_batches=2, **options)

    def watched(name, **options):
        memory, saver = Memory(), ModelCheckpoint(tmp_path / name, "{step}", every_n_train_steps=1, save_top_k=-1)
        options |= {"logger": [memory, ProgressLogger(), TensorBoardLogger()], "enable_checkpointing": True}
        module = run(name, *watching(mail[0]), saver, **options)
        return module, {tag: each for tag, each in memory.values.items() if not tag.endswith(("per_sec", "counts"))}

    whole, logged = watched("whole")
    assert_same(whole, run("bare"))
    assert {"loss", "validate_0/loss", "model_wise_grad_norm", "lr/0", "size/__all__", "input"} < logged.keys()
    losses = whole.losses
    # Inside an epoch, and at its end with a validation still to come.
    for step in (3, 4):
        resumed, again = watched(str(step), ckpt_path=tmp_path / f"whole/step={step}.ckpt")
        whole.losses = losses[2 * step :]
        assert_same(resumed, whole)
        for tag, values in logged.items():
            later = {at: value for at, value in values.items() if at > step}
            torch.testing.assert_close({at: again[tag][at] for at in later}, later, rtol=0, atol=0)
            torch.testing.assert_close(again[tag], {at: values[at] for at in again[tag]}, rtol=0, atol=0)
