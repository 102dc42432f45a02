import pickle
import shutil

import numpy as np
import pytest
import torch
from family_checks import assert_restarts_exactly
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from transformers import CLIPImageProcessorPil

from lightning_wse.data._order import draws
from lightning_wse.data._vision._geometry import random_box
from lightning_wse.data._vision._imagenet import ImageNet1KProcessor
from lightning_wse.data._vision._images import read_image
from lightning_wse.data._vision._mixing import Mixing
from lightning_wse.data._vision._transforms import _BY_NAME, Transforms

rng = np.random.default_rng
TO_TENSOR = {"name": "to_tensor"}
CROPS = [{"name": "random_resized_crop", "size": 4}, {"name": "random_horizontal_flip"}]


def noise(height, width, seed=0):
    return Image.fromarray(rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8))


def applied(image, name, seed=0, **options):
    """As bytes again, `[height, width, channels]`."""
    pixels = Transforms([{"name": name, **options}])(image, rng(seed))
    return (pixels * 255).round().byte().permute(1, 2, 0).numpy()


@pytest.fixture
def root(tmp_path):
    for split, classes in (("train", ("dog", "ant", "cat")), ("val", ("dog", "ant"))):
        for name in classes:
            (folder := tmp_path / split / name).mkdir(parents=True)
            for index in range(3):
                noise(6 + index, 9, ord(name[0]) + index).save(folder / f"{index}.png")
    return tmp_path


def processor(root, **options):
    return ImageNet1KProcessor(**{"data_dir": root, "batch_size": 2, "image_size": 4, "num_classes": 3} | options)


def everything(root, **options):
    return next(iter(processor(root, batch_size=100, drop_last=False, **options).create_dataloader()))


@pytest.mark.parametrize("shape", [(40, 24), (24, 60), (16, 16)])
def test_clips_steps_give_transformers_pixels(shape):
    theirs = CLIPImageProcessorPil(size={"shortest_edge": 12}, crop_size=12)
    specs = [
        {"name": "resize", "size": 12, "interpolation": "bicubic"},
        {"name": "center_crop", "size": 12},
        TO_TENSOR,
        {"name": "normalize", "mean": theirs.image_mean, "std": theirs.image_std},
    ]
    expected = theirs(noise(*shape), return_tensors="pt")["pixel_values"][0]
    torch.testing.assert_close(Transforms(specs)(noise(*shape), rng(0)), expected)


def test_pixels_move_where_they_should():
    image = noise(2, 4)
    pixels, same = np.asarray(image), np.testing.assert_array_equal
    same(applied(image, "random_horizontal_flip", p=1), pixels[:, ::-1])
    same(applied(image, "random_vertical_flip", p=1), pixels[::-1])
    same(applied(image, "random_horizontal_flip", p=0), pixels)
    same(applied(image, "center_crop", size=[5, 2]), np.pad(pixels[:, 1:3], [(1, 2), (0, 0), (0, 0)]))
    square = applied(image, "expand_to_square", background_color=[1, 2, 3])
    same(square[1:3], pixels)
    assert (square[[0, 3]] == [1, 2, 3]).all()
    padded = applied(image, "random_crop", size=[4, 8], padding=[2, 1], padding_mode="edge")
    same(padded, np.pad(pixels, [(1, 1), (2, 2), (0, 0)], "edge"))
    assert applied(image, "resize", size=[3, 5]).shape == (3, 5, 3)
    assert applied(image, "resize", size=4, max_size=6).shape == (3, 6, 3)
    corners = {applied(image, "random_crop", seed, size=1).tobytes() for seed in range(60)}
    assert corners == {each.tobytes() for each in pixels.reshape(-1, 3)}


def test_colours_change_as_they_should():
    image = Image.new("RGB", (2, 2), (200, 0, 0))
    assert (applied(image, "color_jitter", brightness=[0.5, 0.5]) == [100, 0, 0]).all()
    assert (applied(image, "color_jitter", hue=[1 / 3, 1 / 3]) == [0, 200, 0]).all()
    assert (applied(image, "color_jitter") == [200, 0, 0]).all()
    assert (applied(image, "random_gray_scale", p=1) == round(200 * 0.299)).all()
    assert (applied(image, "random_solarize", p=1) == [55, 0, 0]).all()
    assert applied(noise(9, 9), "random_gaussian_blur_random_radius", p=1, radius_min=2).std() < 30


