"""Harvested zeros against plain masking, which is written here from its definition."""

import copy
import functools
from pathlib import Path

import lightning as L
import pytest
import torch
import transformers
from harness import PATHS, make_trainer, stats
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy
from ranks import copy_of, on_ranks, rank, rank_trainer
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from lightning_wse import WSEPrecision, optim
from lightning_wse.callbacks import ComputeNorm, GlobalFlags, SparsityCallback
from lightning_wse.sparsity import _kernels

TOPK = {"sparsity": 0.75, "init_method": "topk"}
RIGL = TOPK | {"algorithm": "rigl", "update": {"freq": 2}}
SET = {"algorithm": "set", "sparsity": 0.8, "update": {"freq": 2}}
GMP = {"algorithm": "gmp", "sparsity": {"type": "linear", "init": 0.0, "slope": 0.12}, "update": {"start": 1}}
ADAMW = functools.partial(torch.optim.AdamW, lr=0.01)
close = functools.partial(torch.testing.assert_close, rtol=1e-4, atol=2e-5)


class Net(L.LightningModule):
    """A weight that is used twice, one kept transposed, and one that is no linear layer's."""

    def __init__(self, optimizer=ADAMW, width=24):
        super().__init__()
        self.first, self.twice = nn.Linear(width, width), nn.Linear(width, width, bias=False)
        self.turned, self.loose = transformers.Conv1D(16, width), nn.Parameter(torch.randn(16, 4))
        self.make_optimizer = optimizer

    def training_step(self, batch):
        x = self.twice(checkpoint(self.twice, self.first(batch).tanh(), use_reentrant=False).tanh())
        return (self.turned(x) @ self.loose - batch[:, :4]).square().mean()

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters())


def data(width=24, seed=0, size=8):
    return DataLoader(torch.randn(48, width, generator=torch.Generator().manual_seed(seed)), batch_size=size)


def fitted(path, config, build=Net, callbacks=(), make=make_trainer, loader=None, ckpt_path=None, **options):
    torch.manual_seed(0)
    trainer = make(path, callbacks=[*([SparsityCallback(config)] if config else []), *callbacks], **options)
    trainer.fit(module := build(), loader or data(), ckpt_path=ckpt_path)
    return module


