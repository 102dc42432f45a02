"""Every kind of loader continues as it does in the plain run that never stopped."""

import functools
import itertools
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch.utilities import CombinedLoader
from resumable import SAMPLES, Busy, Job, Rows, Saver, Stream, assert_continues, check_resumes, run, shuffled
from torch.utils.data import DataLoader, DistributedSampler, WeightedRandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader

from lightning_wse.data import GptHDF5MapDataProcessor

ENDS = ("on_train_batch_end", "on_train_epoch_end")
# With six batches an epoch: a first batch, a last batch, an epoch's end, and the middle of the next epoch.
MOMENTS = (0, 5, 6, 10)


class DrawnAsNeeded:
    def __len__(self):
        return SAMPLES

    def __iter__(self):
        return (torch.randint(SAMPLES, ()).item() for _ in range(SAMPLES))


class Buckets:
    """Shuffles its own list at once, so that each order builds on the last."""

    def __init__(self):
        self.batches = [[index, index + 1] for index in range(0, SAMPLES, 2)]
        self.passes = 0

    def __len__(self):
        return len(self.batches)

    def __iter__(self):
        self.passes += 1
        random.Random(self.passes + random.randrange(100)).shuffle(self.batches)
        return iter(self.batches)


class OwnGenerator(Rows):
    def __init__(self):
        super().__init__()
        self.rng = np.random.default_rng(5)

    def __getitem__(self, index):
        return super().__getitem__(index) + self.rng.random()


class Cursor:
    """A user's stateful loader with no length, written as a generator."""

    def __init__(self):
        self.passes = self.index = self.resume_at = 0

    def __iter__(self):
        start, self.resume_at = self.resume_at, 0
        self.passes += not start
        for self.index in range(start + 1, 7):
            yield torch.full((2, 4), float(self.index * self.passes))

    def state_dict(self):
        return {"index": self.index, "passes": self.passes}

    def load_state_dict(self, state):
        self.index, self.passes = state["index"], state["passes"]
        self.resume_at = self.index


def torchdata(**options):
    return StatefulDataLoader(Rows(augment=True), batch_size=2, shuffle=True, **options)


IN_PROCESS = {
    "augmented": lambda: shuffled(augment=True),
    "loader's generator": lambda: shuffled(generator=torch.Generator().manual_seed(3)),
    "dataset's generator": lambda: DataLoader(OwnGenerator(), batch_size=2, shuffle=True),
    "weighted": lambda: shuffled(shuffle=False, sampler=WeightedRandomSampler(range(1, SAMPLES + 1), SAMPLES)),
    "set_epoch": lambda: shuffled(shuffle=False, sampler=DistributedSampler(Rows(), 1, 0)),
    "lazy sampler": lambda: shuffled(shuffle=False, sampler=DrawnAsNeeded()),
    "batch sampler": lambda: DataLoader(Rows(), batch_sampler=Buckets()),
    "no length": lambda: DataLoader(Stream(), batch_size=2),
    "list of loaders": lambda: [shuffled(augment=True), shuffled(4, augment=True)],
    "max_size": lambda: CombinedLoader([shuffled(4), DataLoader(Stream(), batch_size=2)], "max_size"),
    "stateful": Cursor,
    "stateful and not": lambda: CombinedLoader([shuffled(14), Cursor()], "min_size"),
    "torchdata": torchdata,
}
PERSISTENT = {"num_workers": 2, "persistent_workers": True}
IN_WORKERS = {
    "augmented": lambda: shuffled(augment=True, num_workers=2),
    "persistent": lambda: shuffled(augment=True, **PERSISTENT),
    "persistent, dataset's generator": lambda: DataLoader(OwnGenerator(), batch_sampler=Buckets(), **PERSISTENT),
    "lazy sampler": lambda: shuffled(shuffle=False, sampler=DrawnAsNeeded(), num_workers=1),
    "no length": lambda: DataLoader(Stream(), batch_size=2, **PERSISTENT),
    "torchdata": lambda: torchdata(**PERSISTENT),
}


@pytest.mark.parametrize("kind", IN_PROCESS)
def test_a_loader_continues(tmp_path, kind):
    check_resumes(tmp_path, lambda: Job(IN_PROCESS[kind]), ENDS, MOMENTS)


@pytest.mark.parametrize("kind", IN_WORKERS)
@pytest.mark.slow_after_first
def test_workers_continue(tmp_path, kind):
    check_resumes(tmp_path, lambda: Job(IN_WORKERS[kind]), ENDS, (0, 6, 10))


