"""Replicas end with the weights that DDP gives, on every rank."""

import copy

import lightning as L
import pytest
import torch
import torch.distributed as dist
import torchmetrics
from harness import PATHS, EvaluatedTask, Task, batches
from lightning.pytorch.callbacks import EMAWeightAveraging
from lightning.pytorch.plugins import MixedPrecision
from ranks import copy_of, on_ranks, rank, rank_trainer
from torch import nn, optim
from torch.utils.checkpoint import checkpoint
from zoo import MLP, MODELS, VOCABULARY

CLIPPED = {"gradient_clip_val": 0.5, "accumulate_grad_batches": 2}


def fit(path, build, validates=False, **options):
    trainer = rank_trainer(path, max_epochs=2, **options)
    torch.manual_seed(rank())  # The first rank's weights have to win.
    with trainer.init_module():
        module = build()
    torch.manual_seed(0)
    trainer.fit(module, batches(12), batches(2) if validates else None)
    return module


def outcome(module):
    states = [each.state_dict()["state"] for each in module.trainer.optimizers]
    states = [{index: copy_of(state) for index, state in each.items()} for each in states]
    return copy_of(module.state_dict()), states, module.losses, copy_of(module.trainer.callback_metrics)


def compare(cases, name, paths, exact=True):
    build, options = globals()[cases][name]
    plain = outcome(fit("plain", build, **options()))
    tolerance = {"rtol": 0, "atol": 0} if exact else {"rtol": 1e-4, "atol": 2e-5}
    for path in paths:
        torch.testing.assert_close(
            outcome(fit(path, build, **options())), plain, **tolerance, msg=lambda text, path=path: f"{path}: {text}"
        )


def sgd(module):
    return optim.SGD(module.parameters(), lr=0.05, momentum=0.9)


class Experts(nn.Module):
    """Each rank uses other experts from step to step, and the last expert gets no tokens at all."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, 32)
        self.experts = nn.ModuleList(nn.Linear(32, 32) for _ in range(5))

    def forward(self, tokens):
        return self.experts[int(tokens[0, 0]) % 4](self.embedding(tokens)).square().mean()


class Normed(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Embedding(VOCABULARY, 8), nn.Flatten(0, 1), nn.BatchNorm1d(8), nn.Linear(8, 8))

    def forward(self, tokens):
        return self.layers(tokens).square().mean()


class Measured(EvaluatedTask):
    def __init__(self):
        super().__init__(Normed)
        self.mean = torchmetrics.MeanMetric()

    def validation_step(self, tokens):
        self.mean(loss := self(tokens))
        self.log("metric", self.mean)
        self.log("synced", loss, sync_dist=True)
        self.log("gathered", self.all_gather(loss).max())


class Alternating(Task):
    def __init__(self):
        super().__init__(MLP, lambda module: [optim.Adam(part, lr=1e-3) for part in module.halves()])
        self.automatic_optimization = False

    def halves(self):
        return [list(self.parameters())[start::2] for start in (0, 1)]

    def training_step(self, tokens, index):
        optimizer = self.optimizers()[index // 2 % 2]
        with optimizer.toggle_model(sync_grad=index % 2 == 1):
            self.manual_backward(super().training_step(tokens))
        if index % 2:
            self.clip_gradients(optimizer, 0.5, "norm")
            optimizer.step()
            optimizer.zero_grad()


class Drifting(Task):
    """Local SGD: most steps follow each rank's own gradient, and then the weights are averaged."""

    def __init__(self):
        super().__init__(MLP, sgd)
        self.automatic_optimization = False

    def training_step(self, tokens, index):
        loss = super().training_step(tokens)
        self.manual_backward(loss) if index % 3 == 0 else loss.backward()
        self.optimizers().step()
        self.zero_grad(set_to_none=False)
        if index % 3 == 2:
            for parameter in self.parameters():
                parameter.data.copy_(self.all_gather(parameter.data).mean(0))


class Unfreezing(L.Callback):
    def setup(self, trainer, module, stage):
        self.late = list(module.parameters())[:3]
        module.make_optimizer = lambda module: optim.AdamW(list(module.parameters())[3:])

    def on_train_epoch_start(self, trainer, module):
        if trainer.current_epoch == 1:
            trainer.optimizers[0].add_param_group({"params": self.late})


