"""`model list|info` and `data_processor list|info|benchmark`."""

import json
import re
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
import yaml

from lightning_wse.cli import main
from lightning_wse.data import _registry as processors
from lightning_wse.models import _registry as models

NAMES = {
    "model": sorted({*models.DECODERS, *models.OTHERS}),
    "data_processor": sorted({*processors.PROCESSORS, *processors.OTHERS}),
}


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())


def output(capsys, *args):
    assert main(args) == 0
    return capsys.readouterr().out


def keys_of(capsys, *args):
    return {each.pop("name"): each for each in json.loads(output(capsys, *args, "--json"))["keys"]}


@pytest.mark.parametrize("command", NAMES)
def test_list_has_every_name(command, capsys):
    assert [each["name"] for each in json.loads(output(capsys, command, "list", "--json"))] == NAMES[command]
    assert [line.split()[0] for line in output(capsys, command, "list", "-P").splitlines()[1:]] == NAMES[command]


@pytest.mark.slow
def test_list_loads_no_library_of_a_family():
    code = "import sys, lightning_wse.cli as c; old = {*sys.modules}; c.main(['model', 'list'])\n"
    code += "assert not {each.partition('.')[0] for each in {*sys.modules} - old} - sys.stdlib_module_names"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_info_follows_the_constructor_into_its_config(capsys):
    keys = keys_of(capsys, "model", "info", "bert/classifier")
    assert keys["num_labels"]["required"]
    # The first is described two classes up, and the second has another default there.
    assert keys["num_heads"] == {
        "type": "int",
        "required": False,
        "default": 12,
        "description": "Attention heads in each block.",
    }
    assert keys["vocab_size"]["default"] == 30522
    assert '"regression"' in keys["problem_type"]["type"].split(" | ")
    assert keys_of(capsys, "model", "describe", "mixtral")["moe.num_experts"]["type"] == "int"


def test_info_of_a_processor_as_text(capsys):
    text = output(capsys, "data_processor", "info", "GptHDF5MapDataProcessor")
    assert "batch_size: int (required)\n    Samples in a batch, over all ranks.\n" in text
    assert "max_sequence_length: int | null = null\n" in text
    assert re.search("^Models: .*gpt2", text, re.MULTILINE)


@pytest.mark.slow
@pytest.mark.parametrize(("command", "name"), [(command, name) for command in NAMES for name in NAMES[command]])
def test_everything_built_in_is_described(command, name, capsys):
    report = json.loads(output(capsys, command, "info", name, "--json"))
    assert report["description"]
    assert "._" not in report["class"]
    partners, other = ("data_processors", "data_processor") if command == "model" else ("models", "model")
    assert {*NAMES[other]} >= {*report[partners]} > set()
    assert len({each["name"] for each in report["keys"]}) == len(report["keys"]) > 2
    assert "Unknown<" not in json.dumps(report)


def test_an_unknown_name_gets_the_nearest(capsys):
    assert main(["model", "info", "bert/clasifier"]) == 2
    assert "Did you mean 'bert/classifier'?" in capsys.readouterr().err


@pytest.fixture
def params():
    Path("tokens").mkdir()
    with h5py.File("tokens/a.h5", "w") as file:
        file["data"] = np.ones((20, 3, 8), dtype="int32")
    loader = {"data_processor": "GptHDF5MapDataProcessor", "data_dir": "tokens", "batch_size": 4}
    fit = {"train_dataloader": loader, "val_dataloader": loader | {"batch_size": 8, "drop_last": False}}
    Path("params.yaml").write_text(yaml.safe_dump({"trainer": {"init": {"model": {"name": "gpt2"}}, "fit": fit}}))
    return "data_processor", "benchmark", "params.yaml"


def test_benchmark_reads_each_loader(params, capsys):
    options = "--num_epochs 2 --steps_per_epoch 4 --sampling_frequency 3 --profile_activities cpu memory --json"
    train, val = json.loads(output(capsys, *params, *options.split()))["loaders"]
    assert [(each["split"], each["batches"], each["samples"]) for each in (train, val)] == [
        ("train", 8, 32),
        ("val", 6, 40),
    ]
    assert len(train["sampled_samples_per_second"]) == 3
    assert min(train["samples_per_second"], train["seconds_to_first_batch"], train["peak_rss_bytes"]) > 0
    assert train["cpu_seconds"] >= 0
    assert not Path("model_dir").exists()


@pytest.mark.slow
def test_benchmark_takes_overrides_and_workers(params, capsys):
    text = output(capsys, *params, "--trainer.fit.train_dataloader.num_workers=1", "--profile_activities", "cpu")
    assert re.search(r"Phase 1, train: GptHDF5MapDataProcessor\n .* over 5 batches with 20 samples\n.*\n.*CPU", text)


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--num_epochs=0", "--num_epochs is 0"),
        ("--trainer.fit.train_dataloader.data_dir=absent", "params.yaml: trainer.fit.train_dataloader: "),
    ],
)
def test_benchmark_refuses(option, message, params, capsys):
    assert main([*params, option]) == 2
    assert message in capsys.readouterr().err
