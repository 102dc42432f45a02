from pathlib import Path

import pytest
import torch
from harness import PATHS, Task, batches, make_trainer
from probing import Stack, logged, norm
from ranks import on_ranks, rank_trainer

from lightning_wse.callbacks import ComputeNorm, SelectiveGrad

NAMES = ["model.layers.0.0.weight", "model.layers.1.0.weight"]


def build(seed=0, width=96):
    torch.manual_seed(seed)
    return Task(lambda: Stack(width), lambda module: torch.optim.AdamW(module.parameters(), 0.05, weight_decay=0.5))


def outliers(weight):
    return weight.abs() >= 2.25 * weight.abs().std(0)


def by_hand(count):
    """The weights after that many steps, and each step's gradient norm."""
    module, norms = build(), []
    optimizer, start = module.configure_optimizers(), build().state_dict()
    for tokens in batches(count):
        optimizer.zero_grad()
        module(tokens).backward()
        for name in NAMES:
            module.get_parameter(name).grad[~outliers(start[name])] = 0
        norms.append(norm(each.grad for each in module.parameters() if each.grad is not None))
        optimizer.step()
        for name in NAMES:
            module.get_parameter(name).data[~outliers(start[name])] = start[name][~outliers(start[name])]
    return module.state_dict(), norms


def assert_only_outliers_moved(state, start):
    for name in NAMES:
        assert torch.equal(state[name] != start[name], outliers(start[name]))


@pytest.mark.parametrize("path", ["plain", *PATHS])
def test_unselected_entries_stay_under_weight_decay(path):
    module, memory = logged(path, [ComputeNorm(), SelectiveGrad({})], build)
    state, norms = by_hand(3)
    torch.testing.assert_close(module.state_dict(), state, rtol=0, atol=0)
    torch.testing.assert_close([memory.steps[step]["model_wise_grad_norm"] for step in (1, 2, 3)], norms)
    assert_only_outliers_moved(module.state_dict(), build().state_dict())


@pytest.mark.parametrize("path", ["plain", "disk"])
@pytest.mark.parametrize("selective", [False, True])
def test_masks_come_from_the_checkpoint_or_else_from_its_weights(path, selective, tmp_path):
    def callbacks():
        return [SelectiveGrad([{"param_filter": "*layers.0*weight"}, {"param_filter": lambda name, _: name in NAMES}])]

    first, _ = logged(path, callbacks() if selective else [], build)
    first.trainer.save_checkpoint(tmp_path / "first.ckpt")
    module = build(seed=1)
    make_trainer(path, callbacks=callbacks(), max_epochs=2).fit(module, batches(3), ckpt_path=tmp_path / "first.ckpt")
    assert_only_outliers_moved(module.state_dict(), (build() if selective else first).state_dict())


def test_the_stored_format_opens():
    path, module = Path(__file__).parents[1] / "formats/v1/selective-grad.ckpt", build(width=4)
    saved = torch.load(path)
    trainer = make_trainer("plain", callbacks=[SelectiveGrad({"param_filter": NAMES})], max_epochs=2)
    trainer.fit(module, batches(1), ckpt_path=path)
    for name, mask in saved["selective_grad"]["masks"].items():
        assert torch.equal(module.state_dict()[name] != saved["state_dict"][name], mask)


def _on_two_ranks():
    module = build()
    rank_trainer("disk", callbacks=[SelectiveGrad({})]).fit(module, batches(4))
    return {name: each.clone() for name, each in module.state_dict().items()}


def test_two_ranks():
    first, second = on_ranks(_on_two_ranks)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert_only_outliers_moved(first, build().state_dict())


def test_a_filter_that_matches_nothing():
    with pytest.raises(ValueError, match=r"'layers\*' matches no parameter.*model\.embedding"):
        logged("plain", [SelectiveGrad({"param_filter": ["*bias", "layers*"]})])


@pytest.mark.parametrize("bad", [{"init_method": "random"}, {"filter": "*"}, {"param_filter": 3}, [], "*"])
def test_bad_arguments(bad):
    with pytest.raises(ValueError, match="selective_grads"):
        SelectiveGrad(bad)
