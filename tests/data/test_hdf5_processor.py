import json
import pickle
from itertools import chain, islice
from pathlib import Path

import h5py
import lightning as L
import numpy as np
import pytest
import torch
from token_files import numbered, numbers, open_loader, write

from lightning_wse.data import GptHDF5MapDataProcessor, HDF5DataModule


@pytest.fixture
def ten(tmp_path):
    write(tmp_path / "ten/data.h5", numbered(0, 10))
    return tmp_path / "ten"


@pytest.mark.parametrize("rows", [3, 5])
def test_sample_layout_across_folders_in_text_order(tmp_path, rows):
    for name, start, stop in [("a/x_10", 0, 2), ("a/x_2", 2, 3), ("a/x_3", 3, 3), ("b/x_1", 3, 5)]:
        write(tmp_path / f"{name}.h5", numbered(start, stop, rows))
    [batch] = open_loader([tmp_path / "b", str(tmp_path / "a")], 5)
    expected = torch.from_numpy(numbered(0, 5)).int().unbind(1)
    torch.testing.assert_close(batch, dict(zip(("input_ids", "attention_mask", "labels"), expected, strict=True)))


def test_corpus_layout_runs_across_many_files(tmp_path):
    for number, tokens in enumerate(np.array_split(np.arange(200, dtype=np.uint16), 80)):
        write(tmp_path / f"{number:02}.h5", tokens)
    loader = open_loader(tmp_path, 100, max_sequence_length=10, drop_last=False)
    expected = torch.arange(190, dtype=torch.int32).view(19, 10)
    for [batch] in (loader, loader):
        torch.testing.assert_close(
            batch, {"input_ids": expected, "attention_mask": torch.ones_like(expected), "labels": expected + 1}
        )


def test_model_zoo_order_over_an_epoch_boundary(shared):
    run = shared / "golden/runs/gpt2"
    parts = []
    for path in sorted((run / "data/train").iterdir()):
        with h5py.File(path) as file:
            parts.append(file["data"][()])
    loader = open_loader(run / "data/train", 8)
    steps = json.loads((run / "expected.json").read_text())["steps"]
    for step, batch in zip(steps, islice(chain(loader, loader), 20), strict=True):
        np.testing.assert_array_equal(np.stack(list(batch.values()), axis=1), np.concatenate(parts)[step["samples"]])


def test_format_version_1_stays_readable():
    [batch] = open_loader(Path(__file__).parent / "format_v1")
    assert bytes(batch["input_ids"].flatten().tolist()) == b"Weights stream in, gradients str"
    assert bytes(batch["labels"].flatten().tolist()) == b"eights stream in, gradients stre"


def test_workers_change_neither_order_nor_position(ten):
    plain, ahead = (open_loader(ten, 3, shuffle=True, num_workers=workers) for workers in (0, 1))
    assert numbers(islice(ahead, 1)) == numbers(islice(plain, 1))
    assert ahead.state_dict() == plain.state_dict()
    assert numbers(chain(ahead, ahead)) == numbers(chain(plain, plain))


def test_position_outlives_the_batch_size_but_not_the_data(ten):
    first = open_loader(ten)
    list(first)
    second = open_loader(ten, 5)
    second.load_state_dict(first.state_dict())
    assert numbers(second) == [[8, 9, 0, 1, 2], [3, 4, 5, 6, 7]]
    write(ten / "more.h5", numbered(10, 12))
    third = open_loader(ten, 6)
    with pytest.warns(UserWarning, match="starts at the beginning"):
        third.load_state_dict(first.state_dict())
    assert numbers(third)[0] == [0, 1, 2, 3, 4, 5]


def test_a_used_loader_can_be_sent_to_a_spawned_process(ten):
    loader = open_loader(ten)
    state = torch.get_rng_state()
    list(loader)
    assert torch.equal(state, torch.get_rng_state())
    assert numbers(pickle.loads(pickle.dumps(loader))) == [[8, 9, 0, 1], [2, 3, 4, 5]]


