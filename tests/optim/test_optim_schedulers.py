"""The schedules against torch's and worked values, in Python, in a recipe and in a plain Trainer."""

import inspect
import json
import pickle
from collections.abc import Callable, Iterable
from functools import partial

import pytest
import torch
from harness import Task, batches, train
from jsonargparse import ArgumentError, ArgumentParser
from torch.optim import Optimizer
from torch.optim import lr_scheduler as theirs

from lightning_wse import optim
from lightning_wse.optim import lr_scheduler, weight_decay_scheduler


def sgd(lr=0.8):
    return torch.optim.SGD([torch.zeros(1)], lr=lr)


def values(scheduler, count=20, key="lr"):
    found = []
    for _ in range(count):
        found.append(float(scheduler.optimizer.param_groups[0][key]))
        scheduler.optimizer.step()
        scheduler.step()
    return found


def check_both(name, arguments, expected):
    assert values(getattr(lr_scheduler, name)(sgd(7), *arguments), len(expected)) == pytest.approx(expected)
    twin = getattr(weight_decay_scheduler, name.removesuffix("LR") + "WD")(sgd(7), *arguments)
    assert values(twin, len(expected), "weight_decay") == pytest.approx(expected)
    assert twin.get_last_lr() == [7]


ONE_CYCLE = partial(theirs.OneCycleLR, max_lr=2, total_steps=20, div_factor=2.5, cycle_momentum=False)
CYCLIC = partial(theirs.CyclicLR, base_lr=0.1, max_lr=2, step_size_up=3, cycle_momentum=False)


@pytest.mark.parametrize(
    ("name", "arguments", "reference"),
    [
        ("LinearLR", (0.8, 0.2, 7), partial(theirs.LinearLR, start_factor=1, end_factor=0.25, total_iters=7)),
        ("PolynomialLR", (0.8, 0, 7, 2.5), partial(theirs.PolynomialLR, total_iters=7, power=2.5)),
        ("ExponentialLR", (0.8, 2, 0.81), partial(theirs.ExponentialLR, gamma=0.9)),
        ("ExponentialLR", (0.8, 3, 0.5, True), partial(theirs.StepLR, step_size=3, gamma=0.5)),
        ("StepLR", (0.8, 3, 0.5), partial(theirs.StepLR, step_size=3, gamma=0.5)),
        ("MultiStepLR", (0.8, 0.5, [9, 2, 9]), partial(theirs.MultiStepLR, milestones=[2, 9, 9], gamma=0.5)),
        ("MultiplicativeLR", (0.8, 0.9), partial(theirs.ExponentialLR, gamma=0.9)),
        ("CosineAnnealingLR", (0.8, 7, 0.1), partial(theirs.CosineAnnealingLR, T_max=7, eta_min=0.1)),
        (
            "CosineAnnealingWarmRestarts",
            (0.8, 7, 1, 0.1),
            partial(theirs.CosineAnnealingWarmRestarts, T_0=7, eta_min=0.1),
        ),
        ("CyclicLR", (0.1, 2, 3), CYCLIC),
        ("CyclicLR", (0.1, 2, 3, 5, "triangular2"), partial(CYCLIC, step_size_down=5, mode="triangular2")),
        ("CyclicLR", (0.1, 2, 3, None, "exp_range", 0.9), partial(CYCLIC, mode="exp_range", gamma=0.9)),
        ("OneCycleLR", (0.8, 2, 20), ONE_CYCLE),
        (
            "OneCycleLR",
            (0.8, 2, 20, 0.23, 10, True, "linear"),
            partial(ONE_CYCLE, pct_start=0.23, final_div_factor=10, three_phase=True, anneal_strategy="linear"),
        ),
    ],
)
def test_schedules_that_torch_has_give_its_values(name, arguments, reference):
    check_both(name, arguments, values(reference(sgd())))


@pytest.mark.parametrize(
    ("name", "arguments", "expected"),
    [
        ("ConstantLR", (3, 1), [3, 3, 3]),
        ("LinearLR", (1, 5, 0), [5, 5]),
        ("LinearLR", (12, 0, 2, True), [12, 6, 0, 3, 0, 2, 0]),
        ("CosineDecayLR", (5, 1, 3), [5, 4, 2, 1, 1]),
        ("InverseSquareRootDecayLR", (3, 2, 4), [3, 3, 3, 3, 3, 6 / 5**0.5]),
        ("InverseExponentialTimeDecayLR", (6, 2, 4, 1), [6, 4.8, 3]),
        ("InverseExponentialTimeDecayLR", (6, 2, 4, 1, True), [6, 6, 3, 2]),
        ("PiecewiseConstantLR", ([3, 2, 1], [1, 3]), [3, 2, 2, 1, 1]),
        ("LambdaLR", (3,), [0, 0.285, 0.5415]),
    ],
)
def test_the_other_schedules_give_values_worked_out_by_hand(name, arguments, expected):
    check_both(name, arguments, expected)


