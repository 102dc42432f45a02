import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import yaml
from family_checks import assert_overfits, assert_streams_exactly
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torchmetrics.functional.classification import multiclass_f1_score, multiclass_jaccard_index

from lightning_wse.callbacks._parts import split
from lightning_wse.cli import main
from lightning_wse.models._segmentation._overlap import DiceCoefficientMetric, MeanIOUMetric
from lightning_wse.models._segmentation._unet import UNet


def batch_of(*size, count=2):
    image = torch.randn(count, 1, *size, generator=torch.Generator().manual_seed(0))
    return {"image": image, "label": (image[:, 0] > 0).long()}


def tiny(**keys):
    return UNet(**{"encoder_filters": [4, 8]} | keys)


def test_the_2d_network_is_the_papers():
    with torch.device("meta"):
        model = UNet(padding="valid").model
        assert model(torch.empty(1, 1, 572, 572)).shape == (1, 2, 388, 388)
    assert sum(isinstance(each, nn.Conv2d | nn.ConvTranspose2d) for each in model.modules()) == 23
    assert sum(each.numel() for each in model.parameters()) == 31_030_658


def test_the_3d_network_is_the_papers():
    with torch.device("meta"):
        model = UNet(spatial_dims=3, num_channels=3, num_classes=3, padding="valid", norm_layer=None).model
        assert model(torch.empty(1, 3, 116, 132, 132)).shape == (1, 3, 28, 44, 44)
        assert sum(isinstance(each, nn.BatchNorm3d) for each in UNet(spatial_dims=3).modules()) == 14
    # The paper's figure has no norms, and no biases where the network enlarges.
    assert sum(each.numel() for name, each in model.named_parameters() if "up.bias" not in name) == 19_069_955


def test_the_loss_is_the_formula():
    model, batch = tiny(padding="valid", class_weights=[1.0, 3.0]), batch_of(20, 22)
    batch["label"][0, 9] = -100
    for weight in model.parameters():
        nn.init.normal_(weight, std=0.3)
    weights = iter(model.parameters())

    def pair(x):
        return F.conv2d(F.conv2d(x, next(weights), next(weights)).relu(), next(weights), next(weights)).relu()

    fine = pair(batch["image"])
    coarse = F.conv_transpose2d(pair(F.max_pool2d(fine, 2)), next(weights), next(weights), stride=2)
    logits = F.conv2d(pair(torch.cat([fine[..., 4:-4, 4:-4], coarse], 1)), next(weights), next(weights))
    labels = batch["label"][:, 8:-8, 8:-8]
    torch.testing.assert_close(model(batch), F.cross_entropy(logits, labels, torch.tensor([1.0, 3.0])))
    by_pixel = torch.tensor([1.0, 0.0])[:, None, None].expand(2, 20, 22)
    torch.testing.assert_close(model(batch | {"weight": by_pixel}), model({k: v[:1] for k, v in batch.items()}))


@pytest.mark.parametrize("levels", [2, 3, 4])
def test_each_size_works_or_is_refused_without_padding(levels):
    padded, bare = (tiny(encoder_filters=[1] * levels, padding=each).model for each in ("same", "valid"))
    least = {2: 18, 3: 44, 4: 92}[levels]
    for length in range(least - 9, least + 9):
        image = torch.zeros(1, 1, length, least)
        assert padded(image).shape[2:] == image.shape[2:]
        if length >= least and (length - least) % 2 ** (levels - 1) == 0:
            assert bare(image).shape[2] == length - least + min(2 ** (levels - 1), 4)
        else:
            with pytest.raises(ValueError, match=f"each side must be {least} plus"):
                bare(image)


KINDS = [
    ({"dropout_rate": 0.1}, (9, 12)),
    pytest.param({"spatial_dims": 3}, (4, 6, 5), marks=pytest.mark.slow),
    pytest.param({"norm_layer": "group", "num_groups": 2}, (8, 8), marks=pytest.mark.slow),
    pytest.param({"norm_layer": "instance", "padding": "valid"}, (20, 20), marks=pytest.mark.slow),
]


@pytest.mark.parametrize(("keys", "size"), KINDS)
def test_it_overfits(keys, size):
    model = assert_overfits(lambda: tiny(**keys), batch := batch_of(*size), steps=60, rate=2e-2).eval()
    model(batch)
    assert min(each.compute() for each in model.eval_metrics().values()) > 0.8


