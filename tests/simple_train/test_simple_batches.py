"""The fields that decide what each step reads."""

import h5py
import lightning as L
import numpy as np
import pytest
import torch
from simple_runs import LENGTH, Stop, assert_equal, batch_of, holding, llama, run, samples
from torch.utils.data import DataLoader, WeightedRandomSampler

from lightning_wse.data import GptHDF5MapDataProcessor, HDF5DataModule, PydocDataModule
from lightning_wse.models import LanguageModel

RAMP = [{"start": 0, "value": 2}, {"start": 2, "value": 6}, {"start": 5, "value": 4}]


def corpus(folder, **options):
    folder.mkdir(exist_ok=True)
    if not (path := folder / "tokens.h5").exists():
        with h5py.File(path, "w") as file:
            file["data"] = np.arange(400, dtype=np.int32) % 31
    return HDF5DataModule(train=GptHDF5MapDataProcessor(data_dir=folder, batch_size=1, **options))


def test_each_step_reads_what_follows_the_last_across_epochs():
    seen = run(train_batch_size=RAMP, num_train_steps=7)
    assert [*map(len, seen.batches)] == [2, 2, 6, 6, 6, 4, 4]
    assert [number for batch in seen.batches for number in batch] == [*range(22), *range(8)]


def test_data_seed_changes_the_order_and_nothing_else():
    first, again, other = (run(data_seed=seed, num_train_steps=2) for seed in (3, 3, 4))
    assert first.batches == again.batches != other.batches
    assert first.batches[0] == torch.randperm(22, generator=torch.Generator().manual_seed(3))[:4].tolist()
    assert_equal(first.first, other.first)
    shuffled = run(data=DataLoader(samples(), shuffle=True), trainer={"seed": 3}, num_train_steps=2)
    assert shuffled.batches == first.batches


@pytest.mark.slow_after_first
@pytest.mark.parametrize(("path", "kind"), [("disk", "tokens"), ("disk", "loader"), ("plain", "tokens")])
def test_a_resumed_ramp_reads_the_same_samples(tmp_path, path, kind):
    def fit(folder, *callbacks, **fields):
        data = corpus(tmp_path / "data") if kind == "tokens" else None
        model = llama(dropout_rate=0.1 * (path != "plain"))
        fields = {"train_batch_size": RAMP, "num_train_steps": 7, "data_seed": 1, **fields}
        return run(
            tmp_path / folder, model, data, path=path, callbacks=callbacks, trainer={"save_interval": 1e-9}, **fields
        )

    unbroken = fit("unbroken")
    with pytest.raises(InterruptedError):
        fit("broken", Stop(3))
    resumed = fit("broken")
    assert resumed.batches == unbroken.batches[3:]
    assert_equal(resumed.weights[-1], unbroken.weights[-1])


def test_a_finished_run_can_be_extended_with_another_schedule(tmp_path):
    run(tmp_path, path="host", train_batch_size=2, num_train_steps=3)
    assert run(tmp_path, path="host", train_batch_size=2, num_train_steps=3).batches == []
    longer = run(
        tmp_path, path="host", train_batch_size=[{"start": 0, "value": 3}, {"start": 4, "value": 1}], num_train_steps=5
    )
    assert longer.batches == [[6, 7, 8], [9]]


@pytest.mark.filterwarnings("error:Resuming from")
def test_a_run_that_is_only_extended_resumes_exactly(tmp_path):
    options = {"path": "host", "model": llama(dropout_rate=0.1), "train_batch_size": RAMP, "lr_schedule": "constant"}
    run(tmp_path, num_train_steps=3, **options)
    assert_equal(run(tmp_path, num_train_steps=6, **options).weights, run(num_train_steps=6, **options).weights[3:])


