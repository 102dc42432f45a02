"""``exclude_frozen_parameters`` leaves out what the user can build again, and nothing else."""

import copy

import lightning as L
import pytest
import torch
from harness import PATHS, Task, assert_same, batches, make_trainer
from lightning.pytorch.callbacks import BaseFinetuning, WeightAveraging
from torch import nn
from zoo import VOCABULARY, WIDTH


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(VOCABULARY, WIDTH)
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.head.weight = self.table.weight
        self.base = nn.Sequential(nn.Linear(WIDTH, 4096), nn.Linear(4096, WIDTH))
        self.norm = nn.BatchNorm1d(WIDTH)
        self.requires_grad_(False)
        self.adapter = nn.Sequential(nn.Linear(WIDTH, 2, bias=False), nn.Linear(2, WIDTH, bias=False))

    def forward(self, tokens):
        x = self.table(tokens)
        return (self.norm((self.base(x) + self.adapter(x)).flatten(0, 1)).view_as(x) - x.roll(1, -1)).square().mean()


ADAPTER = {"model.adapter.0.weight", "model.adapter.1.weight"}
BUFFERS = {"model.norm.running_mean", "model.norm.running_var", "model.norm.num_batches_tracked"}


def trainer_for(path, exclude, **options):
    if exclude:
        path = (PATHS[path] if isinstance(path, str) else path) | {"exclude_frozen_parameters": True}
    return make_trainer(path, **options)


def fit(path, *, exclude=False, build=lambda: Task(Adapted), resume=None, seed=0, **options):
    torch.manual_seed(seed)
    module = build()
    trainer_for(path, exclude, **options).fit(module, batches(2), ckpt_path=resume)
    return module


def saved_keys(module, path):
    module.trainer.save_checkpoint(path)
    return set(torch.load(path, weights_only=True)["state_dict"])


def assert_resumes(path, checkpoint, make_callbacks=list, **options):
    unbroken = fit("plain", max_epochs=3, callbacks=make_callbacks(), **options)
    resumed = fit(path, resume=checkpoint, max_epochs=3, callbacks=make_callbacks(), **options)
    del unbroken.losses[: -len(resumed.losses)]
    assert_same(resumed, unbroken)


@pytest.mark.parametrize(("saver", "loader"), [("disk", {"transfer": "copy"}), ({"transfer": "copy"}, "disk")])
def test_scenario_17_the_file_holds_only_the_adapters_and_resumes(saver, loader, tmp_path):
    module = fit(saver, exclude=True)
    assert saved_keys(module, tmp_path / "a.ckpt") == ADAPTER | BUFFERS
    assert (tmp_path / "a.ckpt").stat().st_size < sum(weight.nbytes for weight in module.parameters()) / 20
    assert b"lightning_wse" not in (tmp_path / "a.ckpt").read_bytes()
    assert_resumes(loader, tmp_path / "a.ckpt")


def test_scenario_17_in_a_true_half_precision(tmp_path):
    assert saved_keys(fit("host", exclude=True, precision="bf16-true"), tmp_path / "a.ckpt") == ADAPTER | BUFFERS
    assert_resumes("host", tmp_path / "a.ckpt", precision="bf16-true")


def test_scenario_17_with_weight_averaging(tmp_path):
    class Saving(L.Callback):
        def on_train_end(self, trainer, module):
            trainer.save_checkpoint(tmp_path / "a.ckpt")

    fit("host", exclude=True, callbacks=[Saving(), WeightAveraging()])
    checkpoint = torch.load(tmp_path / "a.ckpt")
    assert set(checkpoint["state_dict"]) == set(checkpoint["current_model_state"]) == ADAPTER | BUFFERS
    assert_resumes("host", tmp_path / "a.ckpt", lambda: [WeightAveraging()])


def test_another_base_is_refused_unless_loading_is_loose(tmp_path):
    first = fit("host", exclude=True)
    first.trainer.save_checkpoint(tmp_path / "a.ckpt")
    torch.manual_seed(0)
    module = Task(Adapted)
    module.model.base[1].weight[7, 1234] += 1e-6
    before = copy.deepcopy(module.state_dict())
    with pytest.raises(ValueError, match=r"a\.ckpt.* 1 of the 8 weights .*'model\.base\.1\.weight'"):
        make_trainer("host").fit(module, batches(), ckpt_path=tmp_path / "a.ckpt")
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)

    module.strict_loading = False
    with pytest.warns(UserWarning, match="1 of the 8 weights"):
        make_trainer("host").fit(module, batches(), ckpt_path=tmp_path / "a.ckpt")
    assert torch.equal(module.model.adapter[0].weight, first.model.adapter[0].weight)


class TrainsTheBaseForOneEpoch(BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.model.base)

    def finetune_function(self, module, epoch, optimizer):
        module.model.base[1].requires_grad_(epoch == 0)


def test_weights_that_were_trained_and_then_frozen_stay_in_every_later_checkpoint(tmp_path):
    expected = ADAPTER | BUFFERS | {"model.base.1.weight", "model.base.1.bias"}
    options = {"exclude": True, "max_epochs": 2}
    assert saved_keys(fit("host", callbacks=[TrainsTheBaseForOneEpoch()], **options), tmp_path / "a.ckpt") == expected
    assert saved_keys(fit("host", resume=tmp_path / "a.ckpt", **options), tmp_path / "b.ckpt") == expected
    assert_resumes("host", tmp_path / "a.ckpt", lambda: [TrainsTheBaseForOneEpoch()])


def test_a_frozen_weight_that_was_edited_by_hand_is_saved_under_each_of_its_keys(tmp_path):
    module = fit("disk", exclude=True)
    module.model.table.weight.data[5, 5] += 1
    assert saved_keys(module, tmp_path / "a.ckpt") == ADAPTER | BUFFERS | {"model.table.weight", "model.head.weight"}


def test_a_toggled_optimizer_does_not_make_the_others_weights_frozen(tmp_path):
    class Toggling(Task):
        def __init__(self):
            super().__init__(Adapted, lambda self: [torch.optim.SGD(each.parameters()) for each in self.model.adapter])
            self.automatic_optimization = False

        def training_step(self, tokens):
            with self.toggled_optimizer(self.optimizers()[0]):
                self.keys = saved_keys(self, tmp_path / "a.ckpt")

    assert fit("host", exclude=True, build=Toggling).keys == ADAPTER | BUFFERS
