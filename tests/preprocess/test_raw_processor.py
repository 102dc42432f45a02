"""Raw text named in a recipe."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from raw_files import preprocess, texts, write

from lightning_wse.cli import main
from lightning_wse.data import RawDatasetProcessor

pytestmark = pytest.mark.usefixtures("tokenizer")
RAW = {"source": "raw.jsonl", "tokenizer": "tok", "max_sequence_length": 32, "batch_size": 2}
MODEL = {"vocab_size": 384, "hidden_size": 8, "num_hidden_layers": 1, "num_heads": 1, "filter_size": 8}


def cached():
    return len(list(Path("cache/lightning_wse/data").iterdir()))


def rows(**options):
    loader = RawDatasetProcessor(**RAW | {"drop_last": False} | options).create_dataloader()
    return torch.cat([torch.stack(list(batch.values()), 1) for batch in loader]).numpy()


@pytest.mark.parametrize("use_vsl", [False, True])
def test_it_gives_the_commands_rows(use_vsl):
    expected = preprocess(write(texts(9)), *["--use_vsl"] * use_vsl)
    np.testing.assert_array_equal(rows(use_vsl=use_vsl), expected)


def test_the_cache_goes_by_content(capsys):
    write(texts(9))
    first = rows()
    shutil.copy("raw.jsonl", "moved.jsonl"), shutil.copytree("tok", "moved")
    capsys.readouterr()
    np.testing.assert_array_equal(rows(source="moved.jsonl", tokenizer="moved", batch_size=3), first)
    assert (cached(), capsys.readouterr().err) == (1, "")
    Path("raw.jsonl").write_text(Path("raw.jsonl").read_text().replace("sea", "sun"))
    assert not np.array_equal(rows(), first)
    rows(preprocessing={"processing": {"use_ftfy": False}})
    assert cached() == 3


def test_an_edit_to_the_users_hook_is_new_data():
    write(texts(9))
    own = {"read_hook": "own:fatal", "preprocessing": {"setup": {"mode": "pretraining"}}}
    sys.path.insert(0, ".")
    rows(**own)
    Path("own.py").write_text(Path("own.py").read_text() + "# More.\n")
    rows(**own)
    assert cached() == 2


def test_less_than_a_batch_says_so():
    write(texts(1))
    with pytest.raises(ValueError, match=r"raw\.jsonl has \d samples of 32 tokens, too few for one batch of 64"):
        rows(batch_size=64, drop_last=True)


def zoo_file(loader):
    init = {"model": MODEL, "optimizer": {"SGD": {"lr": 0.1}}, "loop": {"num_steps": 2}, "checkpoint": {"steps": 2}}
    return {"trainer": {"init": init, "fit": {"train_dataloader": {"data_processor": "RawDatasetProcessor", **loader}}}}


def native_file(loader):
    return {
        "model": {"class_path": "lightning_wse.models.LanguageModel", "init_args": MODEL},
        "optimizer": {"class_path": "torch.optim.SGD", "init_args": {"lr": 0.1}},
        "data": {
            "class_path": "lightning_wse.data.HDF5DataModule",
            "init_args": {"train": {"class_path": "lightning_wse.data.RawDatasetProcessor", "init_args": loader}},
        },
        "trainer": {"max_steps": 2, "enable_progress_bar": False},
    }


@pytest.mark.parametrize("form", [zoo_file, native_file])
def test_a_recipe_trains_from_raw_text(capsys, form):
    Path("recipe.yaml").write_text(yaml.safe_dump(form(RAW)))
    assert main(["plan", "recipe.yaml"]) == 0
    write([*texts(9), {}])
    assert main(["fit", "recipe.yaml"]) == 2
    assert "raw.jsonl, line 10: there is no field 'text'" in capsys.readouterr().err
    write(texts(9))
    assert main(["fit", "recipe.yaml"]) == 0
    assert [*Path().rglob("*.mdl"), *Path().rglob("*.ckpt")]


def test_a_streamed_dataset_is_cached_by_its_records():
    data = {"type": "huggingface", "source": "set", "split": "train", "streaming": True}
    for seed in (0, 0, 1):
        write(texts(9, seed), "set/train.jsonl")
        rows(source=None, preprocessing={"setup": {"data": data}})
    assert cached() == 2


def test_a_cache_that_lost_a_file_is_made_again():
    write(texts(9))
    small = {"preprocessing": {"processing": {"write_chunk_size": 1}}}
    first = rows(**small)
    next(Path("cache").rglob("*1.h5")).unlink()
    np.testing.assert_array_equal(rows(**small), first)
