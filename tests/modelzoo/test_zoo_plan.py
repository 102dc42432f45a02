"""`plan` and `compile_only`, as a user runs them."""

import json
from html.parser import HTMLParser
from pathlib import Path

import lightning as L
import pytest
import torch
import yaml
from zoo_files import folder, run, save, write  # noqa: F401

from lightning_wse.cli import main

pytestmark = pytest.mark.usefixtures("folder")


def planned(capsys, *args):
    capsys.readouterr()
    run("plan", *args, "--json")
    return json.loads(capsys.readouterr().out)["phases"]


def gpt3(**init):
    """GPT-3 2.7B, of which one CS-2 has been measured at 46.6 samples a second."""
    model = {"name": "gpt3", "hidden_size": 2560, "num_hidden_layers": 32, "num_heads": 32, "filter_size": 10240}
    init = {"model": model | {"max_position_embeddings": 2048}, "optimizer": {"AdamW": {}}} | init
    loader = {"data_processor": "GptHDF5MapDataProcessor", "data_dir": "absent", "batch_size": 128}
    return save({"trainer": {"init": {"loop": {"max_steps": 1000}} | init, "fit": {"train_dataloader": loader}}})


def test_a_file_is_projected_without_its_data(capsys):
    (plan,) = planned(capsys, gpt3(), "--system", "CS-2")
    one = plan["projection"]
    low, high = one["samples_per_second_range"]
    assert (low < 46.6 < high, one["unbacked"], one["limited_by"]) == (True, [], "compute")
    assert one["tokens_per_second"] == pytest.approx(2048 * 128 / one["step_seconds"])
    assert one["seconds_to_finish"] == pytest.approx(1000 * one["step_seconds"])
    assert (plan["memoryx_bytes"], one["memoryx_bytes"]) == (16 * plan["parameters"], 20 * plan["parameters"])
    assert plan["local"]["step_seconds"] > 100 * one["step_seconds"]
    cluster = {"backend_type": "CSX", "cluster_config": {"num_csx": 4}}
    four = planned(capsys, gpt3(backend=cluster))[0]["projection"]
    assert (four["system"], four["num_csx"], four["unbacked"]) == ("CS-3", 4, ["more than two systems"])
    assert 6 < four["samples_per_second"] / one["samples_per_second"] < 8


def test_the_files_settings_reach_the_projection(capsys):
    def projection(**init):
        return planned(capsys, gpt3(**init))[0]["projection"]

    plain = projection()
    flags = [{"ScopedTrainFlags": {"csx.performance.micro_batch_size": 32}}]
    assert projection(callbacks=flags)["streamed_in_bytes"] == 4 * plain["streamed_in_bytes"]
    compression = [{"WeightCompression": {"compressions": {"format": "mx8-e4m3", "param_filter": "*"}}}]
    assert projection(callbacks=compression)["streamed_in_bytes"] == pytest.approx(plain["streamed_in_bytes"] * 33 / 64)
    assert 2 < projection(sparsity=0.75)["samples_per_second"] / plain["samples_per_second"] < 4


@pytest.mark.slow
def test_later_phases_count_their_own_steps_and_the_data_gives_the_length(capsys):
    file = write({"init.loop": {"max_steps": 4}}, {"init.loop": {"max_steps": 10}})
    first, second = planned(capsys, file, "--target_device=CSX")
    assert (first["projection"]["steps"], second["projection"]["steps"]) == (4, 6)
    assert (first["local"]["tier"], first["local"]["fits"]) == ("host", True)
    run("fit", "params.yaml", "--compile_only")
    assert capsys.readouterr().out.count("Projected on 1 x CS-3") == 2


class Own(L.LightningModule):
    def __init__(self, picky: bool = False):
        super().__init__()
        self.layer, self.picky = torch.nn.Linear(32, 64), picky

    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.ones(80, 32), batch_size=8)

    def training_step(self, batch):
        return self.layer(batch[batch.sum(1).nonzero()] if self.picky else batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def native(**keys):
    trainer = {"max_epochs": 3, "accumulate_grad_batches": 2, "strategy": {"class_path": "lightning_wse.WSEStrategy"}}
    trainer["strategy"]["init_args"] = {"device_budget": "4KiB"}
    Path("own.yaml").write_text(yaml.safe_dump({"model": "test_zoo_plan.Own", "trainer": trainer} | keys))
    return "own.yaml"


def test_any_lightning_module_is_planned(capsys):
    (plan,) = planned(capsys, native())
    own = plan["projection"]
    assert (own["batch_size"], own["steps"], own["flops_per_step"]) == (16, 15, 2 * 2 * 16 * 32 * 64)
    assert (own["tokens_per_second"], plan["local"]["tier"]) == (None, "disk")
    run("plan", "own.yaml", "--model.picky=true")
    printed = capsys.readouterr()
    assert "no projection and no step time, since its step cannot run on the meta device" in printed.err
    assert "Projected" not in printed.out


def test_names_stay_text_in_a_report_that_fetches_nothing():
    name = '<script>alert("é")</script><img src=x>'
    run("plan", native(phases=[{"name": name}]), "--html", "out/report.html")
    parser, tags, texts = HTMLParser(), [], []
    parser.handle_starttag = lambda tag, attributes: tags.extend([tag, *dict(attributes)])
    parser.handle_data = texts.append
    parser.feed(Path("out/report.html").read_text(encoding="utf-8"))
    assert {"script", "img", "link", "src", "href"}.isdisjoint(tags)
    assert (tags.count("svg"), f"Phase 1 ({name})" in texts, "2048" in texts) == (2, True, True)


@pytest.mark.parametrize(
    ("option", "expected"),
    [
        ("--system=CS-9", "there is no system 'CS-9'. Use CS-2 or CS-3."),
        ("--num_csx=17", "a batch of 16 samples cannot be split among 17 systems"),
        ("--num_csx=0", "from 1 to 2048 systems"),
        ("--html=own.yaml", "is the recipe itself"),
    ],
)
def test_a_mistake_is_named(capsys, option, expected):
    assert main(["plan", native(), option]) == 2
    assert expected in capsys.readouterr().err


def test_a_file_that_only_validates_is_planned_as_that(capsys):
    document = yaml.safe_load(Path(gpt3()).read_text())
    document["trainer"]["validate"] = {"val_dataloader": document["trainer"].pop("fit")["train_dataloader"]}
    (plan,) = planned(capsys, save(document))
    assert (plan["command"], plan["memoryx_bytes"]) == ("validate", 4 * plan["parameters"])
    assert plan["projection"]["streamed_out_bytes"] == 0
