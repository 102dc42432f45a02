"""A mistake in any phase is named before the first one starts, and `plan` needs neither data nor memory."""

import json
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from phase_workspace import command, fit, refusal, workspace, write  # noqa: F401

from lightning_wse.recipe import _yaml

MISTAKES = [
    ({"trainer": {"max_step": 1}}, "trainer.max_step: unknown key. Did you mean 'max_steps'?"),
    ({"model": {"init_args": {"width": "wide"}}}, "model.width: expected int, got wide"),
    ({"frezee": ["stem.*"]}, "frezee: unknown key. Did you mean 'freeze'?"),
    ({"freeze": ["stem"]}, "freeze: 'stem' matches no parameter."),
    ({"carry": ["optimiser"]}, "carry: 'optimiser' is not one of"),
    ({"command": "predict"}, "`Trainer.predict` requires `forward`"),
    ({"optimizer.lr": -1.0}, "optimizer: Invalid learning rate"),
    ({"ckpt_path": "absent.ckpt"}, "ckpt_path: there is no checkpoint at absent.ckpt."),
    ({"trainer.devices": 2}, "trainer.devices: phases share their processes"),
]


@pytest.mark.parametrize(("phase", "message"), MISTAKES, ids=[message[:30] for _, message in MISTAKES])
def test_a_mistake_in_the_last_phase(capsys, phase, message):
    write({}, {"name": "late", **phase})
    assert refusal(capsys).startswith(f"recipe.yaml: phase 2 (late): {message}")
    assert not Path("out").exists()


def test_phases_that_cannot_be_told_apart_or_are_too_many(capsys):
    write({"name": "a"}, {"name": "a"})
    assert "phase 2: name: an earlier phase is also named 'a'." in refusal(capsys)
    write(*[{}] * 201)
    assert "a recipe may have 200 phases, and this has 201." in refusal(capsys)
    write({"name": "warm"})
    assert "Did you mean 'warm'?" in refusal(capsys, "fit", "recipe.yaml", "--phases.worm.trainer.max_steps=1")


@pytest.mark.parametrize(("text", "cause"), [("{", "is damaged"), ('{"version": 2}', "Upgrade lightning-wse")])
def test_a_record_that_cannot_be_read_is_left_alone(capsys, text, cause):
    write({}, {})
    Path("out").mkdir()
    Path("out/phases.json").write_text(text)
    assert cause in refusal(capsys)
    assert Path("out/phases.json").read_text() == text


def test_the_plan_is_what_the_run_holds(capsys):
    sgd = {"class_path": "torch.optim.SGD", "init_args": {"momentum": 0.9}}
    write(
        {},
        {"freeze": ["body.0.*"], "optimizer": sgd},
        model={"class_path": "phase_models.Net", "init_args": {"width": 1024, "depth": 2}},
    )
    command("plan", "recipe.yaml", "--json")
    plans = json.loads(capsys.readouterr().out)["phases"]
    assert not Path("out").exists()
    layer = 1024 * 1025
    assert [each["parameters"] - each["trainable_parameters"] for each in plans] == [0, layer]
    for plan, seen in zip(plans, fit("--trainer.strategy.memoryx=disk"), strict=True):
        assert plan["memoryx_bytes"] == pytest.approx(seen["held"], rel=0.01)


SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=5)
SCALARS |= st.sampled_from(["1e-05", "2026-01-01", "null", "<<", "1_0e3"])
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner) | st.dictionaries(st.text(max_size=3), inner), max_leaves=8
)


@given(st.dictionaries(st.text(max_size=3), VALUES, max_size=3))
def test_a_written_recipe_reads_back_however_it_is_saved(document):
    text = _yaml.dump(document)
    assert _yaml.load(text.encode()) == document
    assert _yaml.load(text.replace("\n", "\r\n").encode("utf-8-sig")) == document


@given(st.floats(allow_nan=False, allow_infinity=False))
def test_a_number_is_a_number_as_python_prints_it(number):
    assert _yaml.load_value(repr(number)) == number == yaml.safe_load(_yaml.dump({"n": number}))["n"]