def by_hand(optimizer):
    torch.manual_seed(0)
    module = Net(optimizer)
    stepper, weights = module.configure_optimizers(), [each for each in module.parameters() if each.dim() == 2]
    masks = [each.abs() >= each.abs().flatten().topk(each.numel() // 4).values[-1] for each in weights]
    for batch in [None, *data()]:
        if batch is not None:
            stepper.zero_grad()
            module.training_step(batch).backward()
            torch._foreach_mul_([each.grad for each in weights], masks)
            nn.utils.clip_grad_norm_(module.parameters(), 0.5)
            stepper.step()
        torch._foreach_mul_([each.data for each in weights], masks)
    return module.state_dict(), stepper.state_dict()["state"]


@pytest.mark.parametrize(
    ("path", "kernel", "optimizer"),
    [
        *((path, kernel, ADAMW) for path in ("plain", "host", "disk", "copy") for kernel in ("dense", "sparse")),
        ("disk", "auto", functools.partial(optim.AdamW, lr=0.01)),
        ("disk", "auto", functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9, fused=True)),
        ("copy", "auto", functools.partial(torch.optim.Adagrad, lr=0.01)),
        ("copy", "auto", functools.partial(optim.Lamb, lr=0.01)),
        ("disk", "sparse", functools.partial(torch.optim.Adafactor, lr=0.01)),
    ],
)
def test_the_weights_and_the_state_of_plain_masking(path, kernel, optimizer):
    ours = fitted(path, TOPK | {"kernel": kernel}, lambda: Net(optimizer), gradient_clip_val=0.5)
    close((ours.state_dict(), ours.trainer.optimizers[0].state_dict()["state"]), by_hand(optimizer))


@pytest.mark.parametrize("config", [RIGL, SET, GMP])
def test_changing_masks_are_bit_identical_when_streamed(config):
    ours, plain = (fitted(path, config, max_epochs=2, accumulate_grad_batches=2) for path in ("disk", "plain"))
    torch.testing.assert_close(ours.state_dict(), plain.state_dict(), rtol=0, atol=0)
    close(fitted("copy", config, max_epochs=2, loader=data(size=16)).state_dict(), plain.state_dict())


def test_with_loss_scaling_micro_batches_and_norms():
    def run(path):
        callbacks = [GlobalFlags({"csx.performance.micro_batch_size": 3}), ComputeNorm()]
        module = fitted(path, RIGL, callbacks=callbacks, plugins=WSEPrecision(), gradient_clip_val=0.01)
        return module.state_dict(), module.trainer.callback_metrics

    close(run("disk"), run("plain"))


class Watched(Net):
    def __init__(self):
        super().__init__()
        self.seen = []
        self.first.weight.register_hook(lambda gradient: self.seen.append(gradient.clone()))

    def on_before_optimizer_step(self, optimizer):
        gradient = self.first.weight.grad
        self.seen += [gradient.abs().sum(0), copy.deepcopy(gradient), gradient.norm(1)]
        gradient[:5] = 0
        gradient.data.clamp_(-0.01, 0.01)
        self.seen.append(torch.from_numpy(gradient.numpy().copy()))
        self.twice.weight.grad = 2 * self.twice.weight.grad
        self.loose.grad.mul_(3).clamp_(max=0.01)
        self.turned.weight.grad.data = self.turned.weight.grad.data.sign()
        self.turned.weight.data.add_(0.01)


@pytest.mark.parametrize("path", ["host", "disk", "copy"])
def test_hooks_read_and_edit_gradients_of_the_true_shape(path):
    ours, plain = (fitted(each, RIGL, Watched) for each in (path, "plain"))
    close((ours.seen, ours.state_dict()), (plain.seen, plain.state_dict()))
    assert ours.seen[0].count_nonzero() == 24 * 24 // 4


def test_memoryx_and_the_link_carry_only_live_entries():
    class Held(L.Callback):
        def on_before_optimizer_step(self, trainer, module, optimizer):
            self.bytes = stats(module)["memoryx_bytes"]

    def run(config):
        module = fitted(
            PATHS["copy"] | {"device_budget": "64MiB"},
            config,
            lambda: Net(width=512),
            [held := Held()],
            loader=data(512),
        )
        return held.bytes, stats(module)["streamed_in_bytes"] + stats(module)["streamed_out_bytes"]

    (held, sent), (dense_held, dense_sent) = run({"sparsity": 0.9, "kernel": "dense"}), run(None)
    assert held / dense_held == pytest.approx(0.35, abs=0.02)
    assert sent / dense_sent < 0.25


@pytest.mark.parametrize(("path", "config"), [("disk", RIGL), ("copy", SET), ("plain", SET), ("host", GMP)])
def test_resume_is_exact(path, config, tmp_path):
    options = {"max_epochs": 2, "accumulate_grad_batches": 2}
    saver = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1)
    whole = fitted(path, config, callbacks=[saver], enable_checkpointing=True, **options)
    resumed = fitted(path, config, ckpt_path=tmp_path / "step=3.ckpt", **options)
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)
    saved = torch.load(tmp_path / "step=3.ckpt")
    assert saved["optimizer_states"][0]["state"][1]["exp_avg"].shape == saved["sparsity_masks"]["first.weight"].shape
    Net.load_from_checkpoint(tmp_path / "step=3.ckpt")


def test_resume_inside_the_accumulation_of_an_update_step(tmp_path):
    class Saver(L.Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, index):
            if index == 2:
                trainer.save_checkpoint(tmp_path / "a.ckpt")

    whole = fitted("disk", RIGL, callbacks=[Saver()], accumulate_grad_batches=2)
    resumed = fitted("disk", RIGL, ckpt_path=tmp_path / "a.ckpt", accumulate_grad_batches=2)
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)


