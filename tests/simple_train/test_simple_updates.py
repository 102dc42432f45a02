"""The fields that decide the loss and the update, against loops in plain PyTorch."""

import math

import lightning as L
import pytest
import torch
from harness import stats
from lightning.pytorch.plugins import MixedPrecision
from simple_runs import assert_equal, average_of, batch_of, config, holding, llama, run, samples
from torch.utils.data import DataLoader

from lightning_wse import optim
from lightning_wse.callbacks import Int8Linear, ScopedValidateFlags, SkipBadSteps, SparsityCallback, WeightEMA
from lightning_wse.models import LanguageModel, _head_loss
from lightning_wse.simple_train import AdamConfig, LionConfig, MuonConfig

GPT = llama(norm_type="layernorm", position_embedding_type="learned", rotary_dim=None, use_ffn_bias=True)
CONSTANT = {"warmup": 0, "lr_schedule": "constant"}


def by_hand(seen, optimizers_of, rates, max_norm=1.0, model=None):
    module = holding(seen.first, model)
    optimizers = optimizers_of(dict(module.named_parameters()))
    for rows, rate in zip(seen.batches, rates, strict=True):
        module.zero_grad()
        module(batch_of([samples()[row] for row in rows])).backward()
        if max_norm:
            torch.nn.utils.clip_grad_norm_(module.parameters(), max_norm)
        for optimizer in optimizers:
            for group in optimizer.param_groups if rate is not None else ():
                group["lr"] = rate
            optimizer.step()
    return module.state_dict()


def masked(named, decay):
    spared = {name for name in named if name.endswith("bias") or any(map(name.count, ("norm", "ln_f", "embeddings")))}
    return [
        {"params": [each for name, each in named.items() if name not in spared], "weight_decay": decay},
        {"params": [named[name] for name in spared], "weight_decay": 0},
    ]


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"weight_decay": 2.0, "beta1": 0.5, "beta2": 0.6, "epsilon": 1e-2, "max_grad_norm": 0.1},
        {"max_grad_norm": 0},
    ],
)
def test_adamw(fields):
    seen = run(model=GPT, **fields)
    given = {"weight_decay": 0.1, "beta1": 0.9, "beta2": 0.95, "epsilon": 1e-8, "max_grad_norm": 1.0} | fields

    def adamw(named):
        groups = masked(named, given["weight_decay"])
        return [torch.optim.AdamW(groups, betas=(given["beta1"], given["beta2"]), eps=given["epsilon"])]

    rates = [0.001 + 0.009 * (1 + math.cos(math.pi * step / 4)) / 2 for step in range(4)]
    torch.testing.assert_close(seen.weights[-1], by_hand(seen, adamw, rates, given["max_grad_norm"], GPT))


def test_the_run_follows_the_schedule():
    fields = {"warmup": 2, "rewarmup": 0.4, "decay": 2, "lr_schedule": "linear", "min_lr_ratio": 0.5, "cycle_length": 5}
    rates = run(num_train_steps=10, learning_rate=1e-2, **fields).rates
    assert rates == pytest.approx([each / 100 for each in (0, 0.5, 1, 1, 0.75, 0.5, 0.75, 1, 1, 0.75)])
    assert rates == [config(num_train_steps=10, **fields).learning_rate_at(step) for step in range(10)]


@pytest.mark.parametrize(
    ("given", "optimizers"),
    [
        (AdamConfig(**CONSTANT), lambda named: [torch.optim.AdamW(masked(named, 0.1), 6e-4, (0.9, 0.95))]),
        (LionConfig(learning_rate=0.01, **CONSTANT), lambda named: [optim.Lion(masked(named, 0.1), 0.01, (0.9, 0.95))]),
        (
            {
                "class_path": "torch.optim.SGD",
                "init_args": {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.3},
                **CONSTANT,
            },
            lambda named: [torch.optim.SGD(masked(named, 0.3), 0.1, 0.9)],
        ),
    ],
)
def test_optimizer_config(given, optimizers):
    seen = run(optimizer_config=given)
    torch.testing.assert_close(seen.weights[-1], by_hand(seen, optimizers, [None] * 4))


