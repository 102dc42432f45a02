"""A file named .mdl really is one, and resumes exactly."""

import collections
import json
from datetime import timedelta
from pathlib import Path

import h5py
import pytest
import torch
import yaml
from harness import Task, batches, make_trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from ranks import on_ranks, rank_trainer
from resumable import Busy, Job, Saver, assert_continues, resume_quietly, run

from lightning_wse.data import GptHDF5MapDataProcessor, HDF5DataModule
from lightning_wse.formats import MdlCheckpointIO, load_mdl, save_mdl
from lightning_wse.models import LanguageModel
from lightning_wse.plugin._checkpoint_reader import read_outline

V1 = Path(__file__).parents[1] / "formats/v1"


class MdlCheckpoint(ModelCheckpoint):
    FILE_EXTENSION = ".mdl"


@pytest.mark.parametrize("path", ["host", "disk"])
def test_a_run_continues_from_the_middle_of_a_sum_of_gradients(tmp_path, path):
    options = {"val_check_interval": 3, "accumulate_grad_batches": 4}
    saver = Saver(tmp_path, "on_validation_end", suffix=".mdl")
    unbroken = run(Busy, path, callbacks=[saver], **options)
    checkpoint, start = saver.saved[2]
    assert h5py.is_hdf5(checkpoint)
    assert_continues(resume_quietly(Busy, checkpoint, path, **options), unbroken, start)


def test_model_checkpoint_writes_model_zoos_layout_and_finds_it_again(tmp_path):
    def options():
        return {"enable_checkpointing": True, "callbacks": [MdlCheckpoint(tmp_path, save_last="link")]}

    first = run(Job, max_steps=4, **options())
    state = load_mdl(tmp_path / "last.mdl")
    assert state.keys() == {"model", "optimizer", "schedulers", "global_step", "wse_lightning"}
    assert (state["global_step"], state["schedulers"][0]["last_epoch"]) == (4, 4)
    with h5py.File(tmp_path / "last.mdl") as file:
        assert "ObjectH5Type" not in {each.attrs["__H5_TYPE__"] for each in file.values()}
        assert file["model.net.0.weight"][()].tolist() == first.net[0].weight.tolist()
        moment = first.trainer.optimizers[0].state[first.net[0].bias]["exp_avg"]
        assert file["optimizer.state.1.exp_avg"][()].tolist() == moment.tolist()
    assert_continues(resume_quietly(Job, "last", **options()), run(Job, "plain"), len(first.events))


def resume_on_ranks(folder):
    saver, unbroken, resumed = Saver(folder, "on_train_batch_end", suffix=".mdl"), Job(), Job()
    rank_trainer("disk", max_epochs=2, callbacks=[saver]).fit(unbroken)
    rank_trainer("disk", max_epochs=2).fit(resumed, ckpt_path=saver.saved[1][0])
    assert_continues(resumed, unbroken, saver.saved[1][1])
    return len(resumed.events)


def test_two_ranks_resume(tmp_path):
    assert on_ranks(resume_on_ranks, tmp_path) == [4, 4]


def test_version_1_resumes():
    resumed, unbroken = resume_quietly(Job, V1 / "resume.mdl"), run(Job, "plain")
    assert [event[:3] for event in resumed.events] == [event[:3] for event in unbroken.events[4:]]
    torch.testing.assert_close(resumed.state_dict(), unbroken.state_dict())


@pytest.mark.parametrize(("first", "second"), [("plain", "disk"), ("disk", "plain")])
def test_ordinary_strategies_share_the_files(tmp_path, first, second):
    def fit(path, epochs, **options):
        torch.manual_seed(0)
        module, trainer = Task(), make_trainer(path, max_epochs=epochs, plugins=[MdlCheckpointIO()])
        trainer.fit(module, batches(2), **options)
        return module

    stopped = fit(first, 1)
    for name in ("a.mdl", "a.ckpt"):
        stopped.trainer.save_checkpoint(tmp_path / name)
    assert (h5py.is_hdf5(tmp_path / "a.mdl"), h5py.is_hdf5(tmp_path / "a.ckpt")) == (True, False)
    resumed = [fit(second, 2, ckpt_path=tmp_path / name).state_dict() for name in ("a.mdl", "a.ckpt")]
    torch.testing.assert_close(*resumed, rtol=0, atol=0)


