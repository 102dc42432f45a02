import shutil
from collections import Counter
from itertools import chain, islice

import numpy as np
import pytest
import torch
import yaml
from jsonargparse import ArgumentParser
from token_files import numbered, numbers, open_loader, write

from lightning_wse.data import GptHDF5MapDataProcessor, HDF5DataModule, PydocDataModule
from lightning_wse.data._processor import IGNORED
from lightning_wse.formats import load_mdl

MIXTURE = [{"data_dir": "a", "weight": 3}, {"data_dir": "b", "weight": 1}]


@pytest.fixture(autouse=True)
def folders(tmp_path, monkeypatch):
    """`a` holds samples 0 to 9, and `b` 100 to 109."""
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "a/x.h5", numbered(0, 10))
    write(tmp_path / "b/x.h5", numbered(100, 110))


def epoch(data_dir=None, **options):
    return list(chain(*numbers(open_loader(data_dir, drop_last=False, **options))))


def permutation(count, seed):
    return torch.randperm(count, generator=torch.Generator().manual_seed(seed)).tolist()


def test_unsorted_folders_keep_their_order():
    assert epoch(["b", "a"], sort_files=False) == [*range(100, 110), *range(10)]


def test_subsets_of_both_layouts(tmp_path):
    assert epoch("a", data_subset="0.0-0.25, .75-1") == [0, 1, 7, 8, 9]
    write(tmp_path / "corpus/x.h5", np.arange(41))
    assert epoch("corpus", data_subset="0.5-0.8", max_sequence_length=4) == [20, 24, 28]
    with pytest.raises(ValueError, match="widen data_subset"):
        epoch("a", data_subset="0.01-0.02")


def test_num_samples_sets_the_epoch():
    assert numbers(islice(open_loader("a", num_samples=6)._from_the_start(), 2)) == [[0, 1, 2, 3], [4, 5, 0, 1]]
    assert epoch("a", num_samples=6, shuffle=True, shuffle_seed=3) == permutation(10, 3)[:6]
    repeated = epoch("a", num_samples=24, shuffle=True)
    assert Counter(repeated) == Counter([*range(10), *range(10), *permutation(10, 0)[:4]])
    assert repeated[:10] != list(range(10))
    with pytest.raises(ValueError, match=r"num_samples is 11, but .* holds 10"):
        epoch("a", num_samples=11)


def test_a_mixture_follows_model_zoo(tmp_path):
    write(tmp_path / "c/x.h5", numbered(200, 900))
    mixture = [
        {"data_dir": "a", "weight": 46},
        {"data_dir": "absent", "weight": 0},
        {"data_dir": ["b"], "weight": 16, "data_subset": "0.5-1.0"},
        {"data_dir": "c", "weight": 2},  # Too light to set the length.
    ]
    # 5 samples at a weight of a quarter make 20 slots, of which `a` has 14.375 and `c` 0.625.
    slots = [*range(10), *range(4), *range(105, 110)]
    assert epoch(mixture=mixture, shuffle=True, shuffle_seed=5) == [slots[n] for n in permutation(19, 5)]
    order = np.arange(19)
    np.random.default_rng(5).shuffle(order)
    first, second = iter(slots[:14]), iter(slots[14:])
    assert epoch(mixture=mixture, shuffle_seed=5) == [next(first if slot < 14 else second) for slot in order]


def test_a_mixture_has_one_layout(tmp_path):
    write(tmp_path / "b/x.h5", numbered(0, 10, length=5))
    with pytest.raises(ValueError, match=r"b/x\.h5 holds data of shape"):
        epoch(mixture=MIXTURE)


def test_padding_counts_for_nothing():
    loader = open_loader("a", drop_last=False, pad_last=True)
    *_, last = loader
    assert last["attention_mask"][:, 0].tolist() == [1008, 1009, 0, 0]
    assert (loader.batch_size, loader.state_dict()["samples_streamed"]) == (4, 10)
    assert numbers(loader)[0] == [0, 1, 2, 3]


def test_packed_documents(tmp_path):
    write(tmp_path / "packed/x.h5", numbered(0, 4, rows=5))
    [batch] = open_loader("packed", use_vsl=True)
    assert (batch["attention_span"][1, 0], batch["position_ids"][1, 0]) == (3001, 4001)
    with pytest.raises(ValueError, match="use_vsl needs samples of five rows"):
        open_loader("a", use_vsl=True)