@pytest.mark.parametrize(("keys", "size"), KINDS)
def test_it_streams_exactly(keys, size):
    assert_streams_exactly(lambda: tiny(**keys), batch_of(*size))


def test_micro_batches_give_the_whole_batchs_loss():
    model, batch = tiny(class_weights=[1.0, 2.0]), batch_of(8, 8, count=3)
    batch["label"][0, 2:] = -100
    torch.testing.assert_close(sum(model(each.batch) * each.share for each in split(model, batch, 2)), model(batch))
    assert model(batch | {"label": torch.full_like(batch["label"], -100)}) == 0
    assert not tiny(norm_layer="batch")._bears_splitting


@pytest.mark.parametrize(
    ("kind", "other"), [(DiceCoefficientMetric, multiclass_f1_score), (MeanIOUMetric, multiclass_jaccard_index)]
)
def test_metrics_agree_with_torchmetrics(kind, other):
    predictions, labels = torch.randint(3, (2, 4, 6, 6), generator=torch.Generator().manual_seed(0))
    labels[0, :3] = -100
    by_class = other(predictions, labels, 4, average="none", ignore_index=-100)
    for ignored, expected in (((), by_class[:3]), ((0,), by_class[1:3])):  # The last class never occurs.
        metric = kind(4, ignored)
        for rows in (slice(1), slice(1, None)):
            metric.update(predictions[rows], labels[rows])
        torch.testing.assert_close(metric.compute(), expected.mean())
    with pytest.raises(ValueError, match="id 4"):
        metric.update(predictions + 2, labels)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"num_classes": 1}, "background"),
        ({"encoder_filters": [8]}, "two levels"),
        ({"norm_layer": "group"}, "multiple of num_groups=8"),
        ({"num_groups": 2}, "needs norm_layer"),
        ({"class_weights": [1.0]}, "Give 2 numbers"),
        ({"eval_ignore_classes": [0, 1]}, "not all"),
    ],
)
def test_bad_keys(keys, message):
    with pytest.raises(ValueError, match=message):
        tiny(**keys)


def test_bad_batches():
    batch = batch_of(8, 8)
    for wrong, message in (
        (batch | {"label": batch["label"] + 1}, "id 2 in label"),
        (batch | {"label": batch["label"][:, 1:]}, "label has the shape"),
        (batch_of(4, 4, 4), "spatial_dims is 2"),
    ):
        with pytest.raises(ValueError, match=message):
            tiny()(wrong)


@pytest.mark.slow
@pytest.mark.parametrize("dims", [2, 3])
def test_a_file_plans_trains_and_validates(dims, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    model = {"spatial_dims": dims, "num_classes": 3, "encoder_filters": [4, 8], "norm_layer": "instance"}
    loader = {"data_processor": "SegmentationDataProcessor", "data_dir": "d", "batch_size": 2, "crop_size": [8] * dims}
    init = {
        "backend": {"backend_type": "CSX"},
        "seed": 1,
        "model": {"name": "unet", **model},
        "optimizer": {"Adam": {"lr": 0.02}},
        "loop": {"max_steps": 20, "eval_frequency": 20},
        "logging": {"log_steps": 1},
    }
    fit = {"train_dataloader": loader | {"shuffle": True, "random_crop": True}, "val_dataloader": loader}
    (tmp_path / "unet.yaml").write_text(yaml.safe_dump({"trainer": {"init": init, "fit": fit}}))
    assert main(["plan", "unet.yaml", "--json"]) == 0
    [phase] = json.loads(capsys.readouterr().out)["phases"]
    assert phase["parameters"] == sum(each.numel() for each in UNet(**model).parameters())
    assert phase["projection"]["samples_per_second"] > 0

    for number, mask in enumerate(np.random.default_rng(0).integers(3, size=(4, *[10] * dims))):
        for kind, array in (("images", mask - 1.0), ("masks", mask)):
            (tmp_path / "d" / kind).mkdir(parents=True, exist_ok=True)
            np.save(f"d/{kind}/{number}.npy", array)
    assert main(["fit", "unet.yaml", "-o", "out"]) == 0
    events = EventAccumulator("out/events").Reload()
    found = {tag.rpartition("/")[2]: events.Scalars(tag)[-1].value for tag in events.Tags()["scalars"]}
    assert events.Scalars("loss")[-1].value < events.Scalars("loss")[0].value
    assert 0 < found["mean_iou"] < found["dice"] < 1
    assert found["accuracy"] > 0.4
