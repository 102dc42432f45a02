import functools

import numpy as np
import pytest
import torch
from family_checks import assert_restarts_exactly
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from lightning_wse.data import _warping
from lightning_wse.data._arrays import read_npy
from lightning_wse.data._segmentation import SegmentationDataProcessor

MASK = np.random.default_rng(0).integers(2, size=(6, 8), dtype=np.uint8)


def save(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, bytes):
        path.write_bytes(content)
    elif path.suffix == ".npy":
        np.save(path, content)
    else:
        (content if isinstance(content, Image.Image) else Image.fromarray(content)).save(path)


def first(folder, **keys):
    return next(iter(SegmentationDataProcessor(**{"data_dir": folder, "batch_size": 1} | keys).create_dataloader()))


@pytest.fixture
def folder(tmp_path):
    for name in "ab":
        save(tmp_path / f"images/{name}.png", MASK * 255)
        save(tmp_path / f"masks/{name}.png", MASK)
    save(tmp_path / "images/._a.png", b"a file manager's")
    save(tmp_path / "masks/Thumbs.db", b"another's")
    return tmp_path


def with_palette(mask):
    image = Image.fromarray(mask)
    image.putpalette([9, 9, 9, 200, 0, 0])
    return image


@pytest.mark.parametrize(
    ("name", "content", "keys"),
    [
        ("masks/a.png", with_palette(MASK), {}),
        ("masks/a.png", MASK.astype(bool), {}),
        ("masks/a.png", MASK * 255, {"mask_values": [0, 255]}),
        ("masks/a.png", Image.fromarray(MASK).convert("RGBA"), {}),
        ("masks/a.png", Image.fromarray(MASK).convert("LA"), {}),
        ("masks/a.TIF", MASK.astype(np.uint16), {}),
        ("masks/a.npy", np.asfortranarray(MASK[None].astype(">f8")), {}),
        ("images/a.png", MASK.astype(np.uint16) * 65535, {}),
        ("images/a.bmp", Image.fromarray(MASK * 255).convert("RGB"), {}),
        ("images/a.tiff", MASK.astype(np.float32), {}),
        ("images/a.png", MASK * 255, {"num_channels": 3}),
        ("images/a.npy", (MASK * 4 + 3).astype(">i2"), {"mean": 3, "std": [4]}),
    ],
)
def test_other_ways_of_saving_give_the_same_batch(folder, name, content, keys):
    (folder / name).with_suffix(".png").unlink()
    save(folder / name, content)
    for kind in ("images", "masks"):
        (folder / kind / "b.png").unlink()
    labels = torch.from_numpy(MASK).long()[None]
    image = labels.float().expand(1, keys.get("num_channels", 1), -1, -1)
    torch.testing.assert_close(first(folder, **keys), {"image": image, "label": labels}, rtol=0, atol=0)


def test_sizes_and_unlabelled_pixels(folder):
    mask = torch.from_numpy(MASK).long()
    labels = first(folder, crop_size=[8, 4], ignore_index=0)["label"][0]
    assert torch.equal(labels[1:-1], mask[:, 2:6].where(mask[:, 2:6] == 1, -100))
    assert (labels[[0, -1]] == -100).all()
    batch = first(folder, image_size=[12, 16], crop_size=[12, 8])
    assert torch.equal(batch["label"][0, ::2, ::2], mask[:, 2:6])
    assert torch.equal(batch["image"][:, 0].round().long(), batch["label"])


@pytest.mark.parametrize("dims", [2, 3])
def test_it_restarts_exactly_with_every_augmentation(tmp_path, dims):
    for number, mask in enumerate(np.random.default_rng(0).integers(2, size=(5, *[7] * dims))):
        save(tmp_path / f"train/images/{number}.npy", mask * 1.0)
        save(tmp_path / f"train/masks/{number}.npy", mask)
    keys = {"spatial_dims": dims, "crop_size": [5] * dims, "batch_size": 2, "split": "train"}
    changes = {"random_crop": True, "random_flip": True, "elastic_deformation": 1.0, "shuffle": True}
    assert_restarts_exactly(functools.partial(SegmentationDataProcessor, data_dir=tmp_path, **keys, **changes))
    plain = first(tmp_path, **keys)
    for key, value in changes.items():
        batch = first(tmp_path, **keys, **{key: value})
        assert not torch.equal(batch["label"], plain["label"])
        assert (batch["image"][:, 0] - batch["label"]).abs().mean() < (0.4 if key == "elastic_deformation" else 1e-9)
    example = SegmentationDataProcessor(data_dir="absent", **keys)._example(None)
    assert all((each.shape[1:], each.dtype) == (plain[k].shape[1:], plain[k].dtype) for k, each in example.items())


