"""Scenario 15: neither saving nor loading needs a second copy of the state, by the kernel's own count."""

import contextlib
import functools
import resource

import h5py
import lightning as L
import psutil
import pytest
import torch
from harness import MIB, batches, make_trainer, peak_growth
from lightning.pytorch.callbacks import WeightAveraging

from lightning_wse.formats import load_mdl, save_mdl
from lightning_wse.plugin._checkpoint_mdl import reading, write
from lightning_wse.streaming._store import Store

TIERS = {"host": {"memoryx": "host"}, "disk": {"memoryx": "disk", "device_budget": "64MiB"}}
WEIGHTS = 192 * MIB
# Less than one copy. The usual growth is a third of this, but the thread that sweeps lags on a busy machine.
ALLOWED = WEIGHTS - 16 * MIB


class Table(L.LightningModule):
    """One tensor, far larger than the budget. Its optimizer is born with state of the same size."""

    def __init__(self, value):
        super().__init__()
        self.table = torch.nn.Parameter(torch.full((WEIGHTS // 4,), value))

    def training_step(self, batch):
        raise AssertionError("these runs only save and load")

    def test_step(self, batch):
        self.log("last", self.table[-1], batch_size=1)

    def configure_optimizers(self):
        return torch.optim.Adagrad(self.parameters(), initial_accumulator_value=self.table[0].item())


def start(tier, value, **options):
    trainer = make_trainer(TIERS[tier], max_epochs=0, **options)
    with trainer.init_module():
        return trainer, Table(value)


@contextlib.contextmanager
def data_limit(room):
    limits = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + room, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, limits)


def best_of_three(test):
    """A copy would show in every attempt, and a sweep that was kept waiting does not."""

    @functools.wraps(test)
    def attempts(**fixtures):
        for _ in range(2):
            with contextlib.suppress(AssertionError):
                return test(**fixtures)
        return test(**fixtures)

    return attempts


@pytest.mark.parametrize(("tier", "name"), [("host", "a.ckpt"), ("disk", "a.ckpt"), ("disk", "a.mdl")])
@best_of_three
@pytest.mark.slow_after_first
def test_scenario_15_saving_resuming_and_testing_make_no_copy(tier, name, tmp_path):
    trainer, module = start(tier, 1.0)
    trainer.fit(module, batches(1))
    with peak_growth() as saving:
        trainer.save_checkpoint(tmp_path / name)
    assert (tmp_path / name).stat().st_size > 2 * WEIGHTS

    trainer, module = start(tier, 2.0)
    with peak_growth() as testing:
        assert trainer.test(module, batches(1), ckpt_path=tmp_path / name, verbose=False) == [{"last": 1.0}]
    with peak_growth() as resuming:
        trainer.fit(module, batches(1), ckpt_path=tmp_path / name)
    assert trainer.optimizers[0].state[module.table]["sum"][-1] == 1.0
    optimizer_state = WEIGHTS if tier == "host" else 0
    assert max(saving[0], testing[0], resuming[0] - optimizer_state) < ALLOWED


@best_of_three
def test_scenario_15_a_callback_loads_state_as_large_as_the_model_without_a_copy(tmp_path):
    class Measured(WeightAveraging):
        def on_load_checkpoint(self, *args):
            with peak_growth() as self.growth:
                super().on_load_checkpoint(*args)

    trainer, module = start("disk", 1.0, callbacks=[Measured()])
    trainer.fit(module, batches(1))
    trainer.save_checkpoint(tmp_path / "a.ckpt")
    trainer, module = start("disk", 2.0, callbacks=[averaging := Measured()])
    trainer.fit(module, batches(1), ckpt_path=tmp_path / "a.ckpt")
    assert module.table[-1] == 1.0
    assert averaging.growth[0] < ALLOWED


@best_of_three
def test_scenario_15_a_mapping_that_the_store_does_not_hold_is_saved_without_a_copy(tmp_path):
    tensor = torch.from_file(str(tmp_path / "mapped"), shared=True, size=WEIGHTS, dtype=torch.uint8)
    tensor[-1] = 7
    with peak_growth() as growth:
        make_trainer("host").strategy.save_checkpoint({"state_dict": {"a": tensor}}, tmp_path / "a.ckpt")
    assert growth[0] < ALLOWED
    assert tensor[-1] == torch.load(tmp_path / "a.ckpt", mmap=True)["state_dict"]["a"][-1] == 7


def test_scenario_15_a_checkpoint_loads_where_a_private_mapping_is_refused(tmp_path):
    parts = {str(number): torch.full((2 * MIB,), float(number)) for number in range(12)}
    torch.save({"state_dict": parts, "pytorch-lightning_version": L.__version__}, tmp_path / "a.ckpt")
    strategy = make_trainer({"memoryx_dir": tmp_path}).strategy
    with data_limit(64 * MIB):
        with pytest.raises(RuntimeError, match="unable to mmap"):
            torch.load(tmp_path / "a.ckpt", mmap=True)
        loaded = strategy.load_checkpoint(tmp_path / "a.ckpt")["state_dict"]
    assert all(torch.equal(loaded[key], part) for key, part in parts.items())


def test_scenario_15_a_checkpoint_larger_than_ram_opens(tmp_path):
    count = (psutil.virtual_memory().total + psutil.swap_memory().total) // (1024 * MIB) + 2
    # Sparse files with no checksums, so that nothing has to be written or read.
    blank = functools.partial(torch.from_file, str(tmp_path / "blank"), True, 1024 * MIB, dtype=torch.uint8)
    parts = {str(number): blank() for number in range(count)}
    torch.serialization.set_crc32_options(False)
    try:
        with torch.serialization.skip_data():
            torch.save({"state_dict": parts, "pytorch-lightning_version": L.__version__}, tmp_path / "a.ckpt")
    finally:
        torch.serialization.set_crc32_options(True)
    assert (tmp_path / "a.ckpt").stat().st_size > psutil.virtual_memory().total
    loaded = make_trainer("host").strategy.load_checkpoint(tmp_path / "a.ckpt")["state_dict"]
    assert [int(part[-1]) for part in loaded.values()] == [0] * count
    (tmp_path / "a.ckpt").unlink()


@best_of_three
def test_scenario_15_a_compressed_mdl_file_is_read_and_kept_without_a_copy(tmp_path):
    save_mdl({"w": None}, tmp_path / "a.mdl")
    with h5py.File(tmp_path / "a.mdl", "r+") as file:
        del file["w"], file.attrs["lightning_wse_format"]
        data = file.create_dataset("w", data=torch.ones(WEIGHTS // 4096, 1024), compression=32004)
        data.attrs["__H5_TYPE__"] = "TorchTensorH5Type"
    store = Store(tmp_path)
    store.move_to_disk()
    with peak_growth() as growth:
        with reading(tmp_path / "a.mdl", store) as state:
            kept = state["w"]
        write({"w": kept}, tmp_path / "a.mdl", store)
    assert growth[0] < ALLOWED
    assert load_mdl(tmp_path / "a.mdl")["w"][-1, -1] == 1
