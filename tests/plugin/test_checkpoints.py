"""A streamed run writes and reads ordinary Lightning checkpoints."""

import functools
import http.server
import os
import threading
import zipfile
from pathlib import Path

import fsspec
import lightning as L
import pytest
import torch
from harness import PATHS, Task, assert_same, batches, make_trainer, on_disk, train
from lightning.pytorch.plugins import AsyncCheckpointIO, TorchCheckpointIO
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from zoo import Entangled, OddLayouts


def resume(path, checkpoint, model=Entangled, **options):
    trainer = make_trainer(path, max_epochs=2, **options)
    with trainer.init_module():
        module = Task(model)
    trainer.fit(module, batches(), ckpt_path=checkpoint)
    return module


@pytest.fixture(scope="module")
def first_epoch():
    return train("host", lambda: Task(Entangled)).trainer


@pytest.fixture(scope="module")
def unbroken():
    module = train("plain", lambda: Task(Entangled), max_epochs=2)
    del module.losses[:6]
    return module


@pytest.mark.parametrize(
    ("saver", "loader"), [("disk", "plain"), ("plain", "disk"), ("copy", "host"), ("host", "copy-from-disk")]
)
def test_a_resumed_run_ends_where_an_unbroken_plain_one_does(saver, loader, unbroken, tmp_path):
    train(saver, lambda: Task(Entangled)).trainer.save_checkpoint(tmp_path / "new" / "first.ckpt")
    assert os.listdir(tmp_path / "new") == ["first.ckpt"]
    assert_same(resume(loader, tmp_path / "new" / "first.ckpt"), unbroken)


def test_scenario_13_tied_weights_load_strictly_without_this_package(tmp_path):
    module = train("disk", lambda: Task(Entangled))
    module.trainer.save_checkpoint(tmp_path / "a.ckpt")
    assert b"lightning_wse" not in (tmp_path / "a.ckpt").read_bytes()
    loaded = Task.load_from_checkpoint(tmp_path / "a.ckpt", model=Entangled, weights_only=True)
    torch.testing.assert_close(loaded.state_dict(), module.state_dict(), rtol=0, atol=0)
    saved = torch.load(tmp_path / "a.ckpt", weights_only=True)["state_dict"]
    assert saved["model.head.weight"].data_ptr() == saved["model.table.weight"].data_ptr()


def test_loaded_state_moves_into_memoryx_and_lets_go_of_the_file(tmp_path):
    train("plain", lambda: Task(Entangled)).trainer.save_checkpoint(tmp_path / "a.ckpt")
    module = resume(PATHS["disk"] | {"memoryx_dir": tmp_path / "scratch"}, tmp_path / "a.ckpt")
    assert on_disk([state["exp_avg"] for state in module.trainer.optimizers[0].state.values()], tmp_path / "scratch")
    with open("/proc/self/maps") as maps:
        assert str(tmp_path / "a.ckpt") not in maps.read()


def test_every_kind_of_tensor_loads_as_torch_loads_it(tmp_path):
    trainer = train("host", lambda: Task(OddLayouts)).trainer
    large = torch.randn(100, 100)
    extras = [
        torch.empty(0),
        large.T,
        large[3:, ::2],
        torch.empty(0, 3),
        large.to_sparse(),
        large > 0,
        large.bfloat16(),
    ]
    trainer.lightning_module.on_save_checkpoint = lambda checkpoint: checkpoint.update(extras=extras)
    trainer.save_checkpoint(tmp_path / "a.ckpt")
    ours, theirs = trainer.strategy.load_checkpoint(tmp_path / "a.ckpt"), torch.load(tmp_path / "a.ckpt")
    for key in ("state_dict", "extras"):
        torch.testing.assert_close(ours[key], theirs[key], rtol=0, atol=0, check_stride=True)
    assert ours["extras"][1].untyped_storage().data_ptr() == ours["extras"][2].untyped_storage().data_ptr()


def in_the_old_format(checkpoint, path):
    torch.save(checkpoint, path, _use_new_zipfile_serialization=False)


def without_checksums(checkpoint, path):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(checkpoint, path)
    finally:
        torch.serialization.set_crc32_options(True)