@pytest.mark.parametrize(("truncate", "length"), [(False, 6), (True, 4)])
def test_sink_tokens(truncate, length):
    sinks = {"name": "add_sink_tokens", "sink_token_id": 7, "num_sink_tokens": 2, "sink_token_start_pos": 1}
    batch, _ = open_loader("a", data_transforms=[{**sinks, "truncate_to_original_length": truncate}])
    for rows, own, sink in zip(batch.values(), (1, 1001, 2001), (7, 0, 7), strict=True):
        assert rows[1].tolist() == [own, sink, sink, own, own, own][:length]


def test_ids_outside_the_vocabulary_are_found_at_once(tmp_path):
    with pytest.raises(ValueError, match=r"b/x\.h5: sample 5, position 0, has the label 2105, but vocab_size is 2105"):
        open_loader(["a", "b"], vocab_size=2105)
    assert len(epoch("b", vocab_size=2105, data_subset="0-0.5")) == 5
    write(tmp_path / "corpus/1.h5", np.arange(9))
    write(tmp_path / "corpus/2.h5", np.array([1, 2, 2**32 + 1, 4]))
    with pytest.raises(ValueError, match=r"2\.h5: token 2 \(in sample 2\) has the token id 4294967297"):
        epoch("corpus", vocab_size=10, max_sequence_length=4)


@pytest.mark.parametrize("num_workers", [0, 1])
def test_an_id_that_the_scan_missed_is_a_short_error(tmp_path, num_workers):
    samples = np.zeros((50_000, 3, 2), np.int8)
    samples[:, 2], samples[130, 0, 1] = -100, -1
    write(tmp_path / "large/x.h5", samples)
    loader = open_loader("large", 64, vocab_size=5, num_workers=num_workers)
    with pytest.raises(ValueError, match=r"^\S+x\.h5: sample 130, position 1, has the token id -1, [^\n]+$"):
        list(loader)
    assert loader.state_dict()["samples_streamed"] == 128


@pytest.mark.parametrize(
    ("before", "after", "continues"),
    [
        ({"data_dir": "a"}, {"data_dir": "moved", "batch_size": 2}, True),
        ({"data_dir": "a"}, {"data_dir": "b"}, False),
        ({"data_dir": "a", "data_subset": "0-0.5"}, {"data_dir": "a", "data_subset": "0.5-1"}, False),
        ({"data_dir": "a", "shuffle": True}, {"data_dir": "a", "shuffle": True, "shuffle_seed": 1}, False),
        ({"mixture": MIXTURE}, {"mixture": MIXTURE, "batch_size": 3}, True),
        ({"mixture": MIXTURE}, {"mixture": MIXTURE, "shuffle_seed": 1}, False),
        ({"mixture": MIXTURE}, {"mixture": [{**MIXTURE[0], "weight": 1}, {**MIXTURE[1], "weight": 3}]}, False),
    ],
)
def test_only_the_same_data_carries_on(recwarn, before, after, continues):
    shutil.copytree("a", "moved")
    first, second = (open_loader(**{"data_dir": None, **options}) for options in (before, after))
    next(iter(first))
    assert (second._continues(first.state_dict()), len(recwarn)) == (continues, 0)
    second.load_state_dict(first.state_dict())
    assert (second.state_dict()["samples_streamed"], len(recwarn)) == ((4, 0) if continues else (0, 1))


def test_model_zoo_states():
    def state(**dataset):
        return {"samples_streamed": 13, "__version__": 1, "dataset": {"shuffle": False, "batch_size": 8, **dataset}}

    loader = open_loader("a")
    loader.load_state_dict(state(data_dir="./a", shuffle_seed=9))
    assert numbers(loader)[0] == [3, 4, 5, 6]
    others = [state(data_dir="b"), state(data_dir="a", shuffle=True), state(mixture_params=MIXTURE), state(), {}, None]
    assert not any(map(loader._continues, others))
    assert open_loader(None, mixture=MIXTURE)._continues(state(mixture_params=MIXTURE))


