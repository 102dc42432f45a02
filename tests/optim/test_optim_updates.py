"""Each update against torch, transformers or its formula in float64, and the loading of state."""

import copy
import functools

import pytest
import torch
from torch import nn

from lightning_wse import optim


def weights(dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    return [nn.Parameter(torch.randn(shape, generator=generator).to(dtype)) for shape in [(2, 5, 7), (300,), ()]]


def stepped(optimizer, steps=range(5)):
    parameters = [each for group in optimizer.param_groups for each in group["params"]]
    for step in steps:
        generator = torch.Generator().manual_seed(step + 1)
        for each in parameters:
            each.grad = (torch.randn(each.shape, generator=generator) / 100).to(each)
        optimizer.step()
    return [each.detach() for each in parameters]


class Formula(torch.optim.Optimizer):
    def __init__(self, params, rule):
        super().__init__(params, {})
        self.rule, self.t = rule, 0

    @torch.no_grad()
    def step(self):
        self.t += 1
        for p in self.param_groups[0]["params"]:
            p -= 0.1 * self.rule(p, p.grad, self.state[p], self.t)


def adam(p, g, state, t, decay=0.0, l2=0.0, correct=True, amsgrad=False):
    g = g + l2 * p
    m = state["m"] = 0.9 * state.get("m", 0) + 0.1 * g
    v = state["v"] = 0.5 * state.get("v", 0) + 0.5 * g**2
    if amsgrad:
        v = state["largest"] = torch.maximum(state.get("largest", v), v)
    correction = (1 - 0.5**t) ** 0.5 / (1 - 0.9**t) if correct else 1
    return correction * m / (v.sqrt() + 0.01) + decay * p


def lamb(p, g, state, t):
    update = adam(p, g, state, t, decay=0.2, correct=False)
    return update * min(p.norm(), 10) / update.norm()


def lion(p, g, state, t):
    m = state.get("m", 0)
    state["m"] = 0.5 * m + 0.5 * g
    return (0.9 * m + 0.1 * g).sign() + 0.2 * p


def sgd(p, g, state, t):
    state["m"] = 0.9 * state.get("m", 0) + 0.7 * (g + 0.2 * p)
    return state["m"]


ADAM = {"betas": (0.9, 0.5), "eps": 0.01}
RULES = [
    (optim.AdamW, ADAM, functools.partial(adam, decay=0.2)),
    (optim.AdamW, ADAM | {"correct_bias": False}, functools.partial(adam, decay=0.2, correct=False)),
    (optim.AdamW, ADAM | {"amsgrad": True}, functools.partial(adam, decay=0.2, amsgrad=True)),
    (optim.Adam, ADAM, functools.partial(adam, l2=0.2)),
    (optim.AdamBase, ADAM | {"l2_regularization_rate": 0.3}, functools.partial(adam, decay=0.2, l2=0.3)),
    (optim.Lamb, ADAM, lamb),
    (optim.Lion, {"betas": (0.9, 0.5)}, lion),
    (optim.SGD, {"momentum": 0.9, "dampening": 0.3}, sgd),
]


@pytest.mark.parametrize(("cls", "arguments", "rule"), RULES)
def test_updates_follow_their_formulas(cls, arguments, rule):
    found = stepped(cls(weights(), lr=0.1, weight_decay=0.2, **arguments))
    torch.testing.assert_close(found, stepped(Formula(weights(torch.float64), rule)), check_dtype=False)


def test_adafactor_is_that_of_transformers():
    from transformers.optimization import Adafactor

    arguments = {"lr": 0.1, "weight_decay": 0.2, "decay_rate": -0.6, "relative_step": False}
    torch.testing.assert_close(*(stepped(cls(weights(), **arguments)) for cls in (optim.Adafactor, Adafactor)))


TORCH = {
    "Adadelta": {"lr": 0.5, "rho": 0.8, "eps": 1e-4, "weight_decay": 0.1, "maximize": True},
    "Adagrad": {"lr": 0.5, "lr_decay": 0.2, "weight_decay": 0.1, "initial_accumulator_value": 0.3, "eps": 0.01},
    "Adamax": {"lr": 0.5, "betas": (0.8, 0.7), "eps": 0.01, "weight_decay": 0.1, "maximize": True},
    "ASGD": {"lr": 0.5, "lambd": 0.2, "alpha": 0.6, "t0": 2, "weight_decay": 0.1, "maximize": True},
    "NAdam": {"lr": 0.5, "betas": (0.8, 0.7), "eps": 0.01, "weight_decay": 0.1, "momentum_decay": 0.2},
    "RAdam": {"lr": 0.5, "betas": (0.8, 0.7), "eps": 0.01, "weight_decay": 0.1},
    "RMSprop": {"lr": 0.5, "alpha": 0.8, "eps": 0.01, "weight_decay": 0.1, "momentum": 0.3, "centered": True},
    "Rprop": {"lr": 0.5, "etas": (0.3, 1.5), "step_sizes": (0.1, 0.6)},
}


@pytest.mark.parametrize("name", TORCH)
def test_each_argument_reaches_torchs_class(name):
    found = stepped(getattr(optim, name)(weights(), *TORCH[name].values()))
    torch.testing.assert_close(found, stepped(getattr(torch.optim, name)(weights(), **TORCH[name])), rtol=0, atol=0)


@pytest.mark.parametrize("layout", [lambda x: x.T, lambda x: x[:, ::2]], ids=["transposed", "gaps"])
def test_adam_updates_weights_of_any_layout(layout):
    storage = torch.randn(9, 14)
    odd, plain = layout(storage), layout(storage).contiguous()
    torch.testing.assert_close(*(stepped(optim.AdamW([each], lr=0.1, weight_decay=0.1)) for each in (odd, plain)))


def test_adam_corrects_each_parameter_for_its_own_number_of_steps():
    late, alone = weights(), weights()
    optimizer = optim.AdamW(late, lr=0.1)
    late[0].grad = torch.ones_like(late[0])
    optimizer.step()
    torch.testing.assert_close(stepped(optimizer)[1:], stepped(optim.AdamW(alone, lr=0.1))[1:], rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_adam_resumes_exactly_from_a_state_that_has_lost_its_strides(dtype):
    def build(values):
        return optim.AdamW([torch.empty(37, 9, dtype=dtype).T.copy_(values)], lr=0.1)

    whole = build(torch.randn(9, 37))
    resumed, state = build(*stepped(whole)), copy.deepcopy(whole.state_dict())
    state["state"][0] = {name: value.contiguous() for name, value in state["state"][0].items()}
    resumed.load_state_dict(state)
    torch.testing.assert_close(stepped(resumed), stepped(whole), rtol=0, atol=0)


def as_model_zoo(optimizer):
    """Its state with Model Zoo's keys: a rate that is a tensor, tags in a set, and no step counts."""
    state = copy.deepcopy(optimizer.state_dict())
    (group,) = state["param_groups"]
    for name in ("foreach", "capturable", "differentiable"):
        group.pop(name, None)
    group |= {"lr": torch.tensor(group["lr"]), "tags": {"old"}}
    if type(optimizer) is optim.Adam:
        group |= {"l2_regularization_rate": group["weight_decay"], "weight_decay": 0.0}
    for each in state["state"].values():
        step = each.pop("step", None)
        if type(optimizer) is optim.Adamax:
            each["beta1_power"] = group["betas"][0] ** (step + 1)
    return state


@pytest.mark.parametrize("cls", [optim.Adam, optim.Adamax, optim.RMSprop, optim.Adadelta])
def test_model_zoos_state_carries_on(cls):
    whole = cls(weights(), lr=0.125, weight_decay=0.1)
    resumed = cls([{"params": copy.deepcopy(stepped(whole)), "tags": ["new"]}])
    resumed.load_state_dict(as_model_zoo(whole))
    assert (type(resumed.param_groups[0]["lr"]), resumed.param_groups[0]["tags"]) == (float, ["new"])
    torch.testing.assert_close(stepped(resumed), stepped(whole), rtol=0, atol=0)


def test_the_state_of_torchs_adamw_carries_on():
    theirs = torch.optim.AdamW(weights(), lr=0.01, eps=1e-12)
    ours = optim.AdamW(copy.deepcopy(stepped(theirs)))
    ours.load_state_dict(copy.deepcopy(theirs.state_dict()))
    torch.testing.assert_close(stepped(ours), stepped(theirs))


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: optim.SGD(weights(), 0.1, 0.9), r"has \['momentum_buffer'\], which AdamW does not keep"),
        (lambda: optim.AdamW(weights()[:2]), r"hold \[2\] parameters, and this optimizer's hold \[3\]"),
        (lambda: optim.AdamW(weights()[::-1]), r"of parameter 0 has the shape \(\), not \(2, 5, 7\)"),
    ],
)
def test_a_state_that_does_not_fit_is_refused_and_changes_nothing(other, message):
    saved, optimizer = other(), optim.AdamW(weights(), lr=0.5)
    stepped(saved)
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(saved.state_dict())
    assert (optimizer.param_groups[0]["lr"], optimizer.state) == (0.5, {})


