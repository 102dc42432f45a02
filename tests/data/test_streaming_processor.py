import json

import h5py
import numpy as np
import pytest
import torch
import yaml
from token_files import numbered, numbers, write

from lightning_wse.data import GptHDF5DataProcessor
from lightning_wse.data._registry import PROCESSORS


def streaming(data_dir, **options):
    return GptHDF5DataProcessor(**{"data_dir": data_dir, "batch_size": 4, "shuffle": False, **options})


def test_shuffle_spans_all_files_and_resumes_at_the_next_sample(tmp_path):
    write(tmp_path / "a.h5", numbered(0, 12))
    write(tmp_path / "b.h5", numbered(12, 24))
    processor = streaming(tmp_path, shuffle=True, shuffle_seed=3)
    whole = numbers(processor.create_dataloader())
    assert np.ravel(whole).tolist() == torch.randperm(24, generator=torch.Generator().manual_seed(3)).tolist()
    first, second = processor.create_dataloader(), processor.create_dataloader()
    next(iter(first))
    second.load_state_dict(first.state_dict())
    assert numbers(second)[:5] == whole[1:]


def test_shuffle_buffer_is_named_as_having_no_effect(tmp_path):
    write(tmp_path / "a.h5", numbered(0, 8))
    assert streaming(tmp_path).notices() == []
    processor = streaming(tmp_path, shuffle_buffer=2)
    assert processor.notices() == ["shuffle_buffer"]
    with pytest.warns(UserWarning, match="shuffle_buffer has no effect"):
        assert numbers(processor.create_dataloader()) == [[0, 1, 2, 3], [4, 5, 6, 7]]
    with pytest.raises(ValueError, match="shuffle_buffer must be an integer"):
        streaming(tmp_path, shuffle_buffer="many")


def test_features_name_the_rows_of_a_single_folder(tmp_path):
    write(tmp_path / "a.h5", numbered(0, 4))
    (tmp_path / "data_params.json").write_text(json.dumps({"features": ["labels", "input_ids", "attention_mask"]}))
    for data_dir, expected in [(tmp_path, (1000, 2000, 0)), ([tmp_path], (0, 1000, 2000))]:
        batch = next(iter(streaming(data_dir).create_dataloader()))
        assert tuple(batch[name][0, 0] for name in ("input_ids", "attention_mask", "labels")) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [('{"features": ["input_ids", "labels"]}', "features in .* rows of a.h5 must be"), ("{", "json is not JSON")],
)
def test_bad_features_are_refused(tmp_path, text, message):
    write(tmp_path / "a.h5", numbered(0, 4))
    (tmp_path / "data_params.json").write_text(text)
    with pytest.raises(ValueError, match=message):
        streaming(tmp_path).create_dataloader()


def test_reads_model_zoos_packed_output(shared):
    folder = shared / "golden/preprocessing/pretraining_vsl/output"
    with h5py.File(min(folder.glob("*.h5"))) as file:
        sample = file["data"][0]
    features = json.loads((folder / "data_params.json").read_text())["features"]
    batch = next(iter(streaming(folder, batch_size=1, use_vsl=True).create_dataloader()))
    assert [batch[name][0].tolist() for name in features] == sample.tolist()


def test_takes_every_loader_section_of_the_corpus(shared):
    def sections(node):
        if isinstance(node, dict) and node.get("data_processor") in PROCESSORS:
            yield dict(node)
        elif isinstance(node, (dict, list)):
            for child in node.values() if isinstance(node, dict) else node:
                yield from sections(child)

    streaming_files = set()
    for path in (shared / "corpus/modelzoo-2.4").rglob("*.yaml"):
        if "GptHDF5" in (text := path.read_text()):
            for section in sections(yaml.safe_load(text)):
                processor = PROCESSORS[section.pop("data_processor")](**section)
                assert processor.notices() == []
                if isinstance(processor, GptHDF5DataProcessor):
                    streaming_files.add(path)
    assert len(streaming_files) == 11
