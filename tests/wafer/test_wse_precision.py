"""The emulated products, alone and in both trainers."""

import copy

import lightning as L
import pytest
import torch
import torch.nn.functional as F
import transformers
from harness import Task, assert_same, batches, make_trainer, train
from torch import nn
from torch.utils.checkpoint import checkpoint

import lightning_wse
from lightning_wse import WSEPrecision
from lightning_wse.callbacks import MixedPrecision, TrainingLoop, WeightCompression
from lightning_wse.wafer import _products
from lightning_wse.wafer._formats import COMPRESSIONS, FORMATS, compress

cb = FORMATS["cbfloat16"].round


def bf(tensor):
    return tensor.detach().bfloat16().float()


def randn(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape))).requires_grad_()


def results(function, *inputs, context=torch.enable_grad, change=torch.clone):
    inputs = [change(each).detach().requires_grad_() for each in inputs]
    with context():
        output = function(*inputs)
        return output, *torch.autograd.grad(output, inputs, change(randn(*output.shape).to(output)))


PRODUCTS = {
    "linear": (F.linear, (2, 5, 24), (7, 24)),
    "einsum": (lambda a, b: torch.einsum("bij,bkj->bik", a, b), (2, 5, 24), (2, 7, 24)),
    "convolution": (F.conv1d, (2, 3, 20), (4, 3, 5)),
    "attention": (F.scaled_dot_product_attention, (2, 2, 5, 8), (2, 2, 7, 8), (2, 2, 7, 8)),
}


@pytest.mark.parametrize("level", [0, 1, 2])
@pytest.mark.parametrize("name", PRODUCTS)
def test_operands_and_gradients_are_rounded(name, level):
    function, *shapes = PRODUCTS[name]
    inputs = [randn(*shape) for shape in shapes]
    context = WSEPrecision("bfloat16", precision_opt_level=level).forward_context
    ours = results(function, *inputs, context=context)
    expected = results(function, *inputs, change=torch.clone if level == 0 and name in ("einsum", "attention") else bf)
    compared = 1 if (name, level) == ("attention", 2) else None  # Its backward reads the rounded result.
    torch.testing.assert_close(ours[:compared], [*map(bf, expected)][:compared] if level == 2 else expected)
    with torch.inference_mode(), context():
        assert torch.equal(function(*inputs), ours[0])


def test_a_large_weight_is_rounded_in_tiles(monkeypatch):
    monkeypatch.setattr(_products, "_TILE", 400)
    x, weight, bias = randn(9, 24), randn(13, 24), randn(13)
    ours = results(F.linear, x, weight, bias, context=WSEPrecision("bfloat16").forward_context)
    expected = results(F.linear, x, weight, change=bf)
    torch.testing.assert_close(ours[:3], (expected[0] + bias, *expected[1:]))


def test_an_edited_operand_is_rounded_again():
    x, weight = randn(3, 8).detach(), randn(4, 8).detach()
    with WSEPrecision().forward_context():
        assert torch.equal(2 * F.linear(x, weight), F.linear(x.mul_(2), weight))


def test_transformers_rotary_angles_stay_in_float32():
    rope = transformers.models.llama.modeling_llama.LlamaRotaryEmbedding(transformers.LlamaConfig())
    inputs = torch.zeros(1), torch.arange(4000, 4003)[None]
    with WSEPrecision().forward_context():
        ours = rope(*inputs)
    torch.testing.assert_close(ours, rope(*inputs))


@pytest.mark.parametrize("recomputes", [False, True])
def test_each_layer_has_its_level_in_both_passes(recomputes):
    model = nn.Sequential(nn.Linear(8, 8, bias=False), nn.Sequential(nn.Linear(8, 8, bias=False)))
    first, second = model.parameters()
    plugin = WSEPrecision("bfloat16", precision_opt_level={"1": None})
    plugin.connect(model, [], [])
    x, gradient = randn(5, 8), randn(5, 8) + 1
    with plugin.forward_context():
        output = checkpoint(model, x, use_reentrant=False) if recomputes else model(x)
    with plugin.forward_context():
        output.backward(gradient)
    torch.testing.assert_close(second.grad, gradient.T @ (bf(x) @ bf(first).T))
    torch.testing.assert_close(first.grad, bf(gradient @ second).T @ bf(x))


@pytest.mark.parametrize("name", PRODUCTS)
def test_widened_products_give_what_16_bit_ones_do(name, monkeypatch):
    monkeypatch.setattr(_products, "is_slow", lambda device, dtype: True)
    function, *shapes = PRODUCTS[name]
    inputs = [randn(*shape).bfloat16() for shape in shapes]
    ours = results(function, *inputs, context=_products.widening)
    torch.testing.assert_close(ours, results(function, *inputs), rtol=0.02, atol=0.02)