class Recorder(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.seen = {"train": [], "val": []}

    def training_step(self, batch, batch_idx):
        self.seen["train"] += numbers([batch])
        return self.weight * 1

    def validation_step(self, batch, batch_idx):
        self.seen["val"] += numbers([batch])

    def on_fit_end(self):
        Path(self.trainer.default_root_dir, f"rank{self.global_rank}.json").write_text(json.dumps(self.seen))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def fit(root, data, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = L.Trainer(accelerator="cpu", default_root_dir=root, enable_checkpointing=False, **quiet, **options)
    trainer.fit(Recorder(), data)
    return [json.loads(path.read_text()) for path in sorted(root.glob("rank*.json"))]


@pytest.mark.parametrize("reload", [0, 1])
def test_training_carries_on_and_validation_starts_over(tmp_path, ten, reload):
    processor = GptHDF5MapDataProcessor(data_dir=ten, batch_size=4)
    data = HDF5DataModule(train=processor, val=processor)
    [seen] = fit(tmp_path, data, max_epochs=2, reload_dataloaders_every_n_epochs=reload)
    assert seen["train"] == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 0, 1], [2, 3, 4, 5]]
    assert seen["val"] == [[0, 1, 2, 3], [4, 5, 6, 7]] * 3


@pytest.mark.slow
def test_ranks_share_each_batch(tmp_path, ten):
    data = HDF5DataModule(train=GptHDF5MapDataProcessor(data_dir=ten, batch_size=4))
    first, second = fit(tmp_path, data, max_steps=3, strategy="ddp_spawn", devices=2)
    assert first["train"] == [[0, 1], [4, 5], [8, 9]]
    assert second["train"] == [[2, 3], [6, 7], [0, 1]]


def test_setup_checks_what_the_stage_will_read(tmp_path, ten):
    data = HDF5DataModule(
        train=GptHDF5MapDataProcessor(data_dir=ten, batch_size=4),
        val=GptHDF5MapDataProcessor(data_dir=tmp_path / "absent", batch_size=4),
    )
    with pytest.raises(FileNotFoundError, match="absent does not exist"):
        data.setup("fit")
    with pytest.raises(ValueError, match="has no test data"):
        data.setup("test")


def test_bad_folders(tmp_path, ten):
    with pytest.raises(FileNotFoundError, match=r"no \.h5 files; it holds ten"):
        open_loader(tmp_path)
    with pytest.raises(NotADirectoryError, match="is a file"):
        open_loader(ten / "data.h5")


@pytest.mark.parametrize(
    ("data", "name", "message"),
    [
        (numbered(0, 4), "tokens", r"no dataset 'data', only \['tokens'\]"),
        (np.zeros((4, 4), int), "data", r"of shape \[4, 4\]"),
        (numbered(0, 4, rows=6), "data", r"of shape \[4, 6, 4\]"),
        (numbered(0, 4) / 2, "data", "is float64"),
        (numbered(0, 4, length=5), "data", r"shape \[4, 3, 5\], but .*data\.h5 holds \[10, 3, 4\]"),
        (np.arange(9), "data", r"shape \[9\], but"),
    ],
)
def test_bad_layouts(ten, data, name, message):
    write(ten / "other.h5", data, name)
    with pytest.raises(ValueError, match=message) as error:
        open_loader(ten)
    assert "other.h5" in str(error.value)


@pytest.mark.parametrize("kept", [0, 100, -1])
def test_truncated_file(ten, kept):
    (ten / "cut.h5").write_bytes((ten / "data.h5").read_bytes()[:kept])
    with pytest.raises(OSError, match=r"Cannot read .*cut\.h5"):
        open_loader(ten)


def test_damaged_chunk_is_named_when_read(tmp_path):
    write(tmp_path / "x.h5", numbered(0, 8), chunks=(4, 3, 4), compression="gzip")
    with h5py.File(tmp_path / "x.h5", "r+") as file:
        file["data"].id.write_direct_chunk((0, 0, 0), b"not gzip")
    with pytest.raises(OSError, match=r"Cannot read .*x\.h5"):
        list(open_loader(tmp_path))


def test_newer_format(ten):
    with h5py.File(ten / "data.h5", "r+") as file:
        file.attrs["lightning_wse_format"] = 2
    with pytest.raises(ValueError, match="format version 2"):
        open_loader(ten)


def test_arguments_that_do_not_suit_the_data(tmp_path, ten):
    with pytest.raises(ValueError, match="10 samples of 4 tokens, too few for one batch of 11"):
        open_loader(ten, 11)
    with pytest.raises(ValueError, match="batch_size must be an integer of at least 1"):
        open_loader(ten, 0)
    with pytest.raises(ValueError, match=r"max_sequence_length is 8, but .* samples of 4 tokens"):
        open_loader(ten, max_sequence_length=8)
    write(tmp_path / "corpus.h5", np.arange(50))
    with pytest.raises(ValueError, match="Set max_sequence_length"):
        open_loader(tmp_path)
