"""The optimizers and schedulers against the tables that Model Zoo 2.4.0 produced."""

import functools
import inspect
import json

import pytest
import torch

from lightning_wse import optim

OPTIMIZERS = (
    "ASGD Adadelta Adafactor Adagrad Adam AdamBase AdamW Adamax Lamb Lion NAdam RAdam RMSprop Rprop SGD".split()  # noqa: SIM905
)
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
    assert sorted(golden["defaults"]) == OPTIMIZERS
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
