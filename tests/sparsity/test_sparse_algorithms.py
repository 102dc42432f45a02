"""The algorithms and schedules against cerebras_pytorch's, and the selection against its definition."""

import json

import lightning as L
import pytest
import torch
from harness import make_trainer
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from lightning_wse.callbacks import LogSparsity, SparsityCallback
from lightning_wse.sparsity import DynamicSparsityAlgorithm, _selection
from lightning_wse.sparsity._schedules import Schedule, Updates


@pytest.fixture
def golden(shared):
    return json.loads((shared / "golden/components/sparsity.json").read_text())


def test_schedules(golden):
    for case in golden["value_schedules"]:
        schedule = Schedule("sparsity", case["config"], below_one=True)
        assert [schedule(step, 0) for step in range(30)] == pytest.approx(case["values"], abs=1e-6)
    for case in golden["update_schedules"]:
        assert [step for step in range(30) if step in Updates(case["config"])] == case["update_steps"]


class One(L.LightningModule):
    """Each batch is the gradient of its one weight."""

    def __init__(self, weight):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.as_tensor(weight).clone())
        self.masks, self.targets = [], []

    def note_mask(self):
        [own] = self.trainer.callbacks[0]._sparsifier.weights.values()
        self.masks.append("".join(str(int(each)) for each in own.mask().flatten().tolist()))

    def on_train_start(self):
        self.note_mask()

    def on_train_batch_end(self, *_):
        self.note_mask()
        self.targets += [float(value) for key, value in self.trainer.callback_metrics.items() if "target" in key]

    def training_step(self, batch):
        return (self.weight * batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)


def fitted(config, weight, gradients, path="plain"):
    trainer = make_trainer(path, callbacks=[SparsityCallback(config), LogSparsity()], log_every_n_steps=1)
    trainer.fit(module := One(weight), DataLoader(torch.as_tensor(gradients), batch_size=None))
    return module


@pytest.mark.parametrize("path", ["plain", "disk", "copy"])
def test_every_case(golden, path):
    for case in (each for each in golden["cases"] if "error" not in each):
        if isinstance(fraction := case["config"].get("drop_fraction"), dict):
            # On a CPU, cerebras_pytorch 2.4 keeps the value of step 1 for good.
            case["config"]["drop_fraction"] = Schedule("", fraction, below_one=False)(1, 0)
        ours = fitted(case["config"], golden["initial_weight"], golden["dense_gradients"], path)
        assert [each.count("1") for each in ours.masks] == case["kept"], case["config"]
        assert [at for at in range(1, 13) if ours.masks[at] != ours.masks[at - 1]] == case["mask_changed_at"]
        assert ours.targets == pytest.approx(case["target_sparsity"], abs=1e-6)
        if case["deterministic"]:
            assert ours.masks == case["masks"], case["config"]
            torch.testing.assert_close(ours.weight, torch.tensor(case["final_weight"]))


def test_the_drop_fraction_follows_its_schedule():
    config = {"algorithm": "rigl", "sparsity": 0.5, "init_method": "from_zeros"}
    config["drop_fraction"] = {"type": "linear", "init": 1.0, "slope": -0.5}
    gradients = [[[0, 0, 1.0, 0.5]], [[1.0, 1.0, 0, 0]]]
    assert fitted(config, [[1.0, 2, 0, 0]], gradients).masks == ["1100", "0110", "0110"]


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    st.lists(st.integers(-2, 2).map(float) | st.floats(width=32, allow_nan=False), min_size=1, max_size=20), st.data()
)
def test_the_largest_are_chosen_and_the_first_among_equals(scores, data):
    count = data.draw(st.integers(0, len(scores)))
    scores = torch.tensor(scores).clamp(max=1e38)
    expected = sorted(range(len(scores)), key=lambda at: -scores[at].item())[:count]
    assert _selection.largest(scores, count).nonzero().flatten().tolist() == sorted(expected)


class Rolling(DynamicSparsityAlgorithm):
    def __init__(self, sparsity, by=1, **kwargs):
        super().__init__(sparsity, **kwargs)
        self.by = by

    def update_mask(self, p, mask, sparsity):
        return mask.roll(self.by * self.step)


@pytest.mark.parametrize("name", ["rolling", "test_sparse_algorithms.Rolling"])
def test_a_subclass_is_an_algorithm(name):
    config = {"algorithm": name, "sparsity": 0.5, "by": 1, "init_method": "from_zeros"}
    assert fitted(config, [[1.0, 0, 0, 0]], torch.ones(2, 1, 4), "disk").masks == ["1000", "0100", "0001"]


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (1.0, r"share in \[0, 1\).* has 1.0"),
        (-0.1, r"has -0.1"),
        ("half", "has 'half'"),
        ({"sparsity": 0.5, "param_filter": "*.bias"}, "matches no parameter"),
        ([0.5, 0.2], "earlier filters take every weight of item 2"),
        ({"sparsity": 0.5, "algorithm": "gmp"}, "needs a level that changes"),
        ({"sparsity": [0.1, 0.2]}, "static masks take one number"),
        ({"sparsity": 0.5, "update": {"freq": 2}}, "Static has no setting 'update'"),
        ({"sparsity": 0.5, "algorithm": "rigl", "drop_fracton": 0.1}, "Did you mean 'drop_fraction'"),
        ({"sparsity": 0.5, "algorithm": "rigl", "balance_in_groups": 3}, "4 inputs, which 3 balanced groups"),
        ({"sparsity": {"type": "linear", "init": 0.1}, "algorithm": "gmp"}, "takes init, slope"),
        ({"sparsity": 0.5, "algorithm": "set", "update": {"freq": 0}}, "a freq of at least 1"),
        ({"sparsity": 0.5, "algorithm": "os.system"}, "is unknown"),
        ({"sparsity": 0.5, "init_method": lambda p, level: p}, "must be a torch.bool"),
    ],
)
def test_a_mistake_is_named(config, expected):
    with pytest.raises(ValueError, match=expected):
        fitted(config, torch.ones(2, 4), torch.ones(1, 2, 4))
