"""What samplers, datasets and DataModules remember."""

import copy
import functools
import multiprocessing
import pickle
import random
import time

import lightning as L
import numpy as np
import pytest
import torch
from harness import make_trainer
from resumable import SAMPLES, Job, Rows, Saver, check_resumes, run, shuffled
from torch.utils.data import DataLoader, default_collate


class Reshuffling:
    def __init__(self, items):
        self.items = list(items)

    def __len__(self):
        return len(self.items)

    def __iter__(self):
        random.shuffle(self.items)
        return iter(self.items)


class Keyed(Rows):
    def __getitem__(self, key):
        return super().__getitem__({(index, "a"): index for index in range(SAMPLES)}[key])


class SharedEpoch(Rows):
    """Hugging Face's datasets keep the epoch in such a tensor, and OpenCLIP's in such a value."""

    def __init__(self):
        super().__init__()
        self._epoch, self.shared_epoch = torch.tensor(0).share_memory_(), multiprocessing.Value("i", 0)

    def set_epoch(self, epoch):
        self._epoch += epoch - self._epoch
        self.shared_epoch.value = epoch

    def __getitem__(self, index):
        return super().__getitem__(index) + self._epoch + self.shared_epoch.value


@pytest.mark.parametrize(
    "data",
    [
        lambda: DataLoader(Keyed(), 2, sampler=Reshuffling((index, "a") for index in range(SAMPLES))),
        lambda: DataLoader(Rows(), batch_sampler=Reshuffling(np.array_split(np.arange(SAMPLES), 6))),
    ],
    ids=["tuples", "arrays"],
)
def test_a_samplers_list_keeps_its_types(tmp_path, data):
    check_resumes(tmp_path, functools.partial(Job, data), pick=(5, 8))


def test_a_list_that_cannot_be_saved_is_named(tmp_path):
    batches = [range(index, index + 2) for index in range(0, SAMPLES, 2)]
    build = functools.partial(Job, lambda: DataLoader(Rows(), batch_sampler=Reshuffling(batches)))
    run(build, max_epochs=1).trainer.save_checkpoint(tmp_path / "a.ckpt")
    with pytest.warns(UserWarning, match=r"not exact: loader\.batch_sampler\.items was too long to save, or not plain"):
        run(build, resume=tmp_path / "a.ckpt")


def test_a_long_list_is_saved_compactly(tmp_path):
    saver = Saver(tmp_path, "on_train_batch_end")
    data = DataLoader(Rows(), 2, sampler=Reshuffling(range(50_000)))
    run(lambda: Job(lambda: data), callbacks=[saver], limit_train_batches=2)
    assert saver.saved[2][0].stat().st_size < 100_000 + 5 * 50_000


def test_a_long_list_in_a_worker_does_not_slow_each_batch():
    class Timed(Rows):
        def __getitem__(self, index):
            return torch.full((4,), time.process_time())

    dataset = Timed(20)
    dataset.negative_sampler = Reshuffling(range(900_000))
    events = run(lambda: Job(lambda: DataLoader(dataset, num_workers=1)), max_epochs=1).events
    # The worker's CPU seconds. Serializing the list takes about 0.1 each time.
    assert events[-1][2][0][0] - events[1][2][0][0] < 0.5


def test_an_epoch_in_shared_memory_continues(tmp_path):
    class Announcing(Job):
        def on_train_epoch_start(self):
            self.trainer.train_dataloader.dataset.set_epoch(self.current_epoch)

    build = functools.partial(Announcing, lambda: DataLoader(SharedEpoch(), 4))
    check_resumes(tmp_path, build, pick=(4,))

    class Ahead(Job):
        def on_train_epoch_end(self):
            self.trainer.train_dataloader.dataset.set_epoch(self.current_epoch + 1)

    build = functools.partial(Ahead, lambda: DataLoader(SharedEpoch(), 4, num_workers=1, persistent_workers=True))
    check_resumes(tmp_path, build, ("on_train_epoch_end",), pick=(1,), max_epochs=3)


def test_a_loader_with_workers_can_be_copied_during_fit():
    copies = []

    class Copying(Job):
        def on_train_epoch_end(self):
            loader = self.trainer.train_dataloader
            copies.extend([copy.deepcopy(loader), pickle.loads(pickle.dumps(loader))])

    run(lambda: Copying(lambda: shuffled(num_workers=1, worker_init_fn=abs)), max_epochs=1)
    assert [each.worker_init_fn for each in copies] == [abs, abs]


class Counting(L.LightningDataModule):
    seen = 0

    def train_dataloader(self):
        return shuffled(collate_fn=self.collate)

    def collate(self, rows):
        self.seen += len(rows)
        return default_collate(rows)

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]


def test_a_batch_that_is_read_again_counts_once(tmp_path):
    saver, data = Saver(tmp_path, "on_train_batch_end"), Counting()
    make_trainer("host", callbacks=[saver]).fit(Job(), Counting())
    make_trainer("host").fit(Job(), data, ckpt_path=saver.saved[2][0])
    assert data.seen == SAMPLES