class Subclassed(optim.AdamW):
    pass


def with_optimizer(make):
    return lambda: Task(MLP, lambda module: make([each for each in module.parameters() if each.dim() == 2]))


JOBS = {
    "tied": (lambda: Task(MODELS["gpt2"]), lambda: CLIPPED),
    "experts": (lambda: Task(Experts), lambda: CLIPPED),
    "experts-sgd": (lambda: Task(Experts, sgd), lambda: CLIPPED),
    "mlp-sgd": (lambda: Task(MLP, sgd), lambda: CLIPPED),
    "buffers-and-metrics": (Measured, lambda: {"validates": True, "val_check_interval": 3, **CLIPPED}),
    "local-steps": (Drifting, dict),
    "added-group": (Task, lambda: {"callbacks": Unfreezing()}),
    "manual": (Alternating, dict),
    "sparse": (lambda: Task(MODELS["sparse-gradients"], lambda module: optim.SGD(module.parameters(), lr=0.1)), dict),
    "adafactor": (with_optimizer(optim.Adafactor), lambda: CLIPPED),
    "adagrad": (with_optimizer(optim.Adagrad), lambda: CLIPPED),
    "whole-step": (with_optimizer(Subclassed), lambda: CLIPPED),
    "loss-scaling": (Task, lambda: {"plugins": MixedPrecision("16-mixed", "cpu"), **CLIPPED}),
    "averaging": (Measured, lambda: {"validates": True, "callbacks": EMAWeightAveraging(decay=0.9)}),
}


@pytest.mark.parametrize("job", sorted(JOBS.keys() - {"experts", "experts-sgd", "mlp-sgd", "tied"}))
@pytest.mark.slow_after_first
def test_two_ranks_match_ddp_bit_for_bit(job):
    on_ranks(compare, "JOBS", job, ["host", "copy-from-disk"])


@pytest.mark.slow
def test_scenario_05_one_norm_is_taken_after_accumulating_and_averaging():
    on_ranks(compare, "JOBS", "tied", list(PATHS))


def test_scenario_10_ranks_use_different_experts_and_one_gets_no_tokens():
    on_ranks(compare, "JOBS", "experts", list(PATHS))


@pytest.mark.parametrize(("job", "ranks", "nodes"), [("experts-sgd", 3, 1), ("mlp-sgd", 3, 1), ("mlp-sgd", 4, 2)])
@pytest.mark.slow_after_first
def test_more_ranks_match_ddp(job, ranks, nodes):
    # A sum of three terms depends on their order.
    on_ranks(compare, "JOBS", job, ["host", "disk"], False, ranks=ranks, nodes=nodes)


def edit(hook, change, when=lambda module: True):
    def run(self, *args):
        if when(self):
            with torch.no_grad():
                for parameter in self.parameters():
                    change(self, parameter)

    return lambda: type("Edited", (Task,), {hook: run})(), lambda: CLIPPED


def through_numpy(module, parameter):
    parameter.detach().numpy()[...] *= 0.99


def through_kept_array(module, parameter):
    arrays = vars(module).setdefault("arrays", {})
    if id(parameter) not in arrays:
        arrays[id(parameter)] = parameter.detach().numpy()
    arrays[id(parameter)] *= 0.99


def swap_out_and_back(module, parameter):
    kept, parameter.data = parameter.data, torch.zeros_like(parameter)
    kept.mul_(0.99)
    parameter.data = kept


def halve_momentum(module, parameter):
    if state := module.trainer.optimizers[0].state.get(parameter):
        state["exp_avg"].mul_(0.5)


def forget_state(module, parameter):
    module.trainer.optimizers[0].state.pop(parameter, None)


def reload(module, parameter):
    if parameter is next(module.parameters()):
        for owner in (module, module.trainer.optimizers[0]):
            owner.load_state_dict(copy.deepcopy(owner.state_dict()))


class EditedInForward(Task):
    def training_step(self, tokens):
        self.shrink(list(self.parameters()))
        return super().training_step(tokens)

    @staticmethod
    @torch.no_grad()
    def shrink(parameters):
        for parameter in parameters:
            parameter.mul_(0.99)


class ClippedInBackward(Task):
    def backward(self, loss):
        loss.backward()
        nn.utils.clip_grad_norm_(self.parameters(), 0.01)


