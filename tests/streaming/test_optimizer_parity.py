"""Any optimizer takes the steps that it takes in the plain run."""

import functools

import pytest
import torch
from harness import PATHS, Task, assert_same, batches, on_disk, train
from torch import optim
from torch.utils._pytree import tree_leaves
from zoo import MLP, Matrices, SparseGradients

from lightning_wse.streaming._footprint import Footprint


class Normalized(optim.SGD):
    """Divides by the norm of all gradients, so it would go wrong a piece at a time."""

    @torch.no_grad()
    def step(self, closure):
        with torch.enable_grad():
            loss = closure()
        gradients = [weight.grad for group in self.param_groups for weight in group["params"]]
        torch._foreach_div_(gradients, torch.nn.utils.get_total_norm(gradients))
        super().step()
        return loss


class OldStyle(optim.Optimizer):
    """Replaces ``.data`` and its state with new tensors at every step."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01})

    def step(self, closure):
        loss = closure()
        for weight in self.param_groups[0]["params"]:
            self.state[weight]["mean"] = 0.9 * self.state[weight].get("mean", 0) + weight.grad.data
            weight.data = weight.data - self.param_groups[0]["lr"] * self.state[weight]["mean"].sign()
        return loss


OPTIMIZERS = {
    "adamw": optim.AdamW,
    "adamw-foreach": functools.partial(optim.AdamW, foreach=True),
    "adamw-fused": functools.partial(optim.AdamW, fused=True),
    "adam-amsgrad": functools.partial(optim.Adam, amsgrad=True, weight_decay=0.1, lr=torch.tensor(1e-3)),
    "sgd": functools.partial(optim.SGD, lr=0.1),
    "sgd-nesterov": functools.partial(optim.SGD, lr=0.1, momentum=0.9, nesterov=True),
    "sgd-fused": functools.partial(optim.SGD, lr=0.1, momentum=0.9, dampening=0.1, fused=True),
    "rmsprop": functools.partial(optim.RMSprop, lr=1e-3, momentum=0.5, centered=True),
    "adagrad": functools.partial(optim.Adagrad, lr_decay=0.1, initial_accumulator_value=0.1),
    "adadelta": optim.Adadelta,
    "adamax": optim.Adamax,
    "nadam": optim.NAdam,
    "radam": optim.RAdam,
    "asgd": functools.partial(optim.ASGD, t0=2),
    "rprop": optim.Rprop,
    "adafactor": optim.Adafactor,
    "muon": optim.Muon,
    "sparse-adam": optim.SparseAdam,
    "lbfgs": functools.partial(optim.LBFGS, lr=0.1, max_iter=3, history_size=3),
    "subclass": functools.partial(Normalized, lr=0.1, momentum=0.9),
    "old-style": OldStyle,
}


def run(path, name):
    model = {"muon": Matrices, "lbfgs": Matrices, "sparse-adam": SparseGradients}.get(name, MLP)
    return train(path, lambda: Task(model, lambda task: OPTIMIZERS[name](task.parameters())), data=batches(4))


@functools.cache
def plain(name):
    return run("plain", name)


def state(module):
    return module.trainer.optimizers[0].state_dict()["state"]


@pytest.mark.parametrize("path", ["host", "disk", "copy"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_weights_and_state_are_identical_to_the_plain_run(name, path):
    streamed = run(path, name)
    assert_same(streamed, plain(name))
    torch.testing.assert_close(state(streamed), state(plain(name)), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["adamw", "sgd-nesterov", "adagrad", "muon", "lbfgs", "subclass", "old-style"])
def test_optimizer_state_lives_in_memoryx(name, tmp_path):
    arrays = tree_leaves(state(run(PATHS["disk"] | {"memoryx_dir": tmp_path}, name)))
    arrays = [value for value in arrays if isinstance(value, torch.Tensor) and value.dim()]
    assert arrays
    assert on_disk(arrays, tmp_path)


@pytest.mark.parametrize("name", sorted(OPTIMIZERS.keys() - {"old-style"}))
def test_the_estimate_of_optimizer_state_is_what_torch_allocates(name):
    module = plain(name)
    real = sum(each.nbytes for each in tree_leaves(state(module)) if isinstance(each, torch.Tensor) and each.dim())
    assert Footprint.of(module.parameters(), module.trainer.optimizers).optimizer_state == real


def grouped(task):
    matrices = [weight for weight in task.parameters() if weight.dim() == 2]
    others = [weight for weight in task.parameters() if weight.dim() != 2]
    groups = [{"params": matrices, "weight_decay": 0.3}, {"params": []}, {"params": others, "betas": (0.5, 0.6)}]
    optimizer = optim.AdamW(groups)
    schedule = optim.lr_scheduler.OneCycleLR(optimizer, [0.01, 0.1, 0.003], total_steps=7)
    return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


@pytest.mark.filterwarnings("error:.*lr_scheduler.step.*", "error:.*has been overridden.*")
@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("algorithm", ["norm", "value"])
def test_scenario_02_my_own_optimizer_groups_and_scheduler_with_accumulation_and_clipping(algorithm, path):
    options = {"gradient_clip_algorithm": algorithm, "gradient_clip_val": 0.005, "accumulate_grad_batches": 4}
    streamed, expected = (train(each, lambda: Task(MLP, grouped), max_epochs=2, **options) for each in (path, "plain"))
    assert_same(streamed, expected)


@pytest.mark.parametrize("path", ["host", "disk"])
def test_weights_of_several_megabytes_are_updated_in_slices_with_the_same_result(path):
    def build():
        return Task(lambda: MLP(hidden=1201, depth=1))

    assert_same(train({"memoryx": path}, build, data=batches(3)), train("plain", build, data=batches(3)))


def test_step_hooks_run_once_a_step_and_see_the_whole_optimizer():
    calls = []

    def hooked(task):
        optimizer = optim.Adam(task.parameters())
        for register in (optimizer.register_step_pre_hook, optimizer.register_step_post_hook):
            register(lambda optimizer, *_: calls.append(len(optimizer.param_groups[0]["params"])))
        return optimizer

    module = train("disk", lambda: Task(MLP, hooked))
    assert calls == [len(list(module.parameters()))] * 12
    assert "step" not in vars(module.trainer.optimizers[0])


class Alternating(Task):
    def __init__(self):
        super().__init__(Matrices)
        self.automatic_optimization = False

    def training_step(self, tokens):
        first, second = self.optimizers()
        with self.toggled_optimizer(first):
            first.zero_grad()
            self.manual_backward(self(tokens))
            self.clip_gradients(first, 0.01, "norm")
            first.step()

        def closure():
            second.zero_grad(set_to_none=False)
            loss = self(tokens)
            self.manual_backward(loss)
            self.losses.append(self.model.down.weight.grad.norm().item())
            return loss

        second.optimizer.step(closure)

    def configure_optimizers(self):
        return optim.Adam(self.model.up.parameters()), optim.RMSprop(self.model.down.parameters(), lr=1e-3)


@pytest.mark.parametrize("path", PATHS)
def test_manual_optimization_with_two_optimizers(path):
    assert_same(train(path, Alternating, guarded=path.startswith("copy")), train("plain", Alternating))
