"""The optimizers and schedulers against the tables that Model Zoo 2.4.0 produced."""

import functools
import inspect
import json

import pytest
import torch
from torch import nn

from lightning_wse import optim
from lightning_wse.formats import load_mdl

OUR_OWN = ("MuonAdamW", "decay_groups")
OPTIMIZERS = [
    name for name in optim.__all__ if name not in OUR_OWN and issubclass(getattr(optim, name), torch.optim.Optimizer)
]
SCHEDULES = {"lr_schedulers": "lr", "weight_decay_schedulers": "weight_decay"}


def table(shared, name):
    return json.loads((shared / "golden" / "components" / f"{name}.json").read_text())


@pytest.mark.parametrize("name", ["optimizers", *SCHEDULES])
def test_arguments_have_model_zoos_names_order_and_defaults(shared, name):
    for class_name, expected in table(shared, name)["defaults"].items():
        first, *parameters = inspect.signature(getattr(optim, class_name)).parameters.values()
        assert first.name == ("params" if name == "optimizers" else "optimizer")
        found = {each.name: "required" if each.default is each.empty else each.default for each in parameters}
        # What a Model Zoo file may leave out is optional here.
        optional = {"SGD": "lr", "Adafactor": "lr", "SequentialLR": "milestones", "SequentialWD": "milestones"}
        if class_name in optional:
            expected[optional[class_name]] = None
        assert list(json.loads(json.dumps(found)).items()) == list(expected.items()), class_name


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizers_take_model_zoos_steps(shared, name):
    golden = table(shared, "optimizers")
    assert sorted(golden["defaults"]) == sorted(OPTIMIZERS)
    for case in (each for each in golden["cases"] if each["name"] == name):
        weights = {key: torch.tensor(value, requires_grad=True) for key, value in golden["initial_params"].items()}
        build = functools.partial(getattr(optim, name), weights.values(), **case["args"])
        if "error" in case:
            with pytest.raises(ValueError, match=list(case["args"])[-1]):
                build()
            continue
        optimizer = build()
        # Model Zoo's NAdam counts a momentum factor twice, and ours is torch's.
        tolerance = 1.1 * case["max_abs_diff_from_torch_optim"] if name == "NAdam" else 1e-6
        for step, gradients in enumerate(golden["gradients"], 1):
            for key, weight in weights.items():
                weight.grad = torch.tensor(gradients[key])
            optimizer.step()
            if expected := case["params_after_step"].get(str(step)):
                expected = {key: torch.tensor(value) for key, value in expected.items()}
                torch.testing.assert_close(weights, expected, rtol=0, atol=tolerance)
        own = set(optimizer.state[weights["matrix"]])
        if issubclass(type(optimizer), getattr(torch.optim, name, ())):
            assert own == set(case["state_keys"]) - {"beta1_power"} | {"step"}
        else:
            assert own == set(case["state_keys"])


def schedule(name, arguments, optimizer):
    def child(entry):
        return schedule(*next(iter(entry.items())), optimizer)

    arguments = dict(arguments)
    if "schedulers" in arguments:
        arguments["schedulers"] = [child(each) for each in arguments["schedulers"]]
    if "scheduler" in arguments:
        arguments["scheduler"] = child(arguments["scheduler"])
    return getattr(optim, name)(optimizer, **arguments)


@pytest.mark.filterwarnings("ignore:.*training has gone past it")
@pytest.mark.parametrize(("name", "key"), SCHEDULES.items())
def test_schedulers_give_model_zoos_values(shared, name, key):
    for case in table(shared, name)["cases"]:
        groups = [{"params": [torch.zeros(1)], **each} for each in case.get("param_groups", [{}])]
        optimizer = optim.SGD(groups, lr=7.0, weight_decay=7.0)
        if "error" in case:
            with pytest.raises(ValueError, match="T_mult"):
                schedule(case["name"], case["args"], optimizer)
            continue
        scheduler = schedule(case["name"], case["args"], optimizer)
        rows = list(zip(*case.get("values_per_group", [case.get("values")]), strict=True))
        # Model Zoo neither cycles nor restarts, so its tables hold for the first period only.
        period = case["args"]["total_iters"] if case["args"].get("cycle") else case["args"].get("T_0", len(rows))
        for expected in rows[: period + 1]:
            found = [group[key] for group in optimizer.param_groups]
            assert found == pytest.approx(expected, rel=2e-6, abs=1e-8), (case["name"], scheduler.last_epoch)
            scheduler.step()