class Aliased(Task):
    def on_train_epoch_end(self):
        first, second, third = (self.model[index].weight for index in (1, 4, 7))
        first.data, third.data = third.data, first.data
        second.data = third.data
        self.model[1].bias.data = self.model[7].bias.data


def odd_steps(module):
    return module.global_step % 2


HOOKS = {
    "weights": edit("on_train_batch_end", lambda module, weight: weight.mul_(0.99)),
    "weights-now-and-then": edit("on_train_batch_end", lambda module, weight: weight.data[0].add_(0.01), odd_steps),
    "weights-before-the-step": edit("on_before_optimizer_step", lambda module, weight: weight.sub_(weight.grad / 8)),
    "weights-in-forward": (EditedInForward, lambda: CLIPPED),
    "weights-on-one-rank": edit("on_train_epoch_end", lambda module, weight: weight.mul_(0.9), lambda _: rank() == 1),
    "weights-by-collective": edit("on_train_epoch_end", lambda module, weight: dist.all_reduce(weight)),
    "weights-replaced": edit("on_train_batch_end", lambda module, weight: setattr(weight, "data", weight * 0.99)),
    "weights-swapped": edit("on_train_batch_end", swap_out_and_back),
    "numpy": edit("on_train_batch_end", through_numpy),
    "numpy-kept": edit("on_train_batch_end", through_kept_array),
    "gradients": edit("on_before_optimizer_step", lambda module, weight: weight.grad.add_(0.01)),
    "local-gradients": edit("on_after_backward", lambda module, weight: weight.grad.clamp_(-1e-3, 1e-3)),
    "gradients-in-backward": (ClippedInBackward, dict),
    "weights-aliased": (Aliased, lambda: {"limit_train_batches": 2}),
    "state": edit("on_train_batch_end", halve_momentum),
    "state-dropped": edit("on_train_epoch_start", forget_state),
    "reloaded": edit("on_train_batch_end", reload, odd_steps),
    "after-the-run": edit("on_fit_end", lambda module, weight: weight.mul_(0.5)),
}


@pytest.mark.parametrize("hook", HOOKS)
@pytest.mark.slow_after_first
def test_a_hook_that_every_rank_runs_takes_effect_once(hook):
    on_ranks(compare, "HOOKS", hook, ["disk", "copy"])


class Reentrant(nn.Module):
    """The gradient of ``shared`` arrives in several parts."""

    def __init__(self, checkpoints):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, 1500)
        self.shared = nn.ModuleList(nn.Linear(1500, 1500) for _ in range(2))
        self.checkpoints = checkpoints

    def forward(self, tokens):
        hidden = self.embedding(tokens[:, :2])
        for layer in [*self.shared] * 2:
            hidden = checkpoint(layer, hidden, use_reentrant=True) if self.checkpoints else layer(hidden)
        return hidden.square().mean()


def reentrant():
    plain = fit("plain", lambda: Task(lambda: Reentrant(False), sgd), max_steps=2)
    for path in ({"memoryx": "host"}, {"transfer": "copy"}):
        streamed = fit(path, lambda: Task(lambda: Reentrant(True), sgd), max_steps=2)
        torch.testing.assert_close(streamed.state_dict(), plain.state_dict())


def test_a_gradient_that_grows_after_it_was_sent_is_averaged_whole():
    on_ranks(reentrant)


class Validated(Task):
    def validation_step(self, tokens):
        self(tokens)


def unequal_shards():
    results = []
    for path in ("plain", "host"):
        torch.manual_seed(0)
        module = Validated()
        trainer = rank_trainer(path, max_epochs=-1, max_steps=9, use_distributed_sampler=False)
        trainer.fit(module, batches(3 + 2 * rank()), batches(2))
        results.append(module.state_dict())
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_epochs_may_end_at_other_steps_on_each_rank():
    on_ranks(unequal_shards)


def again(path):
    module = fit(path, EvaluatedTask, limit_train_batches=2)
    scores = module.trainer.test(module, batches(2), verbose=False)
    rank_trainer(path).fit(module, batches(4))
    return copy_of(module.state_dict()), scores


def repeated():
    plain = again("plain")
    for path in ("host", "disk"):
        torch.testing.assert_close(again(path), plain, rtol=0, atol=0)


def test_fit_then_test_then_fit_again():
    on_ranks(repeated)
