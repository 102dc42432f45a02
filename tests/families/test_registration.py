"""A user's own classes, by import path and by entry point. The module and the file are those of docs/extending.md."""

import json
import re
import sys
from pathlib import Path

import pytest
import torch
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

import lightning_wse
from lightning_wse import registry
from lightning_wse.cli import main
from lightning_wse.formats import load_mdl

PAGE = (Path(__file__).parents[2] / "docs/extending.md").read_text()
BLOCKS = dict(re.findall(r"^```(\w+)\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL))


@pytest.fixture(autouse=True)
def _project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("site").mkdir()
    Path("site/my_project.py").write_text(BLOCKS["python"])
    Path("params.yaml").write_text(BLOCKS["yaml"])
    monkeypatch.syspath_prepend(tmp_path / "site")
    yield
    sys.modules.pop("my_project", None)


def install(package, text):
    folder = Path(f"site/{package}-1.0.dist-info")
    folder.mkdir()
    (folder / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1.0\n")
    (folder / "entry_points.txt").write_text(text)


def install_the_example():
    install("sums", re.sub(r'project\.entry-points\.|"', "", BLOCKS["toml"]))


def naming(model, processor="my_project.Sums"):
    text = BLOCKS["yaml"].replace("my_project.Regressor", model).replace("my_project.Sums", processor)
    Path("params.yaml").write_text(text)
    return "params.yaml"


def output(capsys, *args):
    capsys.readouterr()
    assert main(args) == 0
    return capsys.readouterr().out


def refusal(capsys, *args):
    capsys.readouterr()
    assert main(args) == 2
    return capsys.readouterr().err


@pytest.mark.slow
def test_entry_points_train_as_import_paths_do_and_resume():
    install_the_example()
    saving = "--trainer.init.checkpoint.steps=10"
    assert main(["fit", "params.yaml", "-o", "whole", saving]) == 0
    for steps in ("10", "20"):
        assert main(["fit", naming("regressor", "Sums"), "-o", "parts", saving, "--max_steps", steps]) == 0
    whole, parts = (load_mdl(f"{each}/checkpoint_20.mdl")["model"] for each in ("whole", "parts"))
    torch.testing.assert_close(parts, whole, rtol=0, atol=0)


def test_entry_points_are_listed_unimported_and_named_in_a_file(capsys):
    install_the_example()
    listed = json.loads(output(capsys, "model", "list", "--json"))
    assert {"name": "regressor", "class": "my_project.Regressor", "package": "sums", "clashes": False} in listed
    assert "my_project" not in sys.modules
    assert "width: int = 32\n    Of the hidden layer." in output(capsys, "model", "info", "regressor")
    recipe = yaml.safe_load(output(capsys, "config", "convert", naming("regressor", "Sums")))
    assert recipe["model"]["init_args"]["model"] == {"class_path": "my_project.Regressor", "init_args": {"width": 16}}
    assert recipe["data"]["init_args"]["train"]["class_path"] == "my_project.Sums"


def test_a_loaders_section_serves_python_as_it_is():
    section = {"data_processor": "my_project:Sums", "batch_size": 3, "mixed_precision": True}
    with pytest.warns(UserWarning, match="no effect here: mixed_precision"):
        loader = lightning_wse.DataLoader(registry.get_data_processor(section["data_processor"]), **section)
    assert next(iter(loader))["x"].shape == (3, 4)


PLAIN = """
import dataclasses

import torch

from my_project import NoisySums, Regressor


class Keywords:
    def __init__(self, batch_size, count=8, shuffle=False):
        x = torch.from_numpy(NoisySums(count).x)
        self.arguments = [{"x": each, "y": each.sum()} for each in x], batch_size, shuffle

    def create_dataloader(self):
        return torch.utils.data.DataLoader(*self.arguments)


@dataclasses.dataclass
class Config:
    batch_size: int
    count: int = 8
    shuffle: bool = False


class Configured(Keywords):
    def __init__(self, config: Config):
        super().__init__(config.batch_size, config.count, config.shuffle)


class Generating(Keywords):
    def __init__(self, params):
        super().__init__(**params)

    def create_dataloader(self):
        yield from super().create_dataloader()


class Net(Regressor):
    def __init__(self, params):
        super().__init__(width=params["width"])
"""


@pytest.fixture
def plain():
    Path("site/zoo_style.py").write_text(PLAIN)
    yield
    sys.modules.pop("zoo_style", None)


@pytest.mark.slow
@pytest.mark.usefixtures("plain")
def test_classes_in_model_zoos_style_train_alike_and_resume(capsys):
    saving, weights = "--trainer.init.checkpoint.steps=10", []
    for name in ("Keywords", "Configured", "Generating"):
        assert main(["fit", naming("zoo_style.Net", f"zoo_style.{name}"), "-o", name, saving]) == 0
        weights.append(load_mdl(f"{name}/checkpoint_20.mdl")["model"])
    file = naming("my_project.Regressor", "zoo_style.Keywords")
    for steps in ("10", "20"):
        assert main(["fit", file, "-o", "parts", saving, "--max_steps", steps]) == 0
    torch.testing.assert_close(weights, [load_mdl("parts/checkpoint_20.mdl")["model"]] * 3, rtol=0, atol=0)
    assert json.loads(output(capsys, "plan", file, "--json"))["phases"][0]["projection"]["samples_per_second"] > 0
    [timed] = json.loads(output(capsys, "data_processor", "benchmark", file, "--json"))["loaders"]
    assert (timed["data_processor"], timed["samples"]) == ("Keywords", 128)


@pytest.mark.usefixtures("plain")
@pytest.mark.parametrize("name", ["Keywords", "Configured"])
def test_the_keys_of_a_plain_processor_are_checked(name, capsys):
    file = naming("my_project.Regressor", f"zoo_style.{name}")
    message = refusal(capsys, "config", "validate", file, "--trainer.fit.train_dataloader.cont=1")
    assert "trainer.fit.train_dataloader: cont: unknown key. Did you mean 'count'?" in message
    with pytest.raises(ValueError, match="batch_size: this key is required"):
        lightning_wse.data.PlainProcessor(processor=f"zoo_style.{name}")


def test_a_clash_stops_only_that_name(capsys):
    install(
        "one", "[lightning_wse.models]\ngpt2 = my_project:Regressor\nnet = my_project:Regressor\nok = torch.nn:GELU"
    )
    install("two", "[lightning_wse.models]\nnet = torch.nn:Linear\nok = torch.nn:GELU")
    message = refusal(capsys, "config", "validate", naming("net"))
    assert (
        "model.name: the model name 'net' is taken by one (my_project:Regressor) and two (torch.nn:Linear)" in message
    )
    assert "taken by lightning-wse (" in refusal(capsys, "model", "info", "gpt2")
    assert registry.get_model("ok") is torch.nn.GELU
    assert registry.get_model("llama") is lightning_wse.models.Gpt2Model
    marked = {line.split()[0] for line in output(capsys, "model", "list").splitlines() if "clash" in line}
    assert marked == {"gpt2", "net"}


@pytest.mark.parametrize(
    ("target", "cause"),
    [
        ("absent_module:Net", "No module named 'absent_module'"),
        ("my_project:Absent", "no attribute 'Absent'"),
        ("failing:Net", "RuntimeError: needs a licence"),
        ("my_project:Sums", "must be a subclass of torch.nn.Module"),
        ("my_project", "must be a subclass of torch.nn.Module"),
    ],
)
def test_a_broken_entry_point_names_its_package(target, cause, capsys):
    Path("site/failing.py").write_text("raise RuntimeError('needs a licence')")
    install("faulty", f"[lightning_wse.models]\nnet = {target}")
    message = refusal(capsys, "config", "validate", naming("net"))
    assert f"the entry point `net = {target}` of faulty" in message
    assert cause in message
    assert "faulty" in output(capsys, "model", "list")


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["my_projekt.Regressor"], "model.name: my_projekt.Regressor: there is no module my_projekt."),
        (["my_project.Regresor"], "unknown class. Did you mean 'Regressor'?"),
        (["models/my_project.py"], "is not an import path"),
        (["my_project:Regressor", "my_project.NoisySums"], "must be a subclass of lightning_wse.data.DataProcessor"),
        (["my_project:Regressor", "Sums"], "an entry point in the group lightning_wse.data_processors"),
    ],
)
def test_a_wrong_name(names, message, capsys):
    assert message in refusal(capsys, "config", "validate", naming(*names))


def test_a_fault_in_the_users_module_keeps_its_traceback():
    Path("site/my_project.py").write_text("import absent_dependency")
    with pytest.raises(ModuleNotFoundError, match="absent_dependency"):
        main(["config", "validate", "params.yaml"])


@settings(max_examples=40)
@given(st.one_of(st.text("qz_.:/ 1é\0", max_size=8), st.integers(), st.lists(st.integers(), max_size=1)))
def test_any_other_name_is_a_value_error(name):
    with pytest.raises(ValueError, match=r"no model named|not an import path|there is no module"):
        registry.get_model(name)