def compressed(checkpoint, path):
    torch.save(checkpoint, path)
    with zipfile.ZipFile(path) as archive:
        records = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in records.items():
            archive.writestr(name, data)


@pytest.mark.parametrize("rewrite", [in_the_old_format, without_checksums, compressed])
def test_the_other_forms_that_torch_reads_resume_too(rewrite, first_epoch, unbroken, tmp_path):
    first_epoch.save_checkpoint(tmp_path / "a.ckpt")
    rewrite(torch.load(tmp_path / "a.ckpt"), tmp_path / "b.ckpt")
    assert_same(resume("host", tmp_path / "b.ckpt"), unbroken)


class Keeper(L.Callback):
    def __init__(self):
        self.kept = torch.arange(2.0**16)

    def state_dict(self):
        return {"kept": self.kept}

    def load_state_dict(self, state):
        self.kept = state["kept"].add_(1)


def test_a_callback_may_edit_and_keep_what_it_loads(tmp_path):
    train("plain", lambda: Task(Entangled), callbacks=[Keeper()]).trainer.save_checkpoint(tmp_path / "a.ckpt")
    before, keeper = (tmp_path / "a.ckpt").read_bytes(), Keeper()
    resume("disk", tmp_path / "a.ckpt", callbacks=[keeper])
    assert (tmp_path / "a.ckpt").read_bytes() == before
    assert str(tmp_path / "a.ckpt") not in Path("/proc/self/maps").read_text()
    assert torch.equal(keeper.kept, torch.arange(2.0**16) + 1)


def test_a_remote_path_is_saved_to_and_resumed_from(first_epoch, unbroken, tmp_path):
    for _ in range(2):
        first_epoch.save_checkpoint(f"memory:/{tmp_path}/a.ckpt")
    assert fsspec.filesystem("memory").ls(str(tmp_path), detail=False) == [f"{tmp_path}/a.ckpt"]
    assert_same(resume(PATHS["disk"] | {"memoryx_dir": tmp_path}, f"memory:/{tmp_path}/a.ckpt"), unbroken)
    assert os.listdir(tmp_path) == []
    with pytest.raises(FileNotFoundError, match=r"absent\.ckpt"):
        resume("host", f"memory:/{tmp_path}/absent.ckpt")


def test_a_download_is_spooled_into_the_memoryx_folder(first_epoch, unbroken, tmp_path):
    class Witness(L.Callback):
        def on_load_checkpoint(self, trainer, module, checkpoint):
            self.spooled = on_disk([checkpoint["state_dict"]["model.table.weight"]], tmp_path / "scratch")

    first_epoch.save_checkpoint(tmp_path / "a.ckpt")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        url, witness = f"http://127.0.0.1:{server.server_port}/a.ckpt", Witness()
        assert_same(
            resume({"memoryx": "host", "memoryx_dir": tmp_path / "scratch"}, url, callbacks=[witness]), unbroken
        )
    assert witness.spooled


def test_a_checkpoint_io_of_the_users_own_is_used(unbroken, tmp_path):
    class Renaming(TorchCheckpointIO):
        def save_checkpoint(self, checkpoint, path, storage_options=None):
            super().save_checkpoint(checkpoint, f"{path}.{storage_options}")

        def load_checkpoint(self, path, map_location=None, weights_only=None):
            return super().load_checkpoint(f"{path}.own", weights_only=weights_only)

    trainer = train("disk", lambda: Task(Entangled), plugins=[Renaming()]).trainer
    trainer.save_checkpoint(tmp_path / "a", storage_options="own")
    assert os.listdir(tmp_path) == ["a.own"]
    assert_same(resume("disk", tmp_path / "a", plugins=[Renaming()]), unbroken)


def test_storage_options_are_not_ignored(first_epoch, tmp_path):
    with pytest.raises(TypeError, match="storage_options"):
        first_epoch.save_checkpoint(tmp_path / "a.ckpt", storage_options={"anon": True})


def test_saving_in_the_background_is_refused_by_name():
    with pytest.raises(MisconfigurationException, match="AsyncCheckpointIO"):
        make_trainer("host", plugins=[AsyncCheckpointIO()])