def ramp(optimizer):
    return optim.LinearLR(optimizer, 0, 4, 2)


def halving(optimizer):
    return optim.MultiplicativeLR(optimizer, 8, 0.5)


@pytest.mark.parametrize("given", [lambda make, optimizer: make, lambda make, optimizer: make(optimizer)])
@pytest.mark.parametrize(
    ("cls", "children", "options", "expected"),
    [
        (optim.SequentialLR, [ramp, ramp, halving], {}, [0, 2, 0, 2, 8, 4]),
        (optim.SequentialLR, [halving, ramp], {"milestones": [3], "last_epoch": 0}, [4, 2, 0, 2, 4, 4]),
        (optim.SequentialLR, [partial(optim.SequentialLR, schedulers=[ramp, ramp]), halving], {}, [0, 2, 0, 2, 8]),
        (optim.ChainedScheduler, [ramp, halving], {}, [0, 1, 1, 0.5]),
    ],
)
def test_children_are_objects_or_functions(given, cls, children, options, expected):
    optimizer = sgd()
    assert values(cls(optimizer, [given(each, optimizer) for each in children], **options), len(expected)) == expected


def test_loading_restores_the_position_alone_and_writes_its_value():
    old, new = ramp(sgd()), optim.SequentialLR(sgd(), [ramp, halving])
    values(old, 3)
    new.load_state_dict(json.loads(json.dumps(old.state_dict())))
    assert values(new, 2) == [4, 2]
    new.load_state_dict({"last_epoch": torch.tensor(1), "_milestones": [9], "_schedulers": [{}]})
    new.optimizer.load_state_dict(sgd().state_dict())
    new.apply()
    assert new.get_last_lr() == new.get_lr() == [2]


def test_a_rate_that_is_a_tensor_is_written_in_place():
    rate = torch.tensor(1.0)
    halving(sgd(rate)).step()
    assert rate == 4


def test_twins_pickle_and_are_not_rate_schedulers():
    twin = pickle.loads(pickle.dumps(optim.LinearWD(sgd(), initial_val=4, end_val=0, total_iters=2)))
    twin.step()
    assert twin.get_last_value() == [2]
    assert isinstance(twin, optim.WeightDecayScheduler)
    assert not isinstance(twin, optim.LRScheduler)


def test_running_past_one_cycle_is_reported():
    with pytest.warns(UserWarning, match="total_steps is 5, and training has gone past it"):
        values(optim.OneCycleLR(sgd(), 0.1, 1, 5), 6)


class Triangular(optim.LRScheduler):
    def __init__(self, optimizer: Optimizer, unit: float):
        self.unit = unit
        super().__init__(optimizer, total_iters=3)

    def value_at(self, step):
        return self.unit * step * (step + 1) / 2


def test_a_users_own_scheduler_runs_in_a_plain_trainer_beside_a_twin():
    seen = []

    def configure(task):
        optimizer = torch.optim.AdamW(task.parameters())
        optimizer.register_step_pre_hook(
            lambda *_: seen.append([optimizer.param_groups[0][key] for key in ("lr", "weight_decay")])
        )
        rate = optim.SequentialLR(optimizer, [Triangular(optimizer, 0.125), optim.ConstantLR(optimizer, 0.5)])
        return [optimizer], [
            {"scheduler": each, "interval": "step"} for each in (rate, optim.StepWD(optimizer, 1, 2, 0.5))
        ]

    train("plain", lambda: Task(optimizer=configure), data=batches(4))
    assert seen == [[0, 1], [0.125, 1], [0.375, 0.5], [0.5, 0.5]]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda o: optim.LinearWD(o, -1, 0, 2), "LinearWD: initial_val must be at least 0"),
        (lambda o: optim.LinearLR(o, 1, 0, None), "LinearLR: total_iters must be a number"),
        (lambda o: optim.StepLR(o, 1, 0, 0.5), "StepLR: step_size must be above 0"),
        (lambda o: optim.PiecewiseConstantWD(o, [1], [2]), "PiecewiseConstantWD: vals needs 2 entries"),
        (lambda o: optim.PiecewiseConstantLR(o, [1, 2, 3], [5, 2]), "milestones must be step counts in rising order"),
        (lambda o: optim.CyclicLR(o, 0, 1, mode="square"), "mode is 'square'; use one of 'triangular'"),
        (lambda o: optim.OneCycleLR(o, 0, 1, pct_start=30), "pct_start must be at most 1"),
        (lambda o: optim.SequentialLR(o, []), "at least one scheduler"),
        (lambda o: optim.SequentialLR(o, [halving, ramp]), r"schedulers\[0\], a MultiplicativeLR, has no total_iters"),
        (lambda o: optim.SequentialLR(o, [ramp, ramp], [3]), "3 updates, but its total_iters is 2"),
        (lambda o: optim.SequentialLR(o, [ramp, ramp], [2, 4]), "one entry fewer"),
        (lambda o: optim.SequentialWD(o, [ramp]), "only weight_decay schedulers"),
        (lambda o: optim.SequentialLR(o, [theirs.StepLR(o, 1)]), "not torch.optim.lr_scheduler.StepLR"),
        (lambda o: optim.SequentialLR(o, [ramp(sgd())]), "another optimizer"),
        (lambda o: optim.ChainedLR(o, [halving, ramp]), "starts at 0"),
        (lambda o: optim.ChainedLR(o, [optim.ConstantLR(o, 1, param_group_tags="a")]), "param_group_tags of its own"),
        (lambda o: optim.ConstantWD(optim.Rprop([torch.zeros(1)]), 0.1), "which Rprop does not have"),
    ],
)
def test_bad_input_is_named(build, message):
    with pytest.raises(ValueError, match=message):
        build(torch.optim.SGD([{"params": [torch.zeros(1)], "tags": ["a"]}]))


