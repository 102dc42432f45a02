"""English text that needs no download: the language reference behind Python's `help()`."""

import os
from pathlib import Path

import h5py
import numpy as np

from lightning_wse._checks import check_at_least
from lightning_wse.data._data_module import HDF5DataModule
from lightning_wse.data._files import FORMAT_VERSION, VERSION_ATTRIBUTE, write_samples
from lightning_wse.data._processor import GptHDF5MapDataProcessor
from lightning_wse.data._settings import check_same

_PARAGRAPHS_IN_A_RUN = 10
_VALIDATION_EVERY = 10
_LENGTH = 128


class PydocDataModule(HDF5DataModule):
    """Python's own documentation as UTF-8 bytes, for a model with `vocab_size=256`.

    A tenth of the text is held out, and serves `validate`, `test` and `predict`.

    Args:
        data_dir: Where `train/pydoc.h5` and `val/pydoc.h5` are written.
        batch_size: Samples in a batch, over all ranks.
        max_sequence_length: Bytes in a sample.
        shuffle_seed: Seed of the training order.
    """

    def __init__(
        self, *, data_dir: str | os.PathLike, batch_size: int, max_sequence_length: int = _LENGTH, shuffle_seed: int = 0
    ) -> None:
        check_at_least(1, max_sequence_length=max_sequence_length)
        root = Path(data_dir).expanduser().absolute()
        train = GptHDF5MapDataProcessor(
            data_dir=root / "train", batch_size=batch_size, shuffle=True, shuffle_seed=shuffle_seed
        )
        held_out = GptHDF5MapDataProcessor(data_dir=root / "val", batch_size=batch_size)
        super().__init__(train=train, val=held_out, test=held_out, predict=held_out)
        self._root = root
        self._length = max_sequence_length
        self._batch_size = batch_size

    def check(self, stage: str) -> None:
        # From the text, since the files may be missing, or be those of a phase with another length.
        texts = _split_text()
        for split in self._splits(stage):
            count = len(_samples(texts.get(split, texts["val"]), self._length))
            if count < self._batch_size:
                raise ValueError(
                    f"The {split} text has {count} samples of {self._length} bytes, too few for one batch of "
                    f"{self._batch_size}. Lower batch_size or max_sequence_length."
                )

    def _use_length(self, length: int, *, is_default: bool) -> None:
        if not is_default:
            check_same(
                "sequence_length", "max_sequence_length", None if self._length == _LENGTH else self._length, length
            )
            self._length = length

    def prepare_data(self) -> None:
        for split, text in _split_text().items():
            path = self._root / split / "pydoc.h5"
            samples = _samples(text, self._length)
            if not _holds(path, samples):
                try:
                    write_samples(path, samples)
                except OSError as error:
                    raise OSError(f"Cannot write {path}: {error}. Choose a data_dir that is writable.") from None


def _split_text() -> dict[str, str]:
    from pydoc_data.topics import topics

    # Many topics repeat one another, so a split by topic would validate on training text.
    paragraphs = dict.fromkeys(" ".join(text.split()) for name in sorted(topics) for text in topics[name].split("\n\n"))
    prose = [text for text in paragraphs if text and not text.startswith("+-")]  # Tables are mostly ruling.
    splits: dict[str, list[str]] = {"train": [], "val": []}
    for number, text in enumerate(prose):
        held_out = number // _PARAGRAPHS_IN_A_RUN % _VALIDATION_EVERY == _VALIDATION_EVERY - 1
        splits["val" if held_out else "train"].append(text)
    return {split: "\n".join(texts) for split, texts in splits.items()}


def _samples(text: str, length: int) -> np.ndarray:
    tokens = np.frombuffer(text.encode(), dtype=np.uint8)
    count = (len(tokens) - 1) // length
    if not count:
        raise ValueError(f"max_sequence_length is {length}, but a split has only {len(tokens)} bytes. Lower it.")
    inputs = tokens[: count * length].reshape(count, length)
    labels = tokens[1 : count * length + 1].reshape(count, length)
    return np.stack((inputs, np.ones_like(inputs), labels), axis=1)


def _holds(path: Path, samples: np.ndarray) -> bool:
    """Compares the content, which is small: that catches damage, another length and another Python's text."""
    try:
        with h5py.File(path, "r") as file:
            return file.attrs[VERSION_ATTRIBUTE] == FORMAT_VERSION and np.array_equal(file["data"][()], samples)
    except (OSError, KeyError):
        return False