def test_erasing_fills_one_box():
    spec = {"name": "random_erase", "p": 1, "scale": [0.25, 0.25], "ratio": [4, 4], "value": 7}
    erased = Transforms([TO_TENSOR, spec])(noise(8, 8), rng(0)) == 7
    assert (erased.sum(), erased[0].any(1).sum(), erased[0].any(0).sum()) == (3 * 16, 8, 2)


@pytest.mark.parametrize(("name", "options"), [("randaug", {"num_ops": 1, "magnitude": 30}), ("trivialaug_wide", {})])
@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_a_policy_draws_from_every_operation(name, options, mode):
    image = noise(9, 9).point(lambda value: value // 2 + 40).convert(mode)
    assert len({applied(image, name, seed, fill=[1, 2, 3], **options).tobytes() for seed in range(150)}) >= 20


@settings(max_examples=100)
@given(st.sampled_from(list(_BY_NAME)), st.integers(1, 20), st.integers(1, 20), st.booleans(), st.integers(0, 999))
def test_any_transform_takes_any_image_and_follows_only_its_generator(name, height, width, grey, seed):
    is_sized = hasattr(_BY_NAME[name], "shape")
    spec = {"name": name} | ({"size": [5, 7]} if is_sized else {})
    spec |= {"random_crop": {"pad_if_needed": True}, "normalize": {"mean": 0.5, "std": [2]}}.get(name, {})
    transforms = Transforms([TO_TENSOR] * (name in ("normalize", "random_erase")) + [spec])
    image = noise(height, width).convert("L" if grey else "RGB")
    sides = (5, 7) if is_sized else (max(height, width),) * 2 if name == "expand_to_square" else (height, width)
    assert (first := transforms(image, rng(seed))).shape == (1 if grey else 3, *sides)
    assert torch.equal(first, pickle.loads(pickle.dumps(transforms))(image, rng(seed)))


@settings(max_examples=50)
@given(st.integers(200, 400), st.integers(200, 400), st.integers(0, 999))
def test_a_random_box_keeps_to_its_ranges(height, width, seed):
    left, top, right, bottom = random_box(height, width, [0.1, 0.2], [1, 2], rng(seed))
    assert 0 <= left < right <= width
    assert 0 <= top < bottom <= height
    assert 0.097 < (right - left) * (bottom - top) / (height * width) < 0.204
    assert 0.98 < (right - left) / (bottom - top) < 2.05


@pytest.mark.parametrize(
    ("specs", "message"),
    [
        ("resize", "transforms: expected a list"),
        (["resize"], r"transforms\[0\]: expected a mapping with a name"),
        ([{"name": "centre_crop"}], "Did you mean 'center_crop'"),
        ([{"name": "resize"}], r"transforms\[0\].size: this key is required"),
        ([{"name": "resize", "size": 4, "sizes": 4}], r"transforms\[0\].sizes: unknown key"),
        ([{"name": "resize", "size": [4, 0]}], r"transforms\[0\].size: expected a side"),
        ([{"name": "resize", "size": 4, "interpolation": "cubic"}], "expected 'nearest' or"),
        ([{"name": "random_resized_crop", "size": 4, "scale": [1, 0.5]}], "scale: expected two ascending"),
        ([{"name": "random_horizontal_flip", "p": 50}], "p: expected a probability"),
        ([{"name": "randaug", "magnitude": 31}], "magnitude: expected a number from 0 to 30"),
        ([{"name": "normalize", "mean": 0, "std": 1}], "normalize must come after to_tensor"),
        ([TO_TENSOR, {"name": "resize", "size": 4}], r"transforms\[1\]: resize must come before to_tensor"),
        ([TO_TENSOR, {"name": "normalize", "mean": 0, "std": [1, 0, 1]}], "std: expected numbers above 0"),
    ],
)
def test_a_bad_transform_is_named(specs, message):
    with pytest.raises(ValueError, match=message):
        Transforms(specs)


@pytest.mark.filterwarnings("error")
def test_an_image_reads_alike_however_it_was_saved(tmp_path):
    grey = noise(3, 5).convert("L")
    turned = Image.Exif()
    turned[0x0112] = 6
    grey.convert("RGBA").save(tmp_path / "alpha.png")
    grey.convert("P").save(tmp_path / "palette.png", transparency=bytes(range(200)))
    grey.convert("CMYK").save(tmp_path / "print.tif")
    grey.save(tmp_path / "misnamed.JPEG", "PNG")
    grey.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "camera.png", exif=turned)
    Image.fromarray(np.asarray(grey).astype(np.uint16) * 257).save(tmp_path / "deep.png")
    Image.fromarray(np.asarray(grey).astype(np.uint16) * 257).save(tmp_path / "deep.pgm")
    grey.save(tmp_path / "with_preview.tif", save_all=True, append_images=[grey.resize((2, 1))])
    grey.save(tmp_path / "animated.png", save_all=True, append_images=[noise(3, 5, 1).convert("L")])
    for path in tmp_path.iterdir():
        np.testing.assert_array_equal(read_image(path, "row 1"), grey.convert("RGB"), path.name)
    assert np.asarray(read_image(tmp_path / "deep.png", "row 1", None)).max() > 255