@pytest.mark.parametrize("path", ["disk", "copy"])
def test_streaming_changes_nothing(path):
    ours, plain = (train(each, plugins=WSEPrecision(), gradient_clip_val=1.0) for each in (path, "plain"))
    assert_same(ours, plain, exact=path == "disk")
    whole = train("plain", gradient_clip_val=1.0)
    assert plain.losses != whole.losses
    assert plain.losses[0] == pytest.approx(whole.losses[0], rel=1e-3)


class Spiking(Task):
    def training_step(self, tokens):
        return super().training_step(tokens) * (1e30 if self.global_step == 2 else 1)


@pytest.mark.parametrize("factor", ["dynamic", 1024.0])
def test_an_overflow_skips_its_step_and_the_scale_is_checkpointed(factor, tmp_path):
    def plugin():
        options = {"initial_loss_scale": 1024.0, "steps_per_increase": 5} if factor == "dynamic" else {}
        return WSEPrecision(loss_scaling_factor=factor, **options)

    before, after = (train("disk", Spiking, plugins=plugin(), max_steps=steps) for steps in (2, 3))
    torch.testing.assert_close(after.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert after.trainer.scaler.get_scale() == (512 if factor == "dynamic" else 1024)
    train("disk", Spiking, plugins=plugin()).trainer.save_checkpoint(tmp_path / "a.ckpt")
    resumed, whole = Spiking(), train("plain", Spiking, plugins=plugin(), max_epochs=2)
    make_trainer("disk", plugins=plugin(), max_epochs=2).fit(resumed, batches(), ckpt_path=tmp_path / "a.ckpt")
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)
    assert resumed.trainer.scaler.state_dict() == whole.trainer.scaler.state_dict()


@pytest.mark.parametrize("device", ["CSX", "CPU"])
def test_model_zoos_trainer_computes_as_the_plugin(device, tmp_path):
    plain = train("plain", plugins=WSEPrecision(precision_opt_level=2))
    trainer = lightning_wse.Trainer(
        device,
        model_dir=tmp_path,
        model=lambda: Task().model,
        optimizer=lambda model: torch.optim.AdamW(model.parameters(), lr=1e-3),
        precision=MixedPrecision(fp16_type="cbfloat16", loss_scaling_factor="dynamic", precision_opt_level=2),
        loop=TrainingLoop(num_steps=6),
        seed=0,
    )
    trainer.fit(batches())
    torch.testing.assert_close(trainer.model.state_dict(), plain.model.state_dict(), rtol=0, atol=0)


class Line(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(40, 3)

    def training_step(self, batch):
        return self.layer(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


@pytest.mark.parametrize("path", ["plain", "disk", "copy"])
def test_a_compressed_weight_is_read_in_8_bits_and_updated_in_full(path):
    module, batch = Line(), randn(4, 40).detach()
    twin, start = copy.deepcopy(module), module.layer.weight.detach().clone()
    twin.layer.weight.data = compress(start, COMPRESSIONS["mx8-e4m3"])
    twin.training_step(batch).backward()
    callback = WeightCompression({"format": "mx8-e4m3", "param_filter": "*.weight"})
    make_trainer(path, callbacks=[callback]).fit(module, torch.utils.data.DataLoader(batch, batch_size=4))
    torch.testing.assert_close(module.layer.weight, start - 0.1 * twin.layer.weight.grad)
    assert torch.equal(module.layer(batch), F.linear(batch, module.layer.weight, module.layer.bias))


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: WSEPrecision("half"), "fp16_type is 'half'"),
        (lambda: WSEPrecision(precision_opt_level=3), "0, 1 or 2.* has 3"),
        (lambda: WSEPrecision(loss_scaling_factor=8, min_loss_scale=2), "fixed at 8"),
        (lambda: WSEPrecision(min_loss_scale=4, max_loss_scale=2), "above max_loss_scale"),
        (lambda: train("plain", plugins=WSEPrecision(precision_opt_level={"x*": 0})), "matches no module"),
        (lambda: WeightCompression({"format": "int8", "param_filter": "*"}), "format is 'int8'"),
        (
            lambda: train("plain", callbacks=[WeightCompression({"format": "mx8-e4m3", "param_filter": "x"})]),
            "matches no parameter",
        ),
    ],
)
def test_a_mistake_is_named(make, expected):
    with pytest.raises(ValueError, match=expected):
        make()


@pytest.mark.cuda
def test_tensor_cores_lose_nothing():
    x, weight = randn(256, 512), randn(384, 512)
    ours = results(F.linear, x.cuda(), weight.cuda(), context=WSEPrecision().forward_context)
    expected = results(F.linear, x, weight, change=lambda each: cb(each.detach()))
    torch.testing.assert_close(ours, expected, check_device=False, rtol=1e-4, atol=1e-3)