def test_a_real_checkpoint_gives_its_place(shared):
    run = shared / "golden/runs/llama"
    resumed = open_loader(run / "data/train", 8)
    resumed.load_state_dict(load_mdl(run / "checkpoint_20.mdl", entries=["dataloader"])["dataloader"])
    torch.testing.assert_close(next(iter(resumed)), next(islice(resumed._from_the_start(), 20, None)))
    assert resumed.state_dict()["samples_streamed"] == 168


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data_dir": None}, "exactly one of data_dir and mixture"),
        ({"mixture": MIXTURE}, "exactly one of data_dir and mixture"),
        ({"data_dir": None, "mixture": [{"data_dir": "a", "wieght": 1}]}, r"mixture\[0\] has data_dir, wieght"),
        ({"data_dir": None, "mixture": [{"data_dir": "a", "weight": -1}]}, r"mixture\[0\]\.weight"),
        ({"data_dir": None, "mixture": []}, "weight is above 0"),
        *[({"data_subset": text}, "data_subset is") for text in ("", "0.5", "0.5-0.2", "0-0.6,0.5-1", "0-2", "a-b")],
        ({"data_transforms": [{"name": "other"}]}, "The only transform"),
        ({"data_transforms": {"name": "add_sink_tokens"}, "use_vsl": True}, "use_vsl"),
        ({"data_transforms": {"name": "add_sink_tokens", "sink_token_id": 5}, "vocab_size": 5}, "sink_token_id is 5"),
        ({"num_samples": 0}, "num_samples must be"),
    ],
)
def test_bad_arguments_are_refused_by_the_constructor(options, message):
    with pytest.raises(ValueError, match=message):
        GptHDF5MapDataProcessor(**{"data_dir": "absent", "batch_size": 1, **options})


def test_every_shipped_loader_is_accepted(shared):
    def loaders(value):
        if isinstance(value, dict) and value.get("data_processor") == "GptHDF5MapDataProcessor":
            yield {key: item for key, item in value.items() if key not in {*IGNORED, "data_processor"}}
        elif isinstance(value, (dict, list)):
            yield from chain.from_iterable(map(loaders, value.values() if isinstance(value, dict) else value))

    texts = [path.read_text() for path in (shared / "corpus/modelzoo-2.4").rglob("*.yaml")]
    found = list(loaders([yaml.load(text, yaml.CSafeLoader) for text in texts if "GptHDF5MapDataProcessor" in text]))
    assert len([GptHDF5MapDataProcessor(**options) for options in found]) == 136


def test_a_recipe_gives_mixtures_transforms_and_several_validation_sets():
    parser = ArgumentParser(exit_on_error=False)
    parser.add_class_arguments(HDF5DataModule, "data")
    train = {"mixture": MIXTURE, "batch_size": 4, "data_transforms": [{"name": "add_sink_tokens"}]}
    val = [{"data_dir": name, "batch_size": 5} for name in "ab"]
    config = parser.parse_object({"data": {"train": train, "val": val}})
    data = parser.instantiate(parser.parse_string(parser.dump(config))).data
    assert next(iter(data.train_dataloader()))["labels"].shape == (4, 5)
    assert [numbers(loader)[0][0] for loader in data.val_dataloader()] == [0, 100]


def test_a_missing_source_is_named_by_its_place_in_the_mixture():
    mixture = [{"data_dir": name, "weight": weight} for name, weight in [("unused", 0), ("a", 1), ("absent", 1)]]
    with pytest.raises(FileNotFoundError, match=r"^train: mixture\[2\]\.data_dir .*absent does not exist"):
        HDF5DataModule(train=GptHDF5MapDataProcessor(mixture=mixture, batch_size=4)).check("fit")


@pytest.mark.parametrize("name", ["sort_files", "shuffle", "drop_last", "pad_last", "use_vsl"])
def test_text_is_not_taken_for_a_switch(name):
    with pytest.raises(ValueError, match=f"{name} must be true or false, not 'false'"):
        GptHDF5MapDataProcessor(data_dir="a", batch_size=4, **{name: "false"})


def test_check_raises_what_the_stage_would(tmp_path):
    good, absent = (GptHDF5MapDataProcessor(data_dir=name, batch_size=4) for name in ("a", "absent"))
    data = HDF5DataModule(train=good, val=[good, absent], test=good)
    data.check("test")
    with pytest.raises(FileNotFoundError, match=r"^val\[1\]: data_dir .*absent does not exist"):
        data.check("fit")
    PydocDataModule(data_dir="text", batch_size=4).check("fit")
    with pytest.raises(ValueError, match="too few for one batch"):
        PydocDataModule(data_dir="text", batch_size=1000).check("fit")
    assert not (tmp_path / "text").exists()
