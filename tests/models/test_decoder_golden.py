"""The decoder against recorded runs of Model Zoo 2.4, and against its shipped files."""

import json
import warnings

import h5py
import hdf5plugin  # noqa: F401 (registers the checkpoints' compression filter)
import lightning as L
import pytest
import torch
import yaml
from jsonargparse import ArgumentParser

from lightning_wse import _summaries
from lightning_wse.data import GptHDF5MapDataProcessor, HDF5DataModule
from lightning_wse.models import LanguageModel
from lightning_wse.models._registry import ALIASES, DECODERS, IGNORED
from lightning_wse.optim import AdamW, OptimizerFactory


def model_section(path):
    """The class that a file names, and its arguments."""
    config = yaml.safe_load(path.read_text())
    trainer = config["trainer"][0]["trainer"] if isinstance(config["trainer"], list) else config["trainer"]
    keys = {ALIASES.get(key, key): value for key, value in trainer["init"]["model"].items() if key not in IGNORED}
    return DECODERS.get(keys.pop("name")), keys


def load(run, checkpoint, cls=None):
    named, keys = model_section(run / "params.yaml")
    module = (cls or named)(**keys)
    with h5py.File(run / checkpoint) as file:
        state = {
            key.removeprefix("model."): torch.from_numpy(file[key][()]) for key in file if key.startswith("model.")
        }
    module.load_state_dict(state)
    return module, json.loads((run / "expected.json").read_text())


def batches(folder):
    return iter(GptHDF5MapDataProcessor(data_dir=folder, batch_size=8).create_dataloader())


@pytest.mark.parametrize("name", ["llama", "gpt2", "gpt3_mup", "btlm", "mixtral"])
def test_first_step(shared, name):
    run = shared / "golden/runs" / name
    module, expected = load(run, "checkpoint_0.mdl")
    phase, step = expected["phases"][0], expected["steps"][0]
    batch = next(batches(run / "data/train"))

    logits = module.model.logits(batch["input_ids"])[0, :, :16]
    assert logits[0].tolist() == pytest.approx(phase["first_batch_logits"]["first_position"], abs=2e-5)
    assert logits[-1].tolist() == pytest.approx(phase["first_batch_logits"]["last_position"], abs=2e-5)

    summaries = {}
    with _summaries.collecting(lambda tag, value: summaries.update({tag: value.item()})):
        loss = module(batch)
    loss.backward()
    norms = {key: each.grad.norm().item() for key, each in module.named_parameters() if each.requires_grad}
    assert loss.item() == pytest.approx(step["loss"], abs=2e-5)
    assert summaries == pytest.approx(step.get("other", {}), abs=1e-6)
    assert norms == pytest.approx(phase["first_step_grad_norms"], rel=1e-4, abs=1e-7)
    assert list(norms) == list(phase["first_step_grad_norms"])

    names = {each: key for key, each in module.named_parameters()}
    groups = OptimizerFactory(AdamW)(module).param_groups
    assert [([names[each] for each in group["params"]], group.get("adjust_learning_rate")) for group in groups] == [
        (group["params"], group.get("adjust_learning_rate")) for group in phase["param_groups"]
    ]


def test_alibi_slopes(shared):
    run = shared / "golden/runs/btlm"
    cls, keys = model_section(run / "params.yaml")
    name = "model.embedding_layer.position_embed_helper.slopes"
    assert torch.equal(cls(**keys).state_dict()[name], load(run, "checkpoint_0.mdl")[0].state_dict()[name])


def test_final_validation(shared):
    run = shared / "golden/runs/llama"
    module, expected = load(run, "checkpoint_20.mdl", LanguageModel)
    data = HDF5DataModule(val=GptHDF5MapDataProcessor(data_dir=run / "data/val", batch_size=8))
    trainer = L.Trainer(accelerator="cpu", logger=False, enable_progress_bar=False, limit_val_batches=4)
    [result] = trainer.validate(module, data, verbose=False)
    golden = {name: expected["evals"][0][name] for name in ("loss", "perplexity", "accuracy")}
    assert result == pytest.approx({f"val_{name}": value for name, value in golden.items()}, rel=5e-6)

    wrapper = load(run, "checkpoint_20.mdl")[0].eval()
    for _, batch in zip(range(4), batches(run / "data/val"), strict=False):
        wrapper(batch)
    found = {name: metric.compute().item() for name, metric in wrapper.eval_metrics().items()}
    assert found == pytest.approx(
        {"eval/lm_perplexity": golden["perplexity"], "eval/accuracy": golden["accuracy"]}, 2e-5
    )


def test_every_shipped_decoder_parses_and_has_its_parameter_count(shared):
    counts = json.loads((shared / "golden/parameter-counts.json").read_text())["parameters"]
    corpus = shared / "corpus/modelzoo-2.4"
    paths = [path for name in DECODERS for path in sorted(corpus.glob(f"{name}/*.yaml"))]
    parsers = {cls: ArgumentParser(exit_on_error=False) for cls in set(DECODERS.values())}
    for cls, parser in parsers.items():
        parser.add_class_arguments(cls, "model")
    found = {}
    for path in paths:
        cls, keys = model_section(path)
        with torch.device("meta"), warnings.catch_warnings():
            warnings.simplefilter("error")
            module = parsers[cls].instantiate(parsers[cls].parse_object({"model": keys})).model
        found[str(path.relative_to(corpus))] = sum(each.numel() for each in module.parameters())
    assert len(found) == 45
    assert found == {name: counts[name] for name in found}
