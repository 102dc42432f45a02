"""The decoder and the loader against recorded runs of Model Zoo 2.4."""

import json

import h5py
import hdf5plugin  # noqa: F401 (registers the checkpoints' compression filter)
import lightning as L
import pytest
import torch
import yaml

from lightning_wse.data import GptHDF5MapDataProcessor, HDF5DataModule
from lightning_wse.models import LanguageModel


def load(run, checkpoint):
    config = yaml.safe_load((run / "params.yaml").read_text())["trainer"]["init"]["model"]
    del config["name"]
    module = LanguageModel(**config)
    with h5py.File(run / checkpoint) as file:
        state = {
            key.removeprefix("model."): torch.from_numpy(file[key][()]) for key in file if key.startswith("model.")
        }
    module.load_state_dict(state)
    return module, json.loads((run / "expected.json").read_text())


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_first_step(shared, name):
    run = shared / "golden/runs" / name
    module, expected = load(run, "checkpoint_0.mdl")
    phase = expected["phases"][0]
    batch = next(iter(GptHDF5MapDataProcessor(data_dir=run / "data/train", batch_size=8).create_dataloader()))

    logits = module.model.logits(batch["input_ids"])[0, :, :16]
    assert logits[0].tolist() == pytest.approx(phase["first_batch_logits"]["first_position"], abs=2e-5)
    assert logits[-1].tolist() == pytest.approx(phase["first_batch_logits"]["last_position"], abs=2e-5)

    loss = module(batch)
    loss.backward()
    norms = {key: parameter.grad.norm().item() for key, parameter in module.named_parameters()}
    assert loss.item() == pytest.approx(expected["steps"][0]["loss"], abs=2e-5)
    assert norms == pytest.approx(phase["first_step_grad_norms"], rel=1e-4, abs=1e-7)
    assert list(norms) == list(phase["first_step_grad_norms"])


def test_final_validation(shared):
    run = shared / "golden/runs/llama"
    module, expected = load(run, "checkpoint_20.mdl")
    data = HDF5DataModule(val=GptHDF5MapDataProcessor(data_dir=run / "data/val", batch_size=8))
    trainer = L.Trainer(accelerator="cpu", logger=False, enable_progress_bar=False, limit_val_batches=4)
    [result] = trainer.validate(module, data, verbose=False)
    assert result["val_loss"] == pytest.approx(expected["evals"][0]["loss"], abs=2e-5)
    assert result["val_perplexity"] == pytest.approx(expected["evals"][0]["perplexity"], rel=2e-5)
