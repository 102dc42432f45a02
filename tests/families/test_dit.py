import json
import math
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch
import torch.nn.functional as F
import yaml
from family_checks import assert_overfits, assert_streams_exactly, check_shipped, shipped
from harness import UnsentGuard, make_trainer
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_wse.cli import main
from lightning_wse.models._diffusion._config import DiTConfig
from lightning_wse.models._diffusion._dit import DiT
from lightning_wse.models._diffusion._sampling import Sampler

TINY = {
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_heads": 2,
    "filter_size": 32,
    "patch_size": [2, 2],
    "num_classes": 3,
    "frequency_embedding_size": 8,
    "embedding_dropout_rate": 0.0,
    "vae": {"latent_channels": 2, "latent_size": [4, 6], "scaling_factor": 0.5},
}
SHAPE = (2, 4, 6)
SHARES = (1 - torch.linspace(1e-4, 0.02, 1000, dtype=torch.float64)).cumprod(0)
LARGE, HUGE = "dit/params_dit_large_patchsize_2x2.yaml", "dit/params_dit_2B_patchsize_2x2.yaml"


def tiny(**keys):
    return DiT(**TINY | keys)


def stirred(**keys):
    """A new model predicts only zeros."""
    torch.manual_seed(0)
    model = tiny(**keys)
    for weight in (each for each in model.parameters() if each.requires_grad):
        torch.nn.init.normal_(weight, std=0.2)
    return model


def batch_of():
    latents, noise = torch.randn(2, 3, *SHAPE, generator=torch.Generator().manual_seed(0))
    numbers = {"label": torch.tensor([0, 3, 2]), "timestep": torch.tensor([0, 500, 999])}
    return {"input": latents, "diffusion_noise": noise, **numbers}


def test_the_loss_is_the_formula():
    model, batch = stirred(position_embedding_type="fixed", use_conv_patchified_embedding=True), batch_of()
    weights = model.model.state_dict()

    def both(name):
        return weights[f"{name}.weight"], weights[f"{name}.bias"]

    def mlp(name, x, activation):
        hidden = activation(F.linear(x, *both(f"{name}.ffn.0.linear_layer")))
        return F.linear(hidden, *both(f"{name}.ffn.1.linear_layer"))

    def told(name):
        return F.linear(F.silu(condition), *both(f"{name}.1"))[:, None]

    def norm(name, x):
        return F.layer_norm(x, [16]) * (1 + told(f"{name}.scale_linear")) + told(f"{name}.shift_linear")

    share = SHARES[batch["timestep"]].view(3, 1, 1, 1)
    noisy = (share.sqrt() * batch["input"] + (1 - share).sqrt() * batch["diffusion_noise"]).float()
    angles = batch["timestep"][:, None] * torch.tensor([1, 0.1, 0.01, 0.001])
    condition = mlp("timestep_embedding_layer", torch.cat([angles.cos(), angles.sin()], 1), F.silu)
    condition = condition + weights["label_embedding_layer.weight"][batch["label"]]
    places = [
        [wave(at / 10**i) for at in (column, row) for wave in (math.sin, math.cos) for i in range(4)]
        for row in range(2)
        for column in range(3)
    ]
    x = F.conv2d(noisy, *both("patch_embedding_layer.linear_proj"), stride=2).flatten(2).mT + torch.tensor(places)
    for block in ("layers.0", "layers.1"):
        normed = norm(f"{block}.norm1", x)
        q, k, v = (F.linear(normed, *both(f"{block}.self_attn.proj_{n}_dense_layer")).view(3, 6, 2, 8) for n in "qkv")
        mixed = torch.einsum("bhqk,bkhd->bqhd", (torch.einsum("bqhd,bkhd->bhqk", q, k) / 8**0.5).softmax(-1), v)
        attended = F.linear(mixed.flatten(2), *both(f"{block}.self_attn.proj_output_dense_layer"))
        x = x + told(f"{block}.attention_gate") * attended
        x = x + told(f"{block}.ffn_gate") * mlp(f"{block}.ffn", norm(f"{block}.norm2", x), F.gelu)
    head, bias = both("noise_head")
    predicted = torch.einsum("brch,hkij->bkricj", norm("norm", x).view(3, 2, 3, 16), head).reshape(3, *SHAPE)
    torch.testing.assert_close(model(batch), (predicted + bias[:, None, None] - batch["diffusion_noise"]).pow(2).mean())


