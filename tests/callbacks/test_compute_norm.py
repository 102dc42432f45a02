import functools

import lightning as L
import pytest
import torch
from harness import PATHS, Task, assert_same, batches, stats
from lightning.pytorch.plugins import MixedPrecision
from probing import Memory, Stack, logged, norm, stack_task
from ranks import on_ranks, rank_trainer
from zoo import SparseGradients

from lightning_wse.callbacks import Callback, ComputeNorm
from lightning_wse.callbacks._norms import clip_grad_norm, expect_clipping
from lightning_wse.streaming import _norms, _pager, _pieces


class Expected(L.Callback):
    """Reads every tensor, with plain torch."""

    def __init__(self):
        self.steps = {}

    def on_before_backward(self, trainer, module, loss):
        weights = norm(each for each in module.parameters() if each.requires_grad)
        self.steps[trainer.global_step + 1] = {"model_wise_params_norm": weights}

    def on_before_optimizer_step(self, trainer, module, optimizer):
        gradients = {name: each.grad for name, each in module.named_parameters() if each.grad is not None}
        tags = self.steps[trainer.global_step + 1]
        tags["model_wise_grad_norm"] = norm(gradients.values())
        for index in range(len(getattr(module.model, "layers", ()))):
            own = [each for name, each in gradients.items() if f"layers.{index}." in name]
            tags[f"per_layer_grad_norm/layer_{index}"] = norm(own)


def expected(before=(), after=(), **options):
    reader = Expected()
    return logged("plain", [*before, reader, *after], **options)[0], reader.steps


def assert_norms(memory, steps):
    torch.testing.assert_close(memory.having("norm"), steps, rtol=2e-7, atol=0)


def scaling():
    return {"plugins": [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 512.0))]}


@pytest.fixture
def all_oversize(monkeypatch):
    """Small weights then go the way of those that are far larger than the budget."""
    monkeypatch.setattr(_pager, "_SWEEP_ABOVE", 512 * 1024)
    monkeypatch.setattr(_pieces, "PIECE", 192 * 1024)
    return lambda: Task(functools.partial(Stack, 600, unused=False))


@pytest.fixture
def reread(monkeypatch):
    """The sizes of what was read for its norm alone. On the copying path no statistic counts that."""
    sizes, read = [], _norms.Norms._read

    def counting(self, storage, total, end):
        sizes.append(max(end - total.end, 0))
        return read(self, storage, total, end)

    monkeypatch.setattr(_norms.Norms, "_read", counting)
    return sizes


@pytest.mark.parametrize("path", ["plain", *PATHS])
def test_norms_are_those_of_torch_with_accumulation_and_clipping(path):
    options = {"count": 5, "accumulate_grad_batches": 2, "gradient_clip_val": 0.01}
    plain, steps = expected(**options)
    module, memory = logged(path, [ComputeNorm()], **options)
    assert list(steps) == [1, 2, 3]
    assert_norms(memory, steps)
    assert_same(module, plain)


@pytest.mark.parametrize(("path", "fused"), [("disk", False), ("copy", False), ("plain", True)])
def test_gradient_norms_are_unscaled(path, fused):
    def build(fused):
        return Task(Stack, lambda module: torch.optim.SGD(module.parameters(), lr=0.0, fused=fused))

    _, steps = expected(build=lambda: build(False), count=1, **scaling())
    _, memory = logged(path, [ComputeNorm()], lambda: build(fused), count=1, **scaling())
    assert_norms(memory, steps)


class Edits(L.Callback):
    """In every way that a version counter misses."""

    def on_before_optimizer_step(self, trainer, module, optimizer):
        first, second = (layer[0] for layer in module.model.layers)
        first.weight.grad.data[5:].mul_(3)
        first.bias.grad = first.bias.grad * 2
        second.weight.grad.numpy()[0] = 0.25
        torch._foreach_mul_([module.model.embedding.weight.grad], 0.5)
        second.weight.data[-1].add_(0.125)


class EditingTask(Task):
    def training_step(self, tokens):
        loss = super().training_step(tokens)
        self.model.layers[0][0].bias.data.add_(0.5)
        self.model.spare.weight.data.add_(1)
        return loss


@pytest.mark.parametrize("path", ["disk", "copy", "copy-from-disk"])
def test_edits_count_if_they_come_first(path):
    _, steps = expected([Edits()], [Edits()], build=lambda: EditingTask(Stack))
    _, memory = logged(path, [Edits(), ComputeNorm(), Edits()], lambda: EditingTask(Stack))
    assert_norms(memory, steps)