def test_muon_is_torchs_for_hidden_matrices_and_adamw_for_the_rest():
    seen = run(optimizer_config=MuonConfig(learning_rate=0.02, adam_lr=0.003, **CONSTANT), num_train_steps=2)

    def both(named):
        inner = [name for name, each in named.items() if ".layers." in name and each.dim() == 2]
        rest = [each for name, each in named.items() if name not in inner]
        muon = torch.optim.Muon([named[name] for name in inner], 0.02, weight_decay=0)
        return [muon, torch.optim.AdamW(rest, 0.003, (0.9, 0.95), weight_decay=0)]

    for name, theirs in by_hand(seen, both, [None] * 2).items():
        # torch orthogonalizes in bfloat16.
        assert (seen.weights[-1][name] - theirs).norm() < 0.1 * (theirs - seen.first[name]).norm(), name


def test_the_factors_of_mup_are_kept():
    model = llama(mup_base_hidden_size=4, mup_base_filter_size=6)
    groups = run(model=model, num_train_steps=1, **CONSTANT).trainer.optimizers[0].param_groups
    rates = {name: group["lr"] for group in groups for name in group["param_names"]}
    assert rates["model.transformer_decoder.layers.0.self_attn.proj_q_dense_layer.weight"] == pytest.approx(0.0025)
    assert rates["model.lm_head.weight"] == 0.01


@pytest.mark.parametrize("way", ["whole", "tiles", "rows"])
def test_z_loss(way, monkeypatch):
    if way != "whole":
        monkeypatch.setitem(_head_loss._MOST, "cpu", 100)
        monkeypatch.setitem(_head_loss._TILE, "cpu", (13, 17))
    model = llama(final_logit_softcapping=3.0, output_logits_scale=8.0)

    def build():
        module = model()
        if way == "rows":
            module.model.lm_head.forward = lambda x: x @ module.model.lm_head.weight.T
        return module

    descent = {"class_path": "SGD", "learning_rate": 1, "max_grad_norm": 0, **CONSTANT}
    val = DataLoader(samples(4))
    seen = run(model=build, val=val, z_loss_weight=0.1, num_train_steps=1, optimizer_config=descent)
    module, batch = holding(seen.first, model), batch_of(samples()[:4])
    logits, mask = module.model.logits(batch["input_ids"]), batch["attention_mask"]
    losses = torch.nn.functional.cross_entropy(logits.mT, batch["labels"], reduction="none")
    loss = ((losses + 0.1 * logits.logsumexp(-1) ** 2) * mask).sum() / mask.sum()
    loss.backward()
    assert seen.losses == [pytest.approx(loss.item())]
    for name, each in module.named_parameters():
        torch.testing.assert_close(seen.weights[0][name], each.detach() - each.grad)
    plain = holding(seen.weights[0], model)(batch_of(samples(4))).item()
    assert seen.trainer.callback_metrics["val_loss"] == pytest.approx(plain)


def test_the_average_is_validated_beside_the_weights_and_changes_no_training():
    options = {"model": llama(dropout_rate=0.2), "val": DataLoader(samples(4, seed=2)), "steps_per_eval": 2}
    seen, without = run(ema_beta=0.6, **options), run(**options)
    assert_equal(seen.weights, without.weights)
    assert seen.validations == without.validations
    metrics, batch = seen.trainer.callback_metrics, batch_of(samples(4, seed=2))
    for prefix, weights in {"": seen.weights[-1], "ema/": average_of(seen, 0.6)}.items():
        loss = holding(weights)(batch).item()
        assert (metrics[f"{prefix}val_loss"], metrics[f"{prefix}val_perplexity"]) == pytest.approx(
            (loss, math.exp(loss))
        )


