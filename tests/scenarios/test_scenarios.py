"""What people who train models too large for their device expect. The other scenarios are beside their subjects."""

import copy

import lightning as L
import pytest
import torch
from harness import PATHS, Task, batches, on_disk, run_python, train
from lightning.pytorch.utilities import grad_norm
from parity import each_path, matches_plain, sgd
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import get_total_norm
from zoo import MLP, WIDTH, Matrices, error, features


@pytest.mark.slow
def test_scenario_01_it_trains_with_no_compiler_and_builds_nothing(tmp_path):
    report = run_python(f"""
        import os
        os.environ.update(dict.fromkeys(["PATH", "HOME", "TMPDIR", "XDG_CACHE_HOME"], {str(tmp_path)!r}))
        for name in ("CC", "CXX", "CUDA_HOME"):
            os.environ.pop(name, None)
        import h5py, lightning.pytorch  # h5py's import has `platform` run `uname`.
        started = []
        events = {{"subprocess.Popen", "os.system", "os.exec", "os.posix_spawn"}}
        sys.addaudithook(lambda event, details: event in events and started.append(str(details[:2])))
        from harness import *
        plain = train("plain", data=batches(2))
        for path in ("host", "copy-from-disk"):
            assert_same(train(path, data=batches(2)), plain)
        print(json.dumps({{"programs": started, "slow imports": list(sys.modules.keys() & {{"pytorch_lightning"}})}}))
    """)
    assert report == {"programs": [], "slow imports": []}
    assert not [each for each in tmp_path.rglob("*") if each.is_file()]


class Recorded(Task):
    """Records the gradients before clipping, and their norm before and after it."""

    def norm(self):
        return get_total_norm([weight.grad for weight in self.parameters()]).item()

    def configure_gradient_clipping(self, optimizer, gradient_clip_val=None, gradient_clip_algorithm=None):
        record = {"gradients": [weight.grad.cpu().clone() for weight in self.parameters()], "before": self.norm()}
        self.clip_gradients(optimizer, gradient_clip_val, gradient_clip_algorithm)
        self.losses.append(record | {"after": self.norm()})


def accumulate(path, clip):
    return train(path, lambda: Recorded(Matrices), data=batches(8), accumulate_grad_batches=4, gradient_clip_val=clip)


@each_path
def test_scenario_04_every_micro_batch_counts(path):
    first = matches_plain(accumulate, path, None).losses[4]
    torch.manual_seed(0)
    model = Matrices()
    model(batches(8).dataset[:16]).backward()
    torch.testing.assert_close(first["gradients"], [weight.grad for weight in model.parameters()])


@each_path
def test_scenario_05_one_norm_is_clipped_after_accumulation_on_one_rank(path):
    for step in matches_plain(accumulate, path, 0.01).losses[4::5]:
        assert step["before"] > 0.1
        assert step["after"] == pytest.approx(0.01, rel=1e-4)


def log_norms(path):
    class Logging(Task):
        def on_before_optimizer_step(self, optimizer):
            self.log_dict(grad_norm(self, 2))

        def on_train_batch_end(self, *_):
            self.losses.append({name: value.item() for name, value in self.trainer.callback_metrics.items()})

    return train(path, Logging, data=batches(2))


@each_path
def test_scenario_06_a_hook_logs_real_gradient_norms(path):
    module = matches_plain(log_norms, path)
    assert len(module.losses[-1]) == len(list(module.parameters())) + 1
    assert min(module.losses[-1].values()) > 0


class GAN(Task):
    def __init__(self):
        super().__init__(lambda: nn.Sequential(nn.Linear(8, 200), nn.ReLU(), nn.Linear(200, WIDTH)))
        self.critic = nn.Sequential(nn.Linear(WIDTH, 200), nn.LeakyReLU(0.2), nn.Linear(200, 1))
        self.automatic_optimization = False

    def training_step(self, tokens):
        real = features(tokens)
        noise = torch.randn(*tokens.shape, 8).type_as(real)
        for_generator, for_critic = self.optimizers()
        self.update(for_generator, self.critic, lambda: F.softplus(-self.critic(self.model(noise))).mean())
        fake = self.model(noise).detach()
        self.update(for_critic, self.model, lambda: F.softplus(self.critic(fake) - self.critic(real)).mean())
        self.lr_schedulers().step()

    def update(self, optimizer, other, objective):
        before = copy.deepcopy(other.state_dict())
        self.toggle_optimizer(optimizer)
        loss = objective()
        self.manual_backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        self.untoggle_optimizer(optimizer)
        assert all(torch.equal(before[name], value) for name, value in other.state_dict().items())
        self.losses.append(loss.item())

    def configure_optimizers(self):
        optimizers = [torch.optim.Adam(self.model.parameters(), betas=(0.5, 0.9)), sgd(self.critic)]
        return optimizers, [torch.optim.lr_scheduler.ExponentialLR(optimizers[0], 0.5)]