def test_a_resumed_run_keeps_its_kernels_and_refuses_masks_that_do_not_fit(tmp_path, monkeypatch):
    monkeypatch.setattr(_kernels, "choose", lambda *_: _kernels.Choice(True, False, True))
    whole = fitted("host", TOPK, max_epochs=2)
    fitted("host", TOPK).trainer.save_checkpoint(path := tmp_path / "a.ckpt")
    monkeypatch.undo()
    resumed = fitted("host", TOPK, ckpt_path=path, max_epochs=2)
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)
    resumed.trainer.save_checkpoint(path)
    assert torch.load(path)["sparsity"]["kernels"]["first.weight"] == [True, False, True, 0.25]
    saved = torch.load(path)
    saved["sparsity_masks"]["loose"] = torch.ones(3, dtype=torch.bool)
    torch.save(saved, path)
    with pytest.raises(ValueError, match=r"mask of loose .* shape \[3\]"):
        fitted("host", TOPK, ckpt_path=path)


def test_a_saved_mask_of_another_level_is_named():
    path = Path(__file__).parents[1] / "formats/v1/sparse.ckpt"
    with pytest.warns(UserWarning, match=r"4 saved masks are kept.* is 0\.8\d*, not 0\.5"):
        fitted("host", 0.5, ckpt_path=path, max_epochs=2)


@pytest.mark.parametrize("path", ["host", "copy"])
@pytest.mark.parametrize("flags", [(True, False, False), (False, True, True)])
def test_each_product_takes_its_own_kernel(path, flags, monkeypatch):
    monkeypatch.setattr(_kernels, "choose", lambda *_: _kernels.Choice(*flags))
    close(fitted(path, TOPK, gradient_clip_val=0.5).state_dict(), by_hand(ADAMW)[0])


def test_a_regrown_entry_starts_without_state_under_plain_masking_too():
    def build():
        return Net(functools.partial(torch.optim.Rprop, lr=0.01))

    ours, plain = (fitted(path, SET, build).trainer.optimizers[0].state_dict()["state"] for path in ("host", "plain"))
    torch.testing.assert_close(ours, plain, rtol=0, atol=0)


def test_a_measured_choice_gives_the_dense_kernels_results():
    options = {
        "build": lambda: Net(functools.partial(torch.optim.SGD, lr=0.1), 512),
        "loader": data(512),
        "max_steps": 2,
    }
    close(*(fitted("host", {"sparsity": 0.99, "kernel": each}, **options).state_dict() for each in ("auto", "dense")))


class Sharded(Net):
    def configure_model(self):
        fully_shard(self, mesh=self.device_mesh["data_parallel"])

    def forward(self, batch):
        return super().training_step(batch)

    def training_step(self, batch):
        return self(batch)


def on_two(path):
    found = []
    for config in (RIGL, SET):
        options = {"strategy": ModelParallelStrategy(2, 1), "build": Sharded} if path == "sharded" else {}
        options |= {"make": rank_trainer, "use_distributed_sampler": False, "accumulate_grad_batches": 2}
        halves = DataLoader(data().dataset[rank() :: 2], batch_size=4)
        state = fitted(
            "plain" if path == "sharded" else path, config, loader=halves, max_epochs=2, **options
        ).state_dict()
        found.append(copy_of({key: getattr(each, "full_tensor", each.clone)() for key, each in state.items()}))
    return found


@pytest.mark.slow_after_first
@pytest.mark.parametrize("path", ["plain", "disk", "copy", "sharded"])
def test_two_ranks_agree_with_each_other_and_with_one(path):
    first, second = on_ranks(on_two, path)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    close(first, [fitted("plain", each, max_epochs=2, accumulate_grad_batches=2).state_dict() for each in (RIGL, SET)])


def test_a_checkpoint_of_format_version_1_resumes():
    path = Path(__file__).parents[1] / "formats/v1/sparse.ckpt"
    resumed = fitted("disk", SET, ckpt_path=path, max_epochs=2)
    close(resumed.state_dict(), fitted("plain", SET, max_epochs=2).state_dict())