def test_train_seq_len(tmp_path):
    assert run(data=corpus(tmp_path), num_train_steps=1).length == 16
    assert run(data=corpus(tmp_path, max_sequence_length=6), num_train_steps=1).length == 6
    seen = run(data=corpus(tmp_path), train_seq_len=5, num_train_steps=1)
    assert (seen.length, seen.batches) == (5, [[0, 5, 10, 15]])
    text = PydocDataModule(data_dir=tmp_path / "text", batch_size=4)
    assert (
        run(model=llama(vocab_size=256), data=text, train_seq_len=12, num_train_steps=1, max_eval_batches=1).length
        == 12
    )
    assert run(train_seq_len=LENGTH, num_train_steps=1).length == LENGTH


@pytest.mark.parametrize(
    ("options", "length", "message"),
    [
        ({}, 17, "17, and the model has 16 positions"),
        ({"max_sequence_length": 6}, 5, "5, and the data has max_sequence_length=6"),
        (None, 5, "the first sample has 8 tokens"),
    ],
)
def test_a_length_that_cannot_be_had_is_refused(tmp_path, options, length, message):
    with pytest.raises(ValueError, match=message):
        run(data=None if options is None else corpus(tmp_path, **options), train_seq_len=length)


@pytest.mark.parametrize("path", ["plain", "disk"])
def test_micro_batches_give_the_plain_mean_of_their_losses(path):
    descent = {"class_path": "SGD", "learning_rate": 1, "warmup": 0, "lr_schedule": "constant", "max_grad_norm": 0}
    seen = run(path=path, train_batch_size=6, per_device_parallelism=2, num_train_steps=1, optimizer_config=descent)
    module = holding(seen.first)
    loss = sum(module(batch_of(samples()[start : start + 2])) for start in (0, 2, 4)) / 3
    loss.backward()
    assert (
        seen.losses == [pytest.approx(loss.item(), rel=1e-6)] != [pytest.approx(module(batch_of(samples()[:6])).item())]
    )
    for name, each in module.named_parameters():
        torch.testing.assert_close(seen.weights[0][name], each.detach() - each.grad)


@pytest.mark.parametrize(
    ("fields", "sizes"),
    [
        ({}, [6, 5]),
        ({"per_device_parallelism": 2}, [2, 2, 2, 2, 2, 1]),
        ({"per_device_parallelism": 2, "per_device_eval_parallelism": 4}, [4, 4, 3]),
        ({"per_device_eval_parallelism": 4, "max_eval_batches": 2}, [4, 4]),
    ],
)
def test_validation_batches(fields, sizes):
    seen = run(val=DataLoader(samples(11)), train_batch_size=RAMP[:2], num_train_steps=1, **fields)
    assert seen.validations == [(1, sizes)]


def test_a_loader_that_cannot_be_rebatched_runs_only_as_it_is():
    loader = DataLoader(samples(), batch_size=4, sampler=WeightedRandomSampler([1] + [0] * 21, 8))
    assert run(data=loader, num_train_steps=3).batches == [[0] * 4] * 3
    with pytest.raises(ValueError, match="it has a WeightedRandomSampler"):
        run(data=loader, train_batch_size=RAMP)


def test_the_users_own_hooks_still_run():
    class Data(L.LightningDataModule):
        offset = 1

        def setup(self, stage):
            self.rows = samples(self.trainer.max_steps * 2)

        def train_dataloader(self):
            return DataLoader(self.rows, batch_size=3)

        def on_after_batch_transfer(self, batch, index):
            return batch | {"input_ids": batch["input_ids"].clamp(min=self.trainer.datamodule.offset)}

    class WithData(LanguageModel):
        def train_dataloader(self):
            return DataLoader(samples(3))

    with pytest.warns(UserWarning, match="batch_size of 3 has no effect"):
        assert run(data=Data(), num_train_steps=1).batches == [[1, 1, 1, 1]]
    assert run(model=WithData(**llama().keywords), data=L.LightningDataModule(), num_train_steps=1).batches == [
        [0, 1, 2, 0]
    ]
