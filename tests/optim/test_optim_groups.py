"""Tags, decay and rate factors."""

import functools
import json

import pytest
import torch
from torch import nn

from lightning_wse import optim
from lightning_wse.optim._build import build_schedulers

ADAMW = functools.partial(optim.AdamW, lr=1.0, weight_decay=0.1)


def model():
    with torch.device("meta"):
        decoder = {"dense": nn.Linear(2, 2), "rms": nn.RMSNorm(2), "ln": nn.LayerNorm(2, bias=False)}
        parts = {"embedding": nn.Embedding(2, 2), "decoder": nn.ModuleDict(decoder), "head": nn.Linear(2, 2, False)}
        net = nn.ModuleDict(parts | {"frozen": nn.Linear(2, 2).requires_grad_(False)})
    net.head.weight = net.embedding.weight
    return net


def groups(factory, *keys, net=None):
    net = net or model()
    names = {parameter: name.removeprefix("decoder.") for name, parameter in net.named_parameters()}
    optimizer = factory(net)
    json.dumps(optimizer.state_dict()["param_groups"])
    return [
        (" ".join(names[each] for each in group["params"]), *map(group.get, keys)) for group in optimizer.param_groups
    ]


@pytest.mark.parametrize(("cls", "exempt"), [(optim.AdamW, 0), (torch.optim.Adam, 0), (optim.Adam, 0.1)])
def test_biases_and_torchs_norms_are_exempt_from_decay_except_under_adam(cls, exempt):
    assert groups(optim.OptimizerFactory(functools.partial(cls, weight_decay=0.1)), "weight_decay") == [
        ("embedding.weight dense.weight rms.weight", 0.1),
        ("dense.bias ln.weight", exempt),
    ]


def test_each_set_of_tags_is_a_pair_of_groups():
    rules = [{"params": "*dense*", "tag": "z"}, {"params": ["*.bias", "*ln*"], "tag": "a"}]
    assert groups(optim.OptimizerFactory(ADAMW, rules), "tags") == [
        ("embedding.weight rms.weight", None),
        ("", None),
        ("dense.weight", ["z"]),
        ("", ["z"]),
        ("", ["a", "z"]),
        ("dense.bias", ["a", "z"]),
        ("", ["a"]),
        ("ln.weight", ["a"]),
    ]


def test_factors_split_the_groups_and_drop_the_empty_ones():
    factory = optim.OptimizerFactory(ADAMW, [{"params": "embedding*", "tag": "e"}], {"decoder_kernel": 0.25})
    assert groups(factory, "adjust_learning_rate", "weight_decay") == [
        ("embedding.weight", 1, 0.1),
        ("dense.weight", 0.25, 0.1),
        ("rms.weight", 1, 0.1),
        ("dense.bias ln.weight", 1, 0),
    ]


def test_given_factors_override_the_models_own_and_an_unknown_name_is_reported():
    net = model()
    net.lr_adjustment_groups = lambda: {"all": (["*e*.weight"], 0.5), "dense": (["*dense.weight"], 0.1)}
    factory = optim.OptimizerFactory(ADAMW, adjust_learning_rate={"dense": 2, "embedding": 3})
    with pytest.warns(UserWarning, match=r"no effect for \['embedding'\]: the model's groups are \['all', 'dense'\]"):
        found = groups(factory, "adjust_learning_rate", net=net)
    assert found == [("embedding.weight rms.weight", 0.5), ("dense.weight", 2), ("ln.weight", 0.5), ("dense.bias", 1)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"params": [{"params": "head.weight", "tag": "t"}]}, "'head.weight' matches no trainable parameter"),
        ({"params": [{"params": "frozen*", "tag": "t"}]}, "such as 'embedding.weight'"),
        ({"params": [{"params": "*", "tags": "t"}]}, r"params\[0\] must be"),
        ({"params": [{"params": [], "tag": "t"}]}, r"params\[0\].params must be"),
        ({"adjust_learning_rate": {"embedding": -1}}, r"adjust_learning_rate\['embedding'\] must be at least 0"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        optim.OptimizerFactory(ADAMW, **arguments)(model())


def adjusted(optimizer=ADAMW):
    """Four groups: the embedding with the tag e, then the rest with the tag d."""
    rules = [{"params": "embedding*", "tag": "e"}, {"params": "decoder*", "tag": "d"}]
    return optim.OptimizerFactory(optimizer, rules, {"decoder_kernel": 0.25})(model())


def rates(optimizer, key="lr"):
    return [group[key] for group in optimizer.param_groups]


def linear(optimizer, **tags):
    return optim.LinearLR(optimizer, 8, 0, 2, **tags)


@pytest.mark.parametrize(
    "scheduler",
    [
        linear,
        lambda optimizer: optim.ScalePerParamLR(optimizer, linear),
        lambda optimizer: optim.SequentialLR(optimizer, [optim.ScalePerParamLR(optimizer, linear)]),
        lambda optimizer: torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5),
    ],
)
def test_factors_are_applied_once_and_survive_a_resume(scheduler):
    optimizer, other = (adjusted(functools.partial(optim.SGD, lr=8.0)) for _ in range(2))
    (built,) = build_schedulers(optimizer, scheduler)
    assert rates(optimizer) == [8, 2, 8, 8]
    optimizer.step()
    built.step()
    build_schedulers(other, [scheduler(other)])[0].load_state_dict(built.state_dict())
    assert rates(optimizer) == rates(other) == [4, 1, 4, 4]


def test_schedulers_with_tags_keep_to_their_groups():
    optimizer = adjusted()
    given = [
        optim.ConstantLR(optimizer, 3, param_group_tags="e"),
        optim.SequentialLR(optimizer, [linear(optimizer)], param_group_tags=["d"]),
        functools.partial(optim.ConstantWD, val=0.5, param_group_tags="d"),
    ]
    assert rates(optimizer) == [3, 8, 8, 8]
    for each in build_schedulers(optimizer, given):
        each.step()
    assert (rates(optimizer), rates(optimizer, "weight_decay")) == ([3, 1, 4, 4], [0.1, 0.5, 0.5, 0.5])


def test_factors_without_a_scheduler_are_reported():
    optimizer = adjusted()
    with pytest.warns(UserWarning, match="no effect on groups that no learning-rate scheduler covers"):
        assert build_schedulers(optimizer, None) == []
    assert rates(optimizer) == [1] * 4


@pytest.mark.filterwarnings("ignore:Rate factors")
@pytest.mark.parametrize(
    ("schedulers", "message"),
    [
        ([linear, functools.partial(linear, param_group_tags="e")], r"both set lr in the parameter groups \[0\]"),
        ([functools.partial(linear, param_group_tags=each) for each in ("d", ["d", "e"])], r"groups \[1, 2, 3\]"),
        ([functools.partial(linear, param_group_tags="x")], r"The optimizer's tags are \['d', 'e'\]"),
        ([functools.partial(linear, param_group_tags="d")], "SGD has no learning rate"),
        ([lambda _: linear(adjusted())], "another optimizer"),
        (["LinearLR"], r"schedulers\[0\] must be a scheduler"),
    ],
)
def test_schedulers_that_cannot_work_are_refused(schedulers, message):
    with pytest.raises(ValueError, match=message):
        build_schedulers(adjusted(optim.SGD), schedulers)
