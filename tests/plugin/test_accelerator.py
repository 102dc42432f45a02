import csv
import pickle

import pytest
import torch
from harness import stats, train
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.callbacks import DeviceStatsMonitor
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from lightning_wse import WSEAccelerator

WEIGHT_BYTES = 64_893 * 4


def test_it_carries_the_system_and_the_real_device():
    accelerator = pickle.loads(pickle.dumps(WSEAccelerator(system="CS-2", device="cpu")))
    assert (accelerator.system, accelerator.device) == ("CS-2", "cpu")
    assert WSEAccelerator().system == "CS-3"
    assert WSEAccelerator().device == ("cuda" if torch.cuda.is_available() else "cpu")


def test_a_subclass_works():
    class Mine(WSEAccelerator):
        pass

    assert stats(train("copy", accelerator=Mine()))["streamed_in_bytes"] > 0


@pytest.mark.parametrize(
    ("options", "message"),
    [({"system": "CS-9"}, "system is 'CS-9'.*'CS-2', 'CS-3'"), ({"device": "tpu"}, "device is 'tpu'")],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        WSEAccelerator(**options)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_a_missing_gpu_is_an_error():
    with pytest.raises(ValueError, match="finds no CUDA GPU"):
        WSEAccelerator(device="cuda")


def test_without_the_strategy_it_is_refused():
    with pytest.raises(MisconfigurationException, match="Add strategy='wse'"):
        train("plain", accelerator="wse")


@pytest.mark.parametrize("path", ["disk", "copy"])
def test_the_stats_monitor_logs_streaming_under_the_users_own_accelerator(path, tmp_path):
    module = train(path, callbacks=DeviceStatsMonitor(), logger=CSVLogger(tmp_path), log_every_n_steps=1)
    assert isinstance(module.trainer.accelerator, CPUAccelerator)
    prefix = "DeviceStatsMonitor.on_train_batch_end/"
    with open(tmp_path / "lightning_logs/version_0/metrics.csv") as file:
        last = [row for row in csv.DictReader(file) if row[f"{prefix}cpu_percent"]][-1]
    logged = {name.removeprefix(prefix): float(value) for name, value in last.items() if value}
    assert logged["resident_bytes"] <= logged["peak_resident_bytes"] <= 512 * 1024
    assert logged["memoryx_bytes"] >= 4 * WEIGHT_BYTES
    assert min(logged["streamed_in_bytes"], logged["streamed_out_bytes"]) >= 6 * WEIGHT_BYTES
    assert logged["stall_seconds"] > 0


def test_each_weight_and_gradient_crosses_once_a_pass_when_the_budget_is_ample():
    counted = stats(train({"transfer": "copy"}))
    assert counted["streamed_out_bytes"] == 6 * WEIGHT_BYTES
    assert 6 * WEIGHT_BYTES <= counted["streamed_in_bytes"] <= 3 * 6 * WEIGHT_BYTES


def test_host_memory_on_a_cpu_is_all_resident_and_never_streams():
    counted = stats(train("host"))
    assert counted["resident_bytes"] == counted["memoryx_bytes"] == pytest.approx(4 * WEIGHT_BYTES, rel=0.01)
    assert counted["streamed_in_bytes"] == counted["stall_seconds"] == 0
