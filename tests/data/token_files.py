"""Token files whose samples tell their own numbers."""

import h5py
import numpy as np

from lightning_wse.data import GptHDF5MapDataProcessor


def write(path, data, name="data", **options):
    path.parent.mkdir(exist_ok=True)
    with h5py.File(path, "w") as file:
        file.create_dataset(name, data=data, **options)


def numbered(start, stop, rows=3, length=4):
    """Sample n holds n in its first row, n + 1000 in its second, and so on."""
    return np.arange(start, stop)[:, None, None] + 1000 * np.arange(rows)[:, None] + np.zeros(length, int)


def open_loader(data_dir, batch_size=4, **options):
    return GptHDF5MapDataProcessor(data_dir=data_dir, batch_size=batch_size, **options).create_dataloader()


def numbers(batches):
    return [batch["input_ids"][:, 0].tolist() for batch in batches]