def skeleton(weights, order):
    """A meta-device module with a run's parameter names, in the order in which its model registers them."""
    root = nn.Module()
    for name in order:
        *path, leaf = name.split(".")
        module = root
        for part in path:
            if not hasattr(module, part):
                is_layer_norm = part.startswith(("ln_f", "norm")) and f"{name.rpartition('.')[0]}.bias" in weights
                setattr(module, part, nn.LayerNorm(1, elementwise_affine=False) if is_layer_norm else nn.Module())
            module = getattr(module, part)
        setattr(module, leaf, nn.Parameter(weights[name].to("meta")))
    return root


@pytest.mark.parametrize(
    ("run", "factors"),
    [("llama", None), ("gpt2", None), ("mixtral", None), ("gpt3_mup", (0.5, 0.25)), ("btlm", (0.5, 0.5))],
)
def test_groups_are_those_of_the_real_runs(shared, run, factors):
    folder = shared / "golden" / "runs" / run
    expected = json.loads((folder / "expected.json").read_text())["phases"][0]["param_groups"]
    weights = load_mdl(folder / "checkpoint_0.mdl", entries=["model"])["model"]
    trained = {name for group in expected for name in group["params"]}
    model = skeleton(weights, [name for name in weights if name in trained])
    if factors:
        model.lr_adjustment_groups = lambda: {
            "embedding": (["*embedding*weight"], 1.0),
            "decoder_attention": (["*decoder*attn*dense*weight"], factors[0]),
            "decoder_input_ffn": (["*decoder*ffn.ffn.0*weight"], factors[0]),
            "decoder_output_ffn": (["*decoder*ffn.ffn.1*weight"], factors[1]),
        }
    optimizer = optim.OptimizerFactory(functools.partial(optim.AdamW, weight_decay=0.1))(model)
    names = {parameter: name for name, parameter in model.named_parameters()}
    kept = ("weight_decay", "adjust_learning_rate", "tags")
    assert expected == [
        {key: group[key] for key in kept if key in group} | {"params": [names[each] for each in group["params"]]}
        for group in optimizer.param_groups
    ]


def test_a_real_checkpoint_loads_and_the_next_step_follows_the_documented_rule(shared):
    folder = shared / "golden" / "runs" / "llama"
    saved = load_mdl(folder / "checkpoint_20.mdl")
    names = json.loads((folder / "expected.json").read_text())["phases"][0]["param_groups"][0]["params"]
    weights = [nn.Parameter(saved["model"][name].clone()) for name in names]
    optimizer = optim.AdamW([{"params": weights}, {"params": []}])
    scheduler = optim.LinearLR(optimizer, 0.0, 0.1, 40)
    before = {name: value.double() for name, value in saved["optimizer"]["state"][0].items()}
    optimizer.load_state_dict(saved["optimizer"])
    assert [group["lr"] for group in json.loads(json.dumps(optimizer.state_dict()["param_groups"]))] == pytest.approx(
        [5e-4, 5e-4]
    )
    scheduler.load_state_dict(saved["schedulers"][0])
    assert scheduler.get_last_lr() == [0.05, 0.05]

    weights[0].grad = torch.full_like(weights[0], 0.01)
    optimizer.step()
    first, second = 0.9 * before["exp_avg"] + 0.1 * 0.01, 0.95 * before["exp_avg_sq"] + 0.05 * 0.01**2
    start = saved["model"][names[0]].double()
    update = (1 - 0.95**21) ** 0.5 / (1 - 0.9**21) * first / (second.sqrt() + 1e-8) + 0.1 * start
    torch.testing.assert_close(weights[0].detach().double(), start - 0.05 * update, rtol=0, atol=2e-7)


def test_beta_powers_are_model_zoos_to_the_last_bit(shared):
    saved = load_mdl(shared / "golden/runs/llama/checkpoint_20.mdl", entries=["optimizer"])["optimizer"]["state"][0]
    weight = torch.ones(1, requires_grad=True)
    weight.grad = torch.ones(1)
    optimizer = optim.AdamW([weight], betas=(0.9, 0.95))
    for _ in range(20):
        optimizer.step()
    for name in ("beta1_power", "beta2_power"):
        torch.testing.assert_close(optimizer.state[weight][name], saved[name], rtol=0, atol=0)