def test_a_new_model_is_the_identity_with_a_zero_head():
    model, batch, x = tiny(), batch_of(), torch.randn(3, 6, 16)
    assert torch.equal(model.model.layers[0](x, x[:, :1]), x)
    torch.testing.assert_close(model(batch), batch["diffusion_noise"].pow(2).mean())


@pytest.mark.parametrize(
    ("layers", "width", "heads", "millions"), [(12, 384, 6, 33), (12, 768, 12, 130), (28, 1152, 16, 675)]
)
def test_sizes_are_the_papers(layers, width, heads, millions):
    with torch.device("meta"):
        model = DiT(
            num_hidden_layers=layers, hidden_size=width, num_heads=heads, filter_size=4 * width, patch_size=[2, 2]
        )
    assert sum(each.numel() for each in model.parameters()) / 1e6 == pytest.approx(millions, abs=0.6)


def test_it_overfits():
    assert_overfits(tiny, batch_of(), steps=60)


def test_it_streams_exactly():
    assert_streams_exactly(lambda: tiny(dropout_rate=0.1, use_conv_patchified_embedding=True), batch_of())


@pytest.mark.parametrize("options", [{}, {"variance_type": "fixed_large"}, {"clip_sample": True}, {"name": "ddim"}])
def test_sampling_is_the_papers_algorithm(options):
    model, labels, generator = stirred(), torch.tensor([2, 0]), torch.Generator().manual_seed(7)
    x = torch.randn(2, *SHAPE, generator=generator)
    for t, then in ((999, SHARES[666]), (666, SHARES[333]), (333, SHARES[0]), (0, torch.tensor(1.0))):
        now, steps = SHARES[t], torch.tensor([t, t])
        noise, blind = model.model(x, steps, labels), model.model(x, steps, torch.tensor([3, 3]))
        noise[:, 0] = blind[:, 0] + 2.5 * (noise[:, 0] - blind[:, 0])
        clean, beta = (x - (1 - now).sqrt() * noise) / now.sqrt(), 1 - now / then
        if "name" in options:
            x = then.sqrt() * clean + (1 - then).sqrt() * noise
            continue
        clean = clean.clamp(-1, 1) if "clip_sample" in options else clean
        x = (then.sqrt() * beta * clean + (1 - beta).sqrt() * (1 - then) * x) / (1 - now)
        variance = beta if "variance_type" in options else beta * (1 - then) / (1 - now)
        x = x + variance.sqrt() * torch.randn(x.shape, generator=generator) if t else x
    found = model.sample(labels, seed=7, num_inference_steps=4, guidance_scale=2.5, num_cfg_channels=1, **options)
    torch.testing.assert_close(found, x / 0.5, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("options", [{}, {"name": "ddim"}, {"name": "ddim", "eta": 0.5}])
def test_the_ideal_denoiser_gives_the_datas_distribution(options):
    def ideal(x, timesteps, labels):
        share = SHARES[timesteps[0]].item()
        return (1 - share) ** 0.5 * (x - share**0.5 * 2) / (share * 0.5**2 + 1 - share)

    found = Sampler.of(DiTConfig(**TINY), options).run(ideal, torch.zeros(100, dtype=torch.long), 0)
    assert (found.mean().item(), found.std().item()) == pytest.approx((2, 0.5), abs=0.03)


@settings(max_examples=30)
@given(st.integers(20, 3000), st.data())
def test_timesteps_fall_from_the_last(total, data):
    count = data.draw(st.integers(1, total))
    steps = Sampler(DiTConfig(num_diffusion_steps=total), num_inference_steps=count).timesteps()
    assert steps == sorted(set(steps), reverse=True)
    assert (len(steps), steps[0], steps[-1]) == (count, total - 1, 0 if count > 1 else total - 1)


def test_sampling_is_seeded_and_leaves_the_model_alone():
    process = {"sampler": {"num_inference_steps": 3}, "pipeline": {"custom_labels": [1, 3], "guidance_scale": 2}}
    model = stirred(reverse_process=process, dropout_rate=0.5)
    state, found = torch.get_rng_state(), model.sample(seed=1)
    assert torch.equal(found, model.sample([1, 3], seed=1, num_inference_steps=3, guidance_scale=2))
    assert not torch.equal(found, model.sample(seed=2))
    assert torch.equal(state, torch.get_rng_state())
    assert all(each.training for each in model.modules())


@pytest.mark.parametrize("path", ["disk", "copy"])
def test_a_streamed_model_samples_the_same(path):
    options = {"num_inference_steps": 3, "guidance_scale": 2.0}

    class Sampling(L.LightningModule):
        def configure_model(self):
            self.dit = stirred(use_conv_patchified_embedding=True)

        def predict_step(self, labels):
            if path == "disk":
                return self.dit.sample(labels, **options)
            with UnsentGuard(self):
                return self.dit.sample(labels, **options)

    [found] = make_trainer(path).predict(module := Sampling(), torch.utils.data.DataLoader([0, 2], batch_size=2))
    expected = stirred(use_conv_patchified_embedding=True).sample([0, 2], **options)
    assert torch.equal(found, expected)
    assert torch.equal(module.dit.sample([0, 2], **options), expected)


@pytest.mark.parametrize(
    ("keys", "options", "message"),
    [
        ({"norm_first": False}, {}, "norm_first must be true"),
        ({"num_diffusion_steps": 10}, {}, "Raise num_diffusion_steps"),
        ({"patch_size": [3, 3]}, {}, "latent_size=4 must be a multiple of patch_size=3"),
        ({"vae": {"latent_sise": [2, 2]}}, {}, "Did you mean 'latent_size'"),
        ({"label_dropout_rate": 0.0}, {"guidance_scale": 2}, "null class"),
        ({"reverse_process": {"sampler": {"thresholding": True}}}, {}, "'thresholding'"),
        ({}, {"eta": 1.0}, "no meaning for the sampler ddpm"),
        ({}, {"num_inference_steps": 1001}, "limit is 1000"),
        ({}, {"labels": [4]}, "id 4 in labels"),
        ({}, {"labels": None}, "Give a list"),
    ],
)
def test_bad_keys_and_options(keys, options, message):
    with pytest.raises(ValueError, match=message):
        tiny(**keys).sample(**{"labels": [0]} | options)


def test_bad_batches():
    batch = batch_of()
    for key, value in (
        ("timestep", batch["timestep"] + 1),
        ("label", batch["label"] + 1),
        ("input", batch["input"].mT),
    ):
        with pytest.raises(ValueError, match=key):
            tiny()(batch | {key: value})


def test_the_shipped_reverse_process_samples(shared):
    keys = yaml.safe_load((shared / "corpus/modelzoo-2.4" / LARGE).read_text())["trainer"]["init"]["model"]
    model = tiny(reverse_process=keys["reverse_process"], vae={"latent_size": [2, 2]})
    with pytest.warns(UserWarning, match="num_classes differs"):
        assert model.sample([1], name="ddim", num_inference_steps=2).shape == (1, 4, 2, 2)


@pytest.mark.parametrize("name", shipped(LARGE, HUGE))
def test_shipped_files(name, shared, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def shrink(model, loaders):
        model |= TINY | {"vae": model["vae"] | TINY["vae"]}
        for loader in loaders:
            for folder in (Path(each, loader["split"], "n01") for each in loader["data_dir"]):
                folder.mkdir(parents=True)
                for label, moments in enumerate(np.random.default_rng(0).normal(size=(3, 4, 4, 6))):
                    np.savez(folder / f"{label}.npz", vae_output=moments, label=label)

    check_shipped(shared, capsys, name, shrink)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "layers", "width", "millions"), [(LARGE, 24, 1024, 458), (HUGE, 30, 2048, 2282)])
def test_shipped_counts(name, layers, width, millions, shared, capsys):
    """The first is the paper's DiT-L/2."""
    assert main(["plan", str(shared / "corpus/modelzoo-2.4" / name), "--json"]) == 0
    [phase] = json.loads(capsys.readouterr().out)["phases"]
    square = width * width + width
    block = 10 * square + 8 * width * width + 5 * width
    embeddings = (16 + 1) * width + 256 * width + (256 + 1) * width + square + 1001 * width
    assert phase["parameters"] == layers * block + embeddings + 2 * square + 16 * width + 4
    assert round(phase["parameters"] / 1e6) == millions