def parser():
    result = ArgumentParser(exit_on_error=False)
    result.add_argument("--optimizer", type=optim.OptimizerFactory)
    result.add_argument("--schedulers", type=list[Callable[[Optimizer], optim.Scheduler]])
    return result


RECIPE = """
optimizer:
  class_path: lightning_wse.optim.OptimizerFactory
  init_args:
    optimizer: {class_path: lightning_wse.optim.AdamW, init_args: {betas: [0.9, 0.95], eps: 1e-08}}
    params: [{params: weight, tag: matrix}]
schedulers:
- class_path: lightning_wse.optim.ScalePerParamLR
  init_args:
    scheduler:
      class_path: lightning_wse.optim.SequentialLR
      init_args:
        schedulers:
        - class_path: lightning_wse.optim.LinearLR
          init_args: {initial_learning_rate: 0, end_learning_rate: 4, total_iters: 2}
        - {class_path: lightning_wse.optim.lr_scheduler.ConstantLR, init_args: {learning_rate: 3}}
- class_path: lightning_wse.optim.ChainedWD
  init_args:
    param_group_tags: matrix
    schedulers:
    - {class_path: lightning_wse.optim.LinearWD, init_args: {initial_val: 2, end_val: 0, total_iters: 2}}
"""


def test_a_recipe_builds_them_and_so_does_its_saved_form():
    built = parser().instantiate(parser().parse_string(parser().dump(parser().parse_string(RECIPE))))
    optimizer = built.optimizer(torch.nn.Linear(1, 1))
    rate, decay = (each(optimizer) for each in built.schedulers)
    assert (optimizer.defaults["betas"], optimizer.defaults["eps"]) == ((0.9, 0.95), 1e-8)
    assert decay.get_last_value() == [2, 2, 0, 0]
    assert values(rate, 3) == [0, 2, 3]


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("initial_val: 2", "initial_val: 2, initial_learning_rate: 2", "'initial_learning_rate' is not accepted"),
        ("end_val: 0, ", "", "required: end_val"),
        ("learning_rate: 3", "learning_rate: fast", r'key "learning_rate":\s+Expected a .*float'),
    ],
)
def test_a_mistake_in_a_child_is_named(right, wrong, message):
    with pytest.raises(ArgumentError, match=message):
        parser().parse_string(RECIPE.replace(right, wrong))


def test_bare_names_still_mean_torchs_classes_except_where_only_ours_fit():
    both = parser()
    both.add_argument("--plain", type=Callable[[Iterable], Optimizer])
    both.add_argument("--torchs", type=Callable[[Optimizer], theirs.LRScheduler])
    for name in ("AdamW", "RMSprop"):
        assert both.parse_args([f"--plain={name}"]).plain.class_path == f"torch.optim.{name}"
    found = both.parse_args(["--torchs=LinearLR", "--schedulers+=InverseSquareRootDecayWD"])
    assert found.torchs.class_path == "torch.optim.lr_scheduler.LinearLR"
    assert found.schedulers[0].class_path == "lightning_wse.optim.InverseSquareRootDecayWD"


def test_a_twins_signature_and_help_have_its_own_names():
    assert list(inspect.signature(optim.CyclicWD).parameters)[:3] == ["optimizer", "base_val", "max_val"]
    with pytest.raises(TypeError, match=r"ConstantWD: .*Its arguments are optimizer, val, total_iters"):
        optim.ConstantWD(sgd(), learning_rate=1)
    described = ArgumentParser()
    described.add_class_arguments(optim.PiecewiseConstantWD, skip={"optimizer"})
    assert "One more than there are milestones" in " ".join(described.format_help().split())