class Planted(LanguageModel):
    def training_step(self, batch, index):
        loss = super().training_step(batch, index)
        return loss * {1: math.nan, 5: 50.0}.get(self.global_step, 1.0)


def planted():
    return Planted(**llama(hidden_size=64, filter_size=512, rotary_dim=16).keywords)


def skipped(seen):
    return next(each.skipped for each in seen.trainer.callbacks if isinstance(each, SkipBadSteps))


def test_a_nan_and_a_spike_change_neither_the_weights_nor_the_history():
    seen = run(model=planted, skip_bad_steps=8, num_train_steps=8, learning_rate=1e-3, warmup=0)
    assert skipped(seen) == [1, 5]
    moved = [
        not all(map(torch.equal, a.values(), b.values()))
        for a, b in zip([seen.first, *seen.weights], seen.weights, strict=False)
    ]
    assert moved == [step not in (1, 5) for step in range(8)]
    assert {int(state["step"]) for state in seen.trainer.optimizers[0].state.values()} == {6}
    assert seen.trainer.callback_metrics["skipped_steps"] == 2
    assert math.isnan(run(model=planted).losses[-1])


@pytest.mark.slow_after_first
@pytest.mark.parametrize("optimizer", ["adam", "muon"])
@pytest.mark.parametrize("path", ["disk", "copy", pytest.param("copy-from-disk", marks=pytest.mark.slow)])
def test_streaming_gives_the_plain_run_with_everything_on(path, optimizer):
    fields = {
        "skip_bad_steps": 8,
        "ema_beta": 0.5,
        "z_loss_weight": 0.01,
        "per_device_parallelism": 2,
        "int8": optimizer == "adam",
    }
    fields |= {
        "watch": {"watch_targets": ["grads", "params", "updates", "opt_state"], "interval": 2},
        "steps_per_eval": 2,
    }
    options = {
        "model": planted,
        "val": DataLoader(samples(3)),
        "optimizer_config": {"type": optimizer, "max_grad_norm": 0.1},
    }
    plain, streamed = (run(path=each, **options, **fields) for each in ("plain", path))
    # The copying path multiplies by these weights in tiles.
    (assert_equal if path == "disk" else torch.testing.assert_close)(streamed.weights, plain.weights)
    torch.testing.assert_close(streamed.trainer.callback_metrics, plain.trainer.callback_metrics)
    assert skipped(streamed) == [1]


def test_the_average_lives_in_memoryx():
    without, seen = (run(path="disk", model=planted, num_train_steps=1, **fields) for fields in ({}, {"ema_beta": 0.9}))
    weights = sum(each.nbytes for each in seen.module.parameters())
    assert stats(seen.module)["memoryx_bytes"] - stats(without.module)["memoryx_bytes"] >= weights


@pytest.mark.parametrize("extra", ["bf16-true", "sparse"])
def test_the_average_of_half_precision_or_sparse_weights(extra):
    options = {"trainer": {"precision": extra}} if extra != "sparse" else {"callbacks": [SparsityCallback(0.9)]}
    seen = run(path="disk", val=DataLoader(samples(4)), ema_beta=0.75, skip_bad_steps=True, **options)
    seen.first, *seen.weights = (
        {name: each.float() for name, each in weights.items()} for weights in (seen.first, *seen.weights)
    )
    expected = holding(average_of(seen, 0.75))(batch_of(samples(4))).item()
    assert seen.trainer.callback_metrics["ema/val_loss"] == pytest.approx(
        expected, rel=1e-5 if extra == "sparse" else 3e-3
    )


@pytest.mark.parametrize("algorithm", ["gmp", "rigl"])
def test_the_average_is_as_sparse_as_weights_whose_masks_move(algorithm):
    level = {"type": "linear", "init": 0.1, "slope": 0.1} if algorithm == "gmp" else 0.5
    sparsity = SparsityCallback({"algorithm": algorithm, "sparsity": level, "update": {"freq": 1}})
    seen = run(path="disk", model=planted, callbacks=[sparsity], ema_beta=0.9, skip_bad_steps=True)
    name = "model.transformer_decoder.layers.0.ffn.ffn.0.linear_layer.weight"
    average = next(each for each in seen.trainer.callbacks if isinstance(each, WeightEMA)).state_dict()["weights"][name]
    assert not (seen.first[name] == 0).equal(average == 0)
    assert (seen.weights[-1][name] == 0).equal(average == 0)


