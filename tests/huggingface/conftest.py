import sys
from pathlib import Path

import h5py
import pytest
import torch
from hf_models import add_tokenizer, tiny


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())  # The command extends it.


@pytest.fixture
def base():
    model = tiny("llama", "base", tie_word_embeddings=True)
    add_tokenizer("base")
    tokens = torch.randint(61, (8, 13))
    Path("data").mkdir()
    with h5py.File("data/tokens.h5", "w") as file:
        file["data"] = torch.stack((tokens[:, :-1], torch.ones(8, 12), tokens[:, 1:]), 1).int().numpy()
    return model
