"""The families of images under the command."""

import os
from pathlib import Path

import h5py
import numpy as np
import pytest
import yaml
from PIL import Image
from ranks import on_ranks
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from test_multimodal import PROJECTOR, ROTARY, VIT, write

from lightning_wse.cli import main

NO_DROPOUT = {"dropout_rate": 0.0, "attention_dropout_rate": 0.0}


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(name, model, loader):
    init = {
        "seed": 1,
        "model": {"name": name, **model},
        "optimizer": {"SGD": {"lr": 0.1}},
        "loop": {"max_steps": 3, "eval_frequency": 3},
        "logging": {"log_steps": 1},
        "callbacks": [{"ComputeNorm": {}}],
    }
    fit = {
        "train_dataloader": loader | {"batch_size": 4, "shuffle": True},
        "val_dataloader": loader | {"batch_size": 4},
    }
    Path(f"{name}.yaml").write_text(yaml.safe_dump({"trainer": {"init": init, "fit": fit}}))
    return name


def vit(**loader):
    for index, pixels in enumerate(np.random.default_rng(0).integers(256, size=(8, 9, 9, 3), dtype=np.uint8)):
        Path(f"images/train/{index % 2}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(f"images/train/{index % 2}/{index}.png")
    loader |= {"data_processor": "ImageNet1KProcessor", "data_dir": "images", "mixup_alpha": 1.0}
    return save("vision_transformer", VIT | NO_DROPOUT, loader | {"transforms": [{"name": "random_crop", "size": 8}]})


def llava():
    loader = write(Path("text"), count=8) | {"data_processor": "LlavaHDF5MapDataProcessor"}
    with h5py.File("text/b.h5", "r+") as file:  # So that the ranks score different numbers of tokens.
        file["data"][::2, 1, -3:] = 0
    parts = {"image_model": VIT | NO_DROPOUT, "text_model": ROTARY | NO_DROPOUT, "freeze": ["^image_model"]}
    return save("llava", parts | {"projector": {"image_model": PROJECTOR}}, loader)


def unet():
    rng = np.random.default_rng(0)
    for index in range(8):
        mask = np.where(np.arange(8) < index, 9, rng.integers(2, size=(8, 8)))
        for kind, array in (("images", rng.normal(size=(8, 8))), ("masks", mask)):
            Path("cells", kind).mkdir(parents=True, exist_ok=True)
            np.save(f"cells/{kind}/{index}.npy", array)
    loader = {"data_processor": "SegmentationDataProcessor", "data_dir": "cells", "ignore_index": 9}
    return save("unet", {"encoder_filters": [4, 8]}, loader)


def scalars(folder):
    events = EventAccumulator(f"{folder}/events").Reload()
    tags = (tag for tag in events.Tags()["scalars"] if tag.endswith(("loss", "wise_grad_norm")) or "eval/" in tag)
    return {(tag, each.step): each.value for tag in tags for each in events.Scalars(tag)}


def fit_on_rank(folder, names):
    os.chdir(folder)
    for name in names:
        assert main(["fit", f"{name}.yaml", "-o", f"two/{name}", "--trainer.devices=2"]) == 0


@pytest.mark.slow
def test_two_ranks_give_one_ranks_losses_and_metrics(tmp_path):
    names = [vit(), llava(), unet()]
    on_ranks(fit_on_rank, tmp_path, names)
    for name in names:
        assert main(["fit", f"{name}.yaml", "-o", name]) == 0
        assert {("loss", 3), ("model_wise_grad_norm", 3), ("validate_0/loss", 3)} <= scalars(name).keys()
        assert scalars(f"two/{name}") == pytest.approx(scalars(name), abs=1e-5)


def test_a_loaders_key_that_the_model_overrules_is_named(capsys):
    assert main(["config", "validate", f"{vit(num_classes=1000)}.yaml"]) == 0
    assert "train_dataloader.num_classes (the model's 2 is used)" in "".join(capsys.readouterr())


def test_a_bad_transform_is_placed_in_its_loader(capsys):
    assert (
        main(["config", "validate", f"{vit()}.yaml", "--trainer.fit.val_dataloader.transforms=[{name: resise}]"]) == 2
    )
    assert "trainer.fit.val_dataloader: transforms[0].name: unknown" in capsys.readouterr().err