@pytest.mark.parametrize("kind", ["no length", "stateful", "torchdata"])
def test_a_loader_continues_from_before_its_first_batch(tmp_path, kind):
    hooks = ("on_train_epoch_start", "on_train_batch_start")
    check_resumes(tmp_path, lambda: Job(IN_PROCESS[kind]), hooks, (0, 1, 7, 8))


def test_persistent_workers_keep_what_they_read_beyond_a_limit(tmp_path):
    check_resumes(tmp_path, lambda: Job(IN_WORKERS["persistent"]), ENDS, (2, 4), limit_train_batches=2, max_epochs=3)


def test_an_endless_stream_continues_under_a_limit(tmp_path):
    check_resumes(tmp_path, lambda: Job(IN_PROCESS["no length"]), ENDS, limit_train_batches=3)


def test_persistent_validation_workers_continue(tmp_path):
    def validation():
        return DataLoader(Rows(8, augment=True), batch_size=2, num_workers=1, persistent_workers=True)

    check_resumes(tmp_path, lambda: Busy(validation=validation), pick=(1, 8))


def test_persistent_workers_that_started_before_fit_continue(tmp_path):
    def peeked():
        loader = shuffled(num_workers=1, persistent_workers=True)
        next(iter(loader))
        return loader

    check_resumes(tmp_path, lambda: Job(peeked), pick=(8,))


def test_token_files_continue(tmp_path):
    class Tokens(Job):
        def loss(self, batch):
            return super().loss(batch["input_ids"][:, :4] / 20)

    files = Path(__file__).parents[1] / "data" / "format_v1"
    processor = GptHDF5MapDataProcessor(data_dir=str(files), batch_size=2, shuffle=True)
    build = functools.partial(Tokens, processor.create_dataloader)
    check_resumes(tmp_path, build, ENDS, (0, 2, 3), limit_train_batches=2)


def test_reloaded_loaders_are_those_of_their_epoch(tmp_path):
    class Growing(Busy):
        def train_dataloader(self):
            return DataLoader(torch.rand(4 + self.current_epoch, 4), batch_size=2, shuffle=True)

    check_resumes(tmp_path, Growing, ENDS, (3, 5, 7, 11), reload_dataloaders_every_n_epochs=2, max_epochs=5)


def test_skipped_samples_are_not_loaded(tmp_path):
    build = functools.partial(Job, lambda: shuffled(40, augment=True))
    saver = Saver(tmp_path, "on_train_batch_end")
    unbroken = run(build, callbacks=[saver], max_epochs=1)
    resumed = run(build, resume=saver.saved[16][0], max_epochs=1)
    # The last batch that was used is read again, as a check.
    assert resumed.trainer.train_dataloader.dataset.loaded == unbroken.trainer.train_dataloader.dataset.loaded[32:]


def test_workers_do_not_load_skipped_samples(tmp_path):
    class Counted(Rows):
        def __getitem__(self, index):
            with open(tmp_path / "loads", "a") as file:
                file.write(".")
            return super().__getitem__(index)

    build = functools.partial(Job, lambda: DataLoader(Counted(40, True), batch_size=2, shuffle=True, num_workers=2))
    saver = Saver(tmp_path, "on_train_batch_end")
    unbroken = run(build, callbacks=[saver], max_epochs=1)
    (tmp_path / "loads").unlink()
    checkpoint, start = saver.saved[16]
    assert_continues(run(build, resume=checkpoint, max_epochs=1), unbroken, start)
    assert len((tmp_path / "loads").read_text()) == 8


def test_state_that_cannot_be_reached_is_reported(tmp_path):
    counter = itertools.count()

    class Drifting(Rows):
        def __getitem__(self, index):
            return super().__getitem__(index) + next(counter) / 100

    build = functools.partial(Job, lambda: DataLoader(Drifting(), batch_size=2))
    saver = Saver(tmp_path, "on_train_batch_end")
    run(build, callbacks=[saver])
    with pytest.warns(UserWarning, match="not exact: the last batch came out differently"):
        run(build, resume=saver.saved[2][0])


def test_another_batch_size_continues_at_the_same_sample(tmp_path):
    saver = Saver(tmp_path, "on_train_batch_end")
    unbroken = run(Job, callbacks=[saver], max_epochs=1)
    with pytest.warns(UserWarning, match=r"not exact: the training loaders were \[6 batches.* are \[3 batches"):
        resumed = run(lambda: Job(lambda: shuffled(batch_size=4)), resume=saver.saved[1][0], max_epochs=1)
    assert [row for event in resumed.events for row in event[2]] == [
        row for event in unbroken.events[2:] for row in event[2]
    ]
