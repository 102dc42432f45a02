"""Every loader goes on at the exact sample, whatever else changes."""

import itertools

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks, rank
from raw_files import preprocess, texts, write

from lightning_wse import data


def read(is_rank, name, options, state, batches):
    """This rank's batches, and the state after them."""
    if is_rank:
        dist.init_process_group("gloo", rank=rank(), world_size=2)
    loader = getattr(data, name)(**options).create_dataloader()
    if state:
        loader.load_state_dict(state)
    passes = itertools.chain.from_iterable(itertools.repeat(loader))
    return [each["input_ids"] for each in itertools.islice(passes, batches)], loader.state_dict()


@pytest.mark.usefixtures("tokenizer")
@pytest.mark.parametrize("name", ["GptHDF5MapDataProcessor", "GptHDF5DataProcessor", "RawDatasetProcessor"])
def test_batch_size_workers_and_ranks_may_change(tmp_path, name):
    assert len(preprocess(write(texts(12)), "--write_chunk_size=2")) < 20
    raw = {"source": tmp_path / "raw.jsonl", "tokenizer": tmp_path / "tok", "max_sequence_length": 32}
    raw["cache_dir"] = tmp_path / "cache"
    options = (raw if "Raw" in name else {"data_dir": tmp_path / "out"}) | {"shuffle": True}
    # The ranks come first, so that they also race to fill the cache.
    (left, state), (right, same) = on_ranks(read, True, name, options | {"batch_size": 4}, None, 3)
    assert state == same
    second, state = read(False, name, options | {"batch_size": 5, "num_workers": 2}, state, 3)
    third, _ = read(False, name, options | {"batch_size": 3}, state, 4)
    expected, _ = read(False, name, options | {"batch_size": 1}, None, 39)
    first = itertools.chain(*zip(left, right, strict=True))
    assert torch.equal(torch.cat([*first, *second, *third]), torch.cat(expected))
