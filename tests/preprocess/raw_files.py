"""A user's folder with raw data, and ways to read what `preprocess` left there."""

import json
import random
from pathlib import Path

import h5py
import numpy as np

from lightning_wse.cli import main

WORDS = "the a keeper lamp sea boat turns home green book wind salt glass ninety steps morning bread reef".split()  # noqa: SIM905
EOS, BOS = 0, 1


def texts(count, seed=0, longest=60):
    rng = random.Random(seed)
    return [" ".join(rng.choices(WORDS, k=rng.randint(12, longest))) + f" {number}." for number in range(count)]


def lines(records):
    return "".join(
        json.dumps({"text": each} if isinstance(each, str) else each, ensure_ascii=False) + "\n" for each in records
    )


def write(records, name="raw.jsonl"):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(lines(records), encoding="utf-8")
    return name


def arguments(source, *options, length=32, out="out"):
    common = ["--source", source, "--tokenizer", "tok", "--max_seq_length", length, "-o", out, "--processes", 1]
    return [str(each) for each in ("preprocess", *common, *options)]


def preprocess(source, *options, out="out", **more):
    assert main(arguments(source, *options, out=out, **more)) == 0
    return stored(out)


def refusal(capsys, *args, **more):
    capsys.readouterr()
    assert main(arguments(*args, **more)) == 2
    return capsys.readouterr().err.partition("lightning-wse: error: ")[2]


def stored(folder="out", name="data"):
    found = []
    for path in sorted(Path(folder).glob("*.h5")):
        with h5py.File(path) as file:
            found.append(file[name][:])
            assert file.attrs["n_examples"] == len(found[-1])
    return np.concatenate(found)


def counts(folder="out"):
    return json.loads(Path(folder, "data_params.json").read_text())["post-process"]


def learned(rows):
    """The labels that have loss."""
    return rows[..., 2, :][rows[..., 1, :] > 0].tolist()


def whole(row):
    """A row's tokens up to its last label with loss."""
    return [int(row[0, 0]), *row[2, : np.flatnonzero(row[1])[-1] + 1].tolist()]