def adversaries(path):
    return train(path, GAN, data=batches(3))


@each_path
def test_scenario_07_two_optimizers_each_update_only_their_own(path):
    matches_plain(adversaries, path)


class MovingAverage(L.Callback):
    """Each of the usual ways to keep one."""

    def __init__(self, way):
        self.way = way

    def on_fit_start(self, trainer, module):
        if self.way == "deepcopy":
            self.model = copy.deepcopy(module.model).requires_grad_(False)
            self.average = list(self.model.parameters())
        elif self.way == "state_dict":
            self.average = list(copy.deepcopy(module.state_dict()).values())
        else:
            self.average = [weight.detach().clone() for weight in module.parameters()]

    @torch.no_grad()
    def on_train_batch_end(self, trainer, module, *_):
        weights = list(module.parameters())
        if self.way in ("deepcopy", "state_dict"):
            torch._foreach_lerp_(self.average, weights, 0.1)
        elif self.way == "in-place":
            for average, weight in zip(self.average, weights, strict=True):
                average.mul_(0.9).add_(weight.data, alpha=0.1)
        else:
            self.average = [0.9 * old + 0.1 * weight for old, weight in zip(self.average, weights, strict=True)]


def keep_an_average(path, way):
    callback = MovingAverage(way)
    module = train(path, lambda: Task(lambda: MLP(depth=2)), data=batches(2), callbacks=callback)
    module.losses.append([each.detach().cpu() for each in callback.average])
    return module


each_way = pytest.mark.parametrize("way", ["deepcopy", "state_dict", "in-place", "rebound"])


@each_path
@each_way
def test_scenario_08_a_callback_keeps_a_moving_average(way, path):
    matches_plain(keep_an_average, path, way)


@each_way
def test_a_hooks_copy_of_the_weights_goes_to_the_disk_tier(way, tmp_path):
    callback = MovingAverage(way)
    path = PATHS["disk"] | {"memoryx_dir": tmp_path}
    train(path, lambda: Task(lambda: MLP(depth=5)), data=batches(1), callbacks=callback)
    large = [each for each in callback.average if each.nbytes > 2**16]
    assert len(large) == 5
    assert sum(not on_disk([each], tmp_path) for each in large) <= 1


class Parent(nn.Module):
    def __init__(self):
        super().__init__()
        self.child = nn.Linear(WIDTH, WIDTH, bias=False)
        nn.init.eye_(self.child.weight)

    def forward(self, tokens):
        return error(features(tokens) @ self.child.weight, tokens)


def use_a_childs_weight(path):
    return train(path, lambda: Task(Parent), data=batches(2), guarded=path == "copy")


@each_path
def test_scenario_09_a_parent_initialises_and_uses_a_childs_weight(path):
    weight = matches_plain(use_a_childs_weight, path).model.child.weight
    assert 0 < (weight - torch.eye(WIDTH)).abs().max() < 0.01


class Surgery(Task):
    """Edits gradients and weights in every hook of a step."""

    def on_before_zero_grad(self, optimizer):
        self.losses.append(self.model[0].weight.norm().item())

    def on_after_backward(self):
        self.model[0].weight.grad.mul_(0.5)
        self.model[1].weight.grad = self.model[1].weight.grad.sign() * 1e-3

    def on_before_optimizer_step(self, optimizer):
        self.model[0].bias.grad = None
        self.model[4].weight.grad[:5] = 0

    def optimizer_step(self, *args, **kwargs):
        super().optimizer_step(*args, **kwargs)
        with torch.no_grad():
            self.model[0].weight.clamp_(-0.1, 0.1)
            self.model[1].weight.copy_(F.normalize(self.model[1].weight))

    def on_train_epoch_end(self):
        self.model[4].load_state_dict(self.model[1].state_dict())
        self.model[7].weight.data = self.model[7].weight.data.T.contiguous()


def operate(path):
    return train(path, lambda: Surgery(MLP, sgd), data=batches(3), max_epochs=2, accumulate_grad_batches=2)


@each_path
def test_hooks_that_edit_weights_and_gradients(path):
    matches_plain(operate, path)