def test_an_unreadable_image_is_named_with_its_row(tmp_path):
    noise(40, 40).save(whole := tmp_path / "whole.jpg")
    (tmp_path / "cut.jpg").write_bytes(whole.read_bytes()[:-400])
    (tmp_path / "empty.jpg").touch()
    (tmp_path / "folder.jpg").mkdir()
    Image.new("F", (2, 2)).save(tmp_path / "float.tif")
    causes = {"cut.jpg": "truncated", "empty.jpg": "not one of JPEG", "folder.jpg": "directory", "float.tif": "32 bits"}
    noise(2, 2).save(tmp_path / "stack.tif", save_all=True, append_images=[noise(2, 2)])
    for name, cause in (causes | {"stack.tif": "stack of 2 pages"}).items():
        with pytest.raises(ValueError, match=f"row 7: the image .*{name} cannot be read: .*{cause}"):
            read_image(tmp_path / name, "row 7")
    with pytest.raises(FileNotFoundError, match=r"row 7: there is no image .*absent\.jpg"):
        read_image(tmp_path / "absent.jpg", "row 7")


def test_classes_are_numbered_as_the_training_split_has_them(root):
    images, labels = everything(root)
    assert labels.tolist() == [0, 0, 0, 1, 1, 1, 2, 2, 2]
    expected = np.array(Image.open(root / "train/cat/1.png").resize((4, 4), Image.Resampling.BILINEAR))
    torch.testing.assert_close(images[4], torch.from_numpy(expected).permute(2, 0, 1) / 255)
    assert everything(root, split="val")[1].tolist() == [0, 0, 0, 2, 2, 2]
    shutil.rmtree(root / "train")
    assert everything(root, split="val")[1].tolist() == [0, 0, 0, 1, 1, 1]


def test_what_file_managers_leave_behind_changes_nothing(root):
    clean = everything(root)
    for name in (
        ".ipynb_checkpoints/0.png",
        "__MACOSX/0.png",
        "ant/._0.png",
        ".DS_Store",
        "cat/Thumbs.db",
        "dog/a.heic",
    ):
        (path := root / "train" / name).parent.mkdir(exist_ok=True)
        path.touch()
    (root / "train/dog/more").mkdir()
    (root / "train/dog/2.png").rename(root / "train/dog/more/é.PNG")
    with pytest.warns(UserWarning, match=r"left out: 1, such as .*a\.heic"):
        torch.testing.assert_close(everything(root), clean)


@pytest.mark.parametrize("options", [{}, {"mixup_alpha": 0.8, "cutmix_alpha": 1.0, "drop_last": False}])
def test_it_restarts_exactly(root, options):
    assert_restarts_exactly(lambda **more: processor(root, shuffle=True, transforms=CROPS, **options, **more))


