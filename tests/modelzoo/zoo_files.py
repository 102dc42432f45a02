"""A user's folder with a Model Zoo file, its data, and ways to read what a run left there."""

import collections
import copy
import shutil
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lightning_wse.cli import main
from lightning_wse.formats import load_mdl

TRAINER = yaml.safe_load("""
init:
  backend: {backend_type: CPU}
  seed: 1
  model:
    {name: gpt2, vocab_size: 32, hidden_size: 16, num_hidden_layers: 1, num_heads: 2, filter_size: 32,
     max_position_embeddings: 8, dropout_rate: 0.1}
  optimizer:
    AdamW: {weight_decay: 0.1}
  schedulers:
    - CosineDecayLR: {initial_learning_rate: 0.02, end_learning_rate: 0.002, total_iters: 4}
  loop: {num_steps: 4, eval_steps: 1}
  checkpoint: {steps: 2}
fit:
  train_dataloader: {data_processor: GptHDF5MapDataProcessor, data_dir: train, batch_size: 4, shuffle: true}
  val_dataloader: {data_processor: GptHDF5MapDataProcessor, data_dir: val, batch_size: 4}
""")
VAL = TRAINER["fit"]["val_dataloader"]
GONE = object()


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    shutil.copy(Path(__file__).with_name("zoo_classes.py"), "mine.py")
    write_tokens("train", seed=0)
    write_tokens("val", seed=1)
    yield tmp_path
    sys.modules.pop("mine", None)


def write_tokens(name, seed=0, samples=24, length=8, vocabulary=32, packed=False):
    tokens = np.random.default_rng(seed).integers(vocabulary, size=(samples, length + 1), dtype=np.int32)
    rows = [tokens[:, :-1], np.ones_like(tokens[:, 1:]), tokens[:, 1:]]
    if packed:
        positions = rows[1] * np.arange(length) % (length // 2)
        rows += [length // 2 - 1 - positions, positions]
    Path(name).mkdir(exist_ok=True)
    with h5py.File(f"{name}/data_0.h5", "w") as file:
        file["data"] = np.stack(rows, axis=1)
        file.attrs["n_examples"] = samples


def edited(document, changes):
    """A copy, with values put at dotted paths."""
    document = copy.deepcopy(document)
    for path, value in changes.items():
        *parents, key = path.split(".")
        inner = document
        for name in parents:
            inner = inner.setdefault(name, {})
        inner[key] = copy.deepcopy(value) if value is not GONE else None
        if value is GONE:
            del inner[key]
    return document


def write(*phases, name="params.yaml"):
    """Each phase is TRAINER with some changes."""
    trainers = [{"trainer": edited(TRAINER, changes)} for changes in phases or [{}]]
    return save(trainers[0] if len(trainers) == 1 else {"trainer": trainers}, name)


def save(document, name="params.yaml"):
    Path(name).write_text(yaml.safe_dump(document, sort_keys=False))
    return name


def run(*args):
    assert main([str(each) for each in args]) == 0


def refusal(capsys, *args):
    capsys.readouterr()
    assert main(args) == 2
    return capsys.readouterr().err.partition("lightning-wse: error: ")[2]


def events(model_dir="model_dir"):
    """`[tag]` is a list of (step, value), as TensorBoard's reader finds them."""
    found = collections.defaultdict(list)
    for path in sorted(Path(model_dir, "events").glob("events.out.tfevents.*"), key=lambda each: each.stat().st_mtime):
        reader = EventAccumulator(str(path), {"scalars": 0}, purge_orphaned_data=False).Reload()
        for tag in reader.Tags()["scalars"]:
            found[tag] += [(each.step, each.value) for each in reader.Scalars(tag)]
    return found


def values(tag, model_dir="model_dir"):
    return [value for _, value in events(model_dir)[tag]]


def saved(step, model_dir="model_dir"):
    return load_mdl(f"{model_dir}/checkpoint_{step}.mdl")