def test_sparse_gradients():
    def build():
        return Task(SparseGradients, lambda module: torch.optim.SGD(module.parameters(), lr=0.1))

    torch.testing.assert_close(logged("disk", [ComputeNorm()], build)[1].having("norm"), expected(build=build)[1])


@pytest.mark.parametrize("path", ["disk", "copy", "copy-from-disk"])
def test_nothing_more_is_streamed(path, reread):
    def build():
        return Task(functools.partial(Stack, unused=False))

    options = {"count": 4, "accumulate_grad_batches": 2}
    without, measured = (logged(path, callbacks, build, **options)[0] for callbacks in ([], [ComputeNorm()]))
    assert 0 < stats(measured)["streamed_in_bytes"] <= stats(without)["streamed_in_bytes"]
    assert reread
    # On the host tier autograd adds to a tied weight's gradient in RAM, and nothing is streamed.
    assert sum(reread) == (2 * measured.model.embedding.weight.nbytes if path == "copy" else 0)


@pytest.mark.parametrize("clip", [None, 0.01])
def test_weights_beyond_the_budget_are_measured_by_the_next_pass(all_oversize, reread, clip):
    options = {"build": all_oversize, "count": 2, "accumulate_grad_batches": 2, "gradient_clip_val": clip}
    plain, steps = expected(**options)
    module, memory = logged("disk", [ComputeNorm()], **options)
    assert_norms(memory, steps)
    assert_same(module, plain)
    # The streamed bytes vary by a whole pass between equal runs, so they cannot show this.
    assert reread
    assert sum(reread) == 0


def test_edits_of_weights_beyond_the_budget_that_come_later_do_not_count(all_oversize):
    def build():
        return Task(functools.partial(Stack, 600))

    _, memory = logged("disk", [ComputeNorm(), Edits()], build, count=1)
    assert_norms(memory, expected([], [Edits()], build=build, count=1)[1])


def test_only_steps_that_log_are_measured(monkeypatch):
    steps, measure = set(), _norms.sum_of_squares

    class Spy(L.Callback):
        def on_train_start(self, trainer, module):
            monkeypatch.setattr(_norms, "sum_of_squares", lambda each: steps.add(len(module.losses)) or measure(each))

    _, memory = logged("disk", [Spy(), ComputeNorm()], count=4, log_every_n_steps=4)
    assert list(memory.having("norm")) == [4]
    assert min(steps) == 3


class Clip(Callback):
    def __init__(self, max_norm):
        self.max_norm, self.norms = max_norm, []

    def on_before_backward(self, trainer, model, outputs):
        expect_clipping(trainer)

    def on_before_optimizer_step(self, trainer, model, optimizer):
        self.norms.append(clip_grad_norm(trainer, model.parameters(), self.max_norm))


@pytest.mark.parametrize("path", ["disk", "copy"])
@pytest.mark.parametrize("max_norm", [0.01, 1e3])
def test_clipping_is_that_of_torch_and_reads_nothing(path, max_norm, reread):
    plain, steps = expected(gradient_clip_val=max_norm)
    module, _ = logged(path, [clip := Clip(max_norm)])
    assert_same(module, plain, exact=False)
    torch.testing.assert_close(clip.norms, [tags["model_wise_grad_norm"] for tags in steps.values()])
    assert_same(module, logged("plain", [Clip(max_norm)])[0])
    assert sum(reread) == 0
    if max_norm > 1:
        assert stats(module)["streamed_in_bytes"] <= stats(logged(path, [])[0])["streamed_in_bytes"]


def _on_two_ranks():
    results = {}
    for path in ("plain", "disk", "copy"):
        memory, reader = Memory(), Expected()
        callbacks = [ComputeNorm(), reader] if path == "plain" else [ComputeNorm()]
        trainer = rank_trainer(path, logger=memory, callbacks=callbacks, log_every_n_steps=1, accumulate_grad_batches=2)
        torch.manual_seed(0)
        trainer.fit(stack_task(), batches(8))
        results[path] = memory.having("norm")
        results.setdefault("expected", reader.steps)
    return results


def test_two_ranks():
    first, second = on_ranks(_on_two_ranks)
    assert list(first["expected"]) == [1, 2]
    for path in ("plain", "disk", "copy"):
        torch.testing.assert_close(first[path], first["expected"])
        assert second[path] == {}
