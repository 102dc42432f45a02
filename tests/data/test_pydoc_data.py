from pydoc_data.topics import topics

import h5py
import numpy as np
import pytest

from lightning_wse.data import PydocDataModule


def prepare(root, length=64):
    PydocDataModule(data_dir=root, batch_size=4, max_sequence_length=length).prepare_data()


def read(root, split):
    with h5py.File(root / split / "pydoc.h5") as file:
        assert dict(file.attrs) == {"n_examples": len(file["data"]), "lightning_wse_format": 1}
        return file["data"][()]


def test_splits_are_disjoint_paragraphs_of_the_documentation(tmp_path):
    prepare(tmp_path)
    paragraphs = {}
    for split in ("train", "val"):
        inputs, mask, labels = (row.flatten() for row in read(tmp_path, split).transpose(1, 0, 2))
        assert mask.all()
        np.testing.assert_array_equal(inputs[1:], labels[:-1])
        paragraphs[split] = {line.decode() for line in bytes(inputs.tolist()).split(b"\n")[:-1]}
    assert not paragraphs["train"] & paragraphs["val"]
    assert 8 < len(paragraphs["train"]) / len(paragraphs["val"]) < 10
    source = " ".join(" ".join(topics.values()).split())
    assert all(paragraph in source for paragraph in paragraphs["val"])


def test_files_are_rewritten_only_when_wrong(tmp_path):
    prepare(tmp_path)
    train, val = tmp_path / "train/pydoc.h5", tmp_path / "val/pydoc.h5"
    written, expected = train.stat().st_mtime_ns, read(tmp_path, "val")
    val.write_bytes(val.read_bytes()[:5000])
    prepare(tmp_path)
    assert train.stat().st_mtime_ns == written
    np.testing.assert_array_equal(read(tmp_path, "val"), expected)
    prepare(tmp_path, length=32)
    assert read(tmp_path, "train").shape[2] == 32
    assert sorted(path for path in tmp_path.rglob("*") if path.is_file()) == [train, val]


def test_bad_arguments(tmp_path):
    with pytest.raises(ValueError, match="a split has only"):
        prepare(tmp_path, length=10**7)
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match="Choose a data_dir that is writable"):
        prepare(tmp_path / "file")