@settings(max_examples=25)
@given(st.lists(st.integers(1, 9), min_size=2, max_size=3), st.integers(0, 99), st.sampled_from([0.0, 0.5, 20.0]))
def test_labels_follow_a_deformation(size, seed, deviation):
    places = torch.stack(torch.meshgrid(*map(torch.arange, size), indexing="ij"))
    for axis in range(len(size)):
        image, labels = _warping.deformed(places.float(), places[axis], deviation, np.random.default_rng(seed))
        assert (image[axis] - labels).abs().max() < 0.501
        assert deviation or torch.equal(labels, places[axis])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("images/b.png", None, r"masks/b.png has no file b.\* in .*images"),
        ("masks/b.png", None, r"images/b.png has no file b.\* in .*masks"),
        ("images/b.png", b"text", "images/b.png cannot be read"),
        ("masks/b.png", MASK * 255, "masks/b.png has the label 255, but num_classes is 2"),
        ("masks/b.npy", MASK / 2, "masks/b.npy has the label 0.5"),
        ("masks/b.npy", MASK.astype(int) - 1, "masks/b.npy has the label -1"),
        ("masks/b.png", MASK[1:], r"masks/b.png has the size \[5, 8\]"),
        ("masks/b.png", with_palette(MASK).convert("RGB"), "masks/b.png is a mask in colour"),
        ("images/b.npy", np.zeros((6, 8, 3)), "images/b.npy has the shape .* channels come first"),
        ("images/b.npy", MASK * np.nan, "images/b.npy holds NaN"),
        ("images/b.npy", MASK.astype(object), "images/b.npy cannot be read"),
        ("images/b.npy", MASK.astype(str), "images/b.npy holds <U"),
    ],
)
def test_a_bad_file_is_named(folder, name, content, message):
    (folder / name).with_suffix(".png").unlink()
    if content is not None:
        save(folder / name, content)
    with pytest.raises((ValueError, OSError), match=message):
        SegmentationDataProcessor(data_dir=folder, batch_size=1).create_dataloader()


def test_a_tiff_stack_is_a_volume(tmp_path):
    masks = np.stack([MASK, 1 - MASK, MASK[::-1]])
    for kind, pages in (("images", masks.astype(np.uint16) * 65535), ("masks", masks)):
        (tmp_path / kind).mkdir()
        top, *others = map(Image.fromarray, pages)
        top.save(tmp_path / kind / "a.tif", save_all=True, append_images=others)
    labels = torch.from_numpy(masks).long()[None]
    torch.testing.assert_close(first(tmp_path, spatial_dims=3), {"image": labels[None].float(), "label": labels})
    with pytest.raises(ValueError, match=r"a\.tif cannot be read: it is a stack of 3 pages"):
        first(tmp_path)


def test_bad_folders_and_keys(folder):
    for keys, message in (
        ({"split": "val"}, "val/images cannot be listed"),
        ({"spatial_dims": 3}, "no file of the kinds .npy"),
        ({"mask_values": [0, 0]}, "different value"),
        ({"crop_size": [4]}, "length for each axis"),
        ({"random_crop": True}, "needs crop_size"),
        ({"std": 0}, "positive number"),
    ):
        with pytest.raises((ValueError, OSError), match=message):
            first(folder, **keys)
    for kind in ("images", "masks"):
        save(folder / kind / "b.png", MASK[1:])
    with pytest.raises(ValueError, match=r"b\.png has the size .* set image_size or crop_size"):
        first(folder, batch_size=2)
    save(folder / "images/b.jpg", MASK)
    with pytest.raises(ValueError, match="only in their suffixes"):
        first(folder)


@settings(max_examples=60)
@given(st.integers(0, 175), st.binary(max_size=3), st.booleans())
def test_a_damaged_array_is_read_or_named(tmp_path_factory, place, junk, is_cut):
    save(path := tmp_path_factory.getbasetemp() / "damaged.npy", MASK)
    whole = path.read_bytes()
    path.write_bytes(whole[:place] + junk + (b"" if is_cut else whole[place + len(junk) :]))
    try:
        found = read_npy(path).dtype.kind
    except ValueError as error:
        found = str(error)
    assert found in "biuf" or "damaged.npy" in found