def test_neither_workers_nor_ranks_change_mixed_batches(root):
    options = {"batch_size": 4, "transforms": CROPS, "mixup_alpha": 1.0}
    batches = list(loader := processor(root, **options).create_dataloader())
    ahead = processor(root, num_workers=1, persistent_workers=False, **options).create_dataloader()
    torch.testing.assert_close(list(ahead), batches, rtol=0, atol=0)
    parts = [loader._dataset[next(draws(loader._order.batches(0), 0, rank, 2, 0))] for rank in range(2)]
    torch.testing.assert_close([torch.cat(each) for each in zip(*parts, strict=True)], batches[0], rtol=0, atol=0)


def test_a_position_holds_in_moved_data_but_not_in_other_data(root, tmp_path_factory):
    state = processor(root).create_dataloader().state_dict()
    moved = shutil.copytree(root, tmp_path_factory.mktemp("moved") / "images")
    assert processor(moved).create_dataloader()._continues(state)
    (moved / "train/ant/0.png").rename(moved / "train/cat/3.png")
    assert not processor(moved).create_dataloader()._continues(state)


@settings(max_examples=40)
@given(st.sampled_from([(0.8, 0), (0, 1.0), (0.2, 1.0)]), st.integers(1, 4), st.integers(1, 9), st.integers(0, 999))
def test_a_mixed_label_is_each_images_share_of_the_pixels(alphas, count, side, seed):
    # Each image lights only the channel of its class.
    images = torch.eye(4)[:count, :, None, None].repeat(1, 1, side, 11)
    mixed, labels = Mixing(4, *alphas)(images, torch.arange(count), rng(seed))
    torch.testing.assert_close(mixed.mean((2, 3)), labels)
    torch.testing.assert_close(labels.sum(1), torch.ones(count))


def test_both_kinds_of_mixing_take_turns():
    kinds = set()
    for seed in range(20):
        mixed, _ = Mixing(2, 5.0, 5.0)(
            torch.arange(2.0).view(2, 1, 1, 1).repeat(1, 1, 9, 9), torch.arange(2), rng(seed)
        )
        kinds.add(len(mixed[0].unique()))
    assert kinds == {1, 2}


def test_noaugment_only_resizes_and_says_so(root):
    with pytest.warns(UserWarning, match="(transforms|mixup_alpha) has no effect with noaugment"):
        torch.testing.assert_close(
            everything(root, noaugment=True, transforms=CROPS, mixup_alpha=1.0), everything(root)
        )


def test_a_vision_transformer_decides_the_sizes_and_no_other_model():
    implied = ImageNet1KProcessor._implied_by("vision_transformer", {"image_size": 8})
    assert implied == {"image_size": 8, "num_channels": 3, "num_classes": 2}
    assert ImageNet1KProcessor._implied_by("mine.Net", {"num_channels": 64}) == {}


def test_the_example_is_like_a_batch(root):
    made = processor(root, batch_size=1, image_size=[4, 6], num_channels=1)
    for example, real in zip(made._example(None), next(iter(made.create_dataloader())), strict=True):
        assert (example.shape, example.dtype) == (real.shape, real.dtype)


@pytest.mark.parametrize(
    ("file", "options", "message"),
    [
        (None, {"split": "test"}, "there is no folder .*test"),
        (None, {"num_classes": 2}, "train/dog has the label 2, but num_classes is 2"),
        (None, {"mixup_alpha": -1}, "mixup_alpha must be a number of at least 0"),
        (None, {"num_channels": 4}, "num_channels is 4"),
        (None, {"transforms": [{"name": "resize", "size": 4}]}, r"make \[4, 6\] of .*ant/0.png, but image_size is"),
        (None, {"transforms": [{"name": "random_crop", "size": 7}]}, "ant/0.png: random_crop cannot cut 7x7"),
        ("val/0.png", {"split": "val"}, "val/0.png has no class"),
        ("val/eel/0.png", {"split": "val"}, "val/eel is not a class of .*train"),
        ("test/ant/notes.txt", {"split": "test"}, "has no folder with images"),
        ("train/cat/1.png", {}, "sample 4: the image .*cat/1.png cannot be read"),
    ],
)
def test_bad_data_is_named(root, file, options, message):
    if file:
        (root / file).parent.mkdir(parents=True, exist_ok=True)
        (root / file).write_text("text")
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        processor(root, **options).create_dataloader()