def test_the_averages_validation_is_split_like_the_other():
    sizes = []
    (module := llama()()).model.register_forward_pre_hook(lambda model, args: sizes.append(len(args[0]["labels"])))
    flags = ScopedValidateFlags({"csx.performance.micro_batch_size": 2})
    run(model=module, val=DataLoader(samples(4)), callbacks=[flags], ema_beta=0.5, num_train_steps=1)
    assert sizes == [4, 2, 2, 2, 2]


def test_loss_scaling_is_undone_before_clipping_and_skipping():
    def scaled():
        return {"plugins": MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=64))}

    seen = run(trainer=scaled(), skip_bad_steps=True, num_train_steps=1)
    [history] = (each.state_dict()["history"] for each in seen.trainer.callbacks if isinstance(each, SkipBadSteps))
    exact = run(num_train_steps=1)
    assert history == [
        pytest.approx([exact.losses[0], exact.trainer.callback_metrics["grad/norm/total"].item()], rel=0.01)
    ]
    with pytest.raises(ValueError, match="needs the unscaled gradients"):
        run(trainer=scaled(), optimizer_config={"class_path": "AdamW", "init_args": {"fused": True}})


def rounded(matrix):
    scales = matrix.abs().amax(1, keepdim=True) / 127
    return (matrix / scales).round().double() * scales


@pytest.mark.parametrize("shape", [(3, 5, 7), (24, 16, 8)])
def test_int8_products_are_those_of_the_rounded_operands(shape):
    rows, inputs, outputs = shape
    torch.manual_seed(0)
    layer, x, gradient = (
        torch.nn.Linear(inputs, outputs),
        torch.randn(rows, inputs, requires_grad=True),
        torch.randn(rows, outputs),
    )
    Int8Linear()._prepare_model(layer)
    with torch.profiler.profile() as trace:
        (result := layer(x)).backward(gradient)
    assert [each.name for each in trace.events()].count("aten::_int_mm") == 2
    torch.testing.assert_close(result, (rounded(x) @ rounded(layer.weight).T + layer.bias).float())
    torch.testing.assert_close(x.grad, (rounded(gradient) @ rounded(layer.weight.T).T).float())
    torch.testing.assert_close(layer.weight.grad, gradient.T @ x)
    assert layer(torch.zeros(2, inputs)).equal(layer.bias.expand(2, -1))
    assert layer(torch.full((1, inputs), math.nan)).isnan().all()


def test_int8_training_ends_near_float32():
    exact, coarse = (run(num_train_steps=30, int8=each).losses for each in (False, True))
    assert exact != coarse
    assert sum(coarse[-5:]) == pytest.approx(sum(exact[-5:]), rel=0.02)
    assert coarse[-1] < 0.8 * coarse[0]


def test_a_module_without_what_a_field_needs_is_refused():
    class Bare(L.LightningModule):
        def __init__(self, automatic=True):
            super().__init__()
            self.weight, self.automatic_optimization = torch.nn.Parameter(torch.ones(1)), automatic

        def training_step(self, batch):
            return self.weight.sum()

    for fields, message in [({"z_loss_weight": 1}, "holds no decoder"), ({"int8": True}, "has no linear layer")]:
        with pytest.raises(ValueError, match=message):
            run(model=Bare, **fields)
    with pytest.raises(ValueError, match="steps its own optimizers"):
        run(model=Bare(automatic=False))
    with pytest.raises(ValueError, match="`optimizer` and `lr_scheduler` would be ignored"):
        run(model=llama(optimizer=torch.optim.SGD))
