"""A streamed run writes and reads ordinary Lightning checkpoints."""

import os

import pytest
import torch
from harness import MIB, PATHS, Task, assert_same, batches, make_trainer, on_disk, peak_growth, train
from zoo import MLP, Entangled


def resume(path, checkpoint):
    trainer = make_trainer(path, max_epochs=2)
    with trainer.init_module():
        module = Task(Entangled)
    trainer.fit(module, batches(), ckpt_path=checkpoint)
    return module


@pytest.mark.parametrize(
    ("saver", "loader"), [("disk", "plain"), ("plain", "disk"), ("copy", "host"), ("host", "copy-from-disk")]
)
def test_a_resumed_run_ends_where_an_unbroken_plain_one_does(saver, loader, tmp_path):
    train(saver, lambda: Task(Entangled)).trainer.save_checkpoint(tmp_path / "new" / "first.ckpt")
    assert os.listdir(tmp_path / "new") == ["first.ckpt"]
    unbroken = train("plain", lambda: Task(Entangled), max_epochs=2)
    del unbroken.losses[:6]
    assert_same(resume(loader, tmp_path / "new" / "first.ckpt"), unbroken)


def test_it_loads_strictly_without_this_package(tmp_path):
    module = train("disk", lambda: Task(Entangled))
    module.trainer.save_checkpoint(tmp_path / "a.ckpt")
    assert b"lightning_wse" not in (tmp_path / "a.ckpt").read_bytes()
    loaded = Task.load_from_checkpoint(tmp_path / "a.ckpt", model=Entangled, weights_only=True)
    torch.testing.assert_close(loaded.state_dict(), module.state_dict(), rtol=0, atol=0)


def test_loaded_state_moves_into_memoryx_and_lets_go_of_the_file(tmp_path):
    train("plain", lambda: Task(Entangled)).trainer.save_checkpoint(tmp_path / "a.ckpt")
    module = resume(PATHS["disk"] | {"memoryx_dir": tmp_path / "scratch"}, tmp_path / "a.ckpt")
    assert on_disk([state["exp_avg"] for state in module.trainer.optimizers[0].state.values()], tmp_path / "scratch")
    with open("/proc/self/maps") as maps:
        assert str(tmp_path / "a.ckpt") not in maps.read()


def test_saving_makes_no_copy_of_the_state(tmp_path):
    module = train({"memoryx": "disk", "device_budget": "64MiB"}, lambda: Task(lambda: MLP(2048, 12)), data=batches(1))
    with peak_growth() as growth:
        module.trainer.save_checkpoint(tmp_path / "a.ckpt")
    assert (tmp_path / "a.ckpt").stat().st_size > 570 * MIB
    assert growth[0] < 128 * MIB


def test_a_failed_save_keeps_the_previous_file(tmp_path):
    module = train("disk")
    module.trainer.save_checkpoint(tmp_path / "a.ckpt")
    before = (tmp_path / "a.ckpt").read_bytes()
    module.on_save_checkpoint = lambda checkpoint: checkpoint.update(unpicklable=(line for line in ()))
    with pytest.raises(TypeError, match="pickle"):
        module.trainer.save_checkpoint(tmp_path / "a.ckpt")
    assert os.listdir(tmp_path) == ["a.ckpt"]
    assert (tmp_path / "a.ckpt").read_bytes() == before
