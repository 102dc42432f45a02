import functools
import math

import numpy as np
import pytest
import torch
from family_checks import assert_restarts_exactly
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_wse.data._arrays import read_npz
from lightning_wse.data._latents import DiffusionLatentImageNet1KProcessor

KEYS = {"num_classes": 5, "latent_channels": 1, "latent_size": (4, 6), "batch_size": 2}


def moments(mean):
    return np.stack([np.full((4, 6), mean), np.full((4, 6), math.log(0.25))])


@pytest.fixture
def make(tmp_path):
    for version, mean in (("plain", 10), ("mirrored", -10)):
        for label in range(5):
            (folder := tmp_path / version / f"train/n{label}").mkdir(parents=True)
            # An array that only unpickling would give is no obstacle, since it is never read.
            np.savez_compressed(folder / "a.npz", vae_output=moments(mean), label=label, src_path=np.array(None))
    folders = [tmp_path / "plain", tmp_path / "mirrored"]
    return functools.partial(DiffusionLatentImageNet1KProcessor, data_dir=folders, **KEYS)


def test_batches_have_the_stated_distributions(make):
    processor = make(batch_size=5, scaling_factor=0.1, label_dropout_rate=0.3, num_diffusion_steps=7)
    loader = processor.create_dataloader()
    batches = [batch for _ in range(60) for batch in loader]
    found = {key: torch.cat([each[key] for each in batches]) for key in batches[0]}
    kept = found["label"] != 5
    assert torch.equal(found["label"][kept], torch.arange(300)[kept] % 5)
    assert kept.float().mean() == pytest.approx(0.7, abs=0.08)
    assert (found["input"] > 0).float().mean() == pytest.approx(0.5, abs=0.08)
    assert (found["input"].abs().mean(), found["input"].abs().std()) == pytest.approx((1, 0.05), abs=0.003)
    assert (found["diffusion_noise"].mean(), found["diffusion_noise"].std()) == pytest.approx((0, 1), abs=0.04)
    assert found["timestep"].unique().tolist() == [*range(7)]
    example = processor._example(None)
    assert all((each.shape[1:], each.dtype) == (found[k].shape[1:], found[k].dtype) for k, each in example.items())


def test_it_restarts_exactly(make):
    assert_restarts_exactly(functools.partial(make, shuffle=True))


def test_validation_sees_the_same_noise_each_time_and_with_workers(make):
    loader, parallel = make().create_dataloader(rewind=True), make(num_workers=1).create_dataloader(rewind=True)
    torch.testing.assert_close([[*loader], [*parallel]], [[*loader]] * 2, rtol=0, atol=0)


def test_the_models_defaults_decide_too():
    implied = DiffusionLatentImageNet1KProcessor._implied_by("dit", {"vae": {"scaling_factor": 2}})
    assert (implied["num_classes"], implied["scaling_factor"], implied["latent_size"]) == (1000, 2, [32, 32])


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"vae_output": moments(0), "label": 5}, "label is 5, but num_classes is 5"),
        ({"vae_output": moments(0), "label": 1.5}, "label is 1.5"),
        ({"vae_output": moments(0), "label": [1, 2]}, "one whole number"),
        ({"vae_output": moments(0), "label": "cat"}, "real numbers"),
        ({"vae_output": moments(0)}, "no array 'label'"),
        ({"vae_output": moments(0)[:1], "label": 1}, r"needs \[2, 4, 6\]"),
        ({"vae_output": moments(np.nan), "label": 1}, "NaN"),
        ({"vae_output": moments(0).astype(object), "label": 1}, "cannot be read"),
    ],
)
def test_a_bad_file_is_named(make, tmp_path, arrays, message):
    np.savez(tmp_path / "plain/train/n1/a.npz", **arrays)
    with pytest.raises(ValueError, match=f"n1/a.npz.*{message}"):
        make().create_dataloader()


def test_bad_folders(make, tmp_path):
    with pytest.raises(FileNotFoundError, match="plain/val cannot be listed"):
        make(split="val").create_dataloader()
    with pytest.raises(FileNotFoundError, match=r"no folder with \.npz"):
        make(split="train/n0").create_dataloader()
    loader = make(data_dir=tmp_path / "mirrored").create_dataloader()
    (tmp_path / "mirrored/train/n1/a.npz").unlink()
    with pytest.raises(OSError, match=r"n1/a\.npz cannot be read"):
        next(iter(loader))
    with pytest.raises(ValueError, match="mirrored/train has 4 files"):
        make().create_dataloader()


@settings(max_examples=100)
@given(st.integers(0, 250), st.binary(max_size=3), st.booleans())
def test_a_damaged_archive_is_read_or_named(tmp_path_factory, place, junk, is_cut):
    np.savez_compressed(path := tmp_path_factory.getbasetemp() / "damaged.npz", label=3)
    whole = path.read_bytes()
    path.write_bytes(whole[:place] + junk + (b"" if is_cut else whole[place + len(junk) :]))
    try:
        found = str(read_npz(path, "label")[0])
    except (ValueError, OSError) as error:
        found = str(error)
    assert found == "3" or "damaged.npz" in found