@pytest.mark.parametrize(
    ("cls", "arguments"),
    [
        (optim.AdamW, {"lr": -1}),
        (optim.AdamW, {"lr": "1e-3"}),
        (optim.AdamW, {"betas": (0.9, 1.0)}),
        (optim.Adam, {"eps": float("nan")}),
        (optim.Lion, {"betas": (0.9,)}),
        (optim.Lamb, {"weight_decay": -0.1}),
        (optim.SGD, {"nesterov": True}),
        (optim.Adafactor, {"decay_rate": 0.8}),
        (optim.Adafactor, {"warmup_init": True}),
    ],
)
def test_a_bad_argument_is_named(cls, arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        cls(weights(), **arguments)


@pytest.mark.parametrize("cls", [optim.SGD, optim.Adafactor])
def test_the_rate_may_be_left_to_a_scheduler(cls):
    optimizer = cls(weights())
    with pytest.raises(ValueError, match="has no learning rate"):
        stepped(optimizer)
    optim.ConstantLR(optimizer, 0.1)
    torch.testing.assert_close(stepped(optimizer), stepped(cls(weights(), 0.1)))


def test_only_sgd_takes_sparse_gradients():
    table = nn.Embedding.from_pretrained(torch.zeros(3, 1), freeze=False, sparse=True)
    table(torch.tensor([1])).mul(2).sum().backward()
    optim.SGD(table.parameters(), 0.5, momentum=0.9).step()
    assert table.weight.flatten().tolist() == [0, -1, 0]
    with pytest.raises(RuntimeError, match="AdamW does not take sparse gradients"):
        optim.AdamW(table.parameters()).step()


@pytest.mark.cuda
@pytest.mark.parametrize(("cls", "arguments", "rule"), RULES)
def test_updates_on_a_gpu_follow_their_formulas(cls, arguments, rule):
    optimizer = cls([each.detach().cuda() for each in weights()], lr=0.1, weight_decay=0.2, **arguments)
    expected = stepped(Formula(weights(torch.float64), rule))
    torch.testing.assert_close(stepped(optimizer), expected, check_dtype=False, check_device=False)
