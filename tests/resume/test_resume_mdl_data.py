"""The command trains a decoder on shuffled token files, and resumes it from a .mdl file."""

import h5py
import numpy as np
import pytest
import torch
import yaml
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_wse.cli import main
from lightning_wse.formats import load_mdl

MODEL = {"vocab_size": 32, "hidden_size": 8, "num_hidden_layers": 1, "num_heads": 2, "filter_size": 8}


class EveryThirdStep(ModelCheckpoint):
    FILE_EXTENSION = ".mdl"

    def __init__(self, dirpath: str):
        super().__init__(dirpath, "{step}", every_n_train_steps=3, save_top_k=-1)


@pytest.fixture(autouse=True)
def recipe(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tokens").mkdir()
    with h5py.File("tokens/a.h5", "w") as file:
        file["data"] = np.random.default_rng(0).integers([[0], [1], [0]], [[32], [2], [32]], (18, 3, 4))
    train = {"data_dir": "tokens", "batch_size": 4, "shuffle": True}
    val = [{"data_dir": "tokens", "batch_size": size} for size in (9, 18)]
    model = {**MODEL, "max_position_embeddings": 4, "dropout_rate": 0.2}
    config = {
        "seed_everything": 1,
        "model": {"class_path": "lightning_wse.models.LanguageModel", "init_args": model},
        "data": {
            "class_path": "lightning_wse.data.HDF5DataModule",
            "init_args": {
                "train": {"class_path": "lightning_wse.data.GptHDF5DataProcessor", "init_args": train},
                "val": val,
            },
        },
        "trainer": {"strategy": "wse", "devices": 1, "max_steps": 6, "logger": False, "enable_progress_bar": False},
    }
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(config))


def fit(folder, *options):
    saving = [f"--trainer.callbacks+={__name__}.EveryThirdStep", f"--trainer.callbacks.dirpath={folder}"]
    return main(["fit", "recipe.yaml", *saving, f"--trainer.default_root_dir={folder}", *options])


def test_the_command_resumes_exactly_across_an_epoch_boundary():
    assert fit("unbroken") == 0
    assert fit("resumed", "--ckpt_path=unbroken/step=3.mdl") == 0
    unbroken, resumed = (load_mdl(f"{folder}/step=6.mdl") for folder in ("unbroken", "resumed"))
    torch.testing.assert_close(resumed["model"], unbroken["model"], rtol=0, atol=0)
    torch.testing.assert_close(resumed["optimizer"]["state"], unbroken["optimizer"]["state"], rtol=0, atol=0)
    assert resumed["dataloader"]["samples_streamed"] == 24


def test_a_missing_folder_is_a_short_message_with_its_key(capsys):
    assert fit("refused", "--data.train.data_dir=absent") == 2
    message = capsys.readouterr().err
    assert "train: data_dir" in message
    assert "absent does not exist" in message