@pytest.mark.parametrize("remote", ["", "memory://"])
def test_common_types_come_back_and_odd_hyperparameters_are_left_out(tmp_path, remote):
    moment = torch.rand(2, 3, 4, 5).to(memory_format=torch.channels_last)
    weights = torch.nn.BatchNorm1d(2).state_dict()
    rest = {
        "lr_schedulers": [{"milestones": collections.Counter([3, 3, 5])}],
        "callbacks": {
            "keys": {(1, 2): Path("a"), None: {0.5: (torch.float16, torch.device("cpu"))}},
            "others": [timedelta(1, 2, 3), collections.deque([1j], 4), bytearray(b"a"), range(3), {(1, 2)}],
            "long": (list(range(999)), (0.5,) * 99, [2**70] * 65),
        },
    }
    checkpoint = {**rest, "state_dict": weights, "optimizer_states": [{"m": moment}, {"tags": {"a"}}]}
    io, path = MdlCheckpointIO(), f"{remote}{tmp_path}/a.mdl"
    with pytest.warns(UserWarning, match=r"hyper_parameters\['norm'\] is left out"):
        io.save_checkpoint({**checkpoint, "hyper_parameters": {"norm": torch.nn.LayerNorm, "width": 3}}, path)
    loaded = io.load_checkpoint(path)
    assert repr({key: loaded[key] for key in rest}) == repr(rest)
    assert (loaded["hyper_parameters"], loaded["state_dict"]._metadata) == ({"width": 3}, weights._metadata)
    first, second = loaded["optimizer_states"]
    torch.testing.assert_close(first["m"], moment, check_stride=True)
    assert second == {"tags": {"a"}}
    with pytest.raises(ValueError, match=r"callbacks\.mine' is a Python object"):
        io.save_checkpoint({"callbacks": {"mine": object()}}, path)


def test_the_outline_leaves_large_tensors_unread(tmp_path):
    checkpoint = {"state_dict": {"w": torch.ones(9000)}, "hyper_parameters": {"width": 3}}
    make_trainer("host").strategy.save_checkpoint(checkpoint, tmp_path / "a.mdl")
    outline = read_outline(str(tmp_path / "a.mdl"), True)
    assert (outline["hyper_parameters"], outline["state_dict"]["w"].is_meta) == ({"width": 3}, True)


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"weights": {}}, "has no 'model'"),
        ({"wse_lightning": {"version": 2}}, "format version 2"),
        ({"model": {"other": torch.ones(1)}}, "does not fit the model"),
    ],
)
def test_unusable_files_are_refused(tmp_path, state, message):
    save_mdl(state, tmp_path / "a.mdl")
    with pytest.raises(ValueError, match=rf"a\.mdl.*{message}"):
        run(Job, resume=tmp_path / "a.mdl")


@pytest.mark.parametrize("path", ["plain", "disk"])
def test_a_model_zoo_checkpoint_gives_its_weights_and_says_so(tmp_path, path):
    torch.manual_seed(0)
    save_mdl({"model": Job().state_dict(), "optimizer": {}, "global_step": 9}, tmp_path / "a.mdl")
    with pytest.warns(UserWarning, match="only its weights, not its optimizer, global_step"):
        started = resume_quietly(Job, tmp_path / "a.mdl", path, seed=0, plugins=[MdlCheckpointIO()])
    assert_continues(started, run(Job, "plain"), 0)


def test_a_real_checkpoint_gives_a_language_model_its_weights(shared):
    folder = shared / "golden/runs/llama"
    config = yaml.safe_load((folder / "params.yaml").read_text())["trainer"]["init"]["model"]
    del config["name"]
    data = HDF5DataModule(val=GptHDF5MapDataProcessor(data_dir=folder / "data/val", batch_size=8))
    trainer = make_trainer("disk", limit_val_batches=4)
    [result] = trainer.validate(LanguageModel(**config), data, ckpt_path=folder / "checkpoint_20.mdl", verbose=False)
    expected = json.loads((folder / "expected.json").read_text())["evals"][0]["loss"]
    assert result["val_loss"] == pytest.approx(expected, abs=2e-5)
