"""Tokens from HDF5 files, with the images that their rows name."""

import functools
import os
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, cast

import h5py
import numpy as np
import torch
from PIL import Image

from lightning_wse._checks import check_at_least, check_switches
from lightning_wse.data._dataset import Mixture
from lightning_wse.data._files import TokenFile, unreadable
from lightning_wse.data._order import PADDING
from lightning_wse.data._rows import Rows, RowSource, RowsProcessor, named, vocabulary_of
from lightning_wse.data._source import Source
from lightning_wse.data._trial import tried
from lightning_wse.data._vision._images import MODES, read_image
from lightning_wse.data._vision._transforms import Transforms
from lightning_wse.models._shape import longest_sequence

_NAMES = ("text_input_ids", "loss_mask", "labels", "key_padding_mask", "token_modality_idx")
_PATHS, _PLACES = "img_path", "img_data_loc"
_NO_IMAGE = ("None", "")
# How many samples are looked at before work starts: for the place of their image, and for its file.
_LOOKED_AT, _LOOKED_UP = 64, 2**20
_ADVICE = "Prepare the data with `is_multimodal: true`."


class _Record(NamedTuple):
    where: str
    rows: np.ndarray
    # None where a slot is empty.
    images: list[str | None]
    places: np.ndarray | None


class _IllustratedSource(RowSource):
    def sample(self, index: int) -> Any:
        number, row = self.place(index)
        rows, path = super().sample(index), self._files[number].path
        try:
            file = self._data(number).file
            names, places = np.ravel(file[_PATHS][row]), file[_PLACES][row] if _PLACES in file else None
        except OSError as error:
            raise unreadable(path, error) from None
        images = [None if name in _NO_IMAGE else name for name in map(os.fsdecode, names)]
        return _Record(f"{path}, row {row}", rows, images, places)

    def named_images(self, samples: int) -> Iterator[tuple[Path, int, str]]:
        """The file, the row and the name of each image in the first so many samples."""
        for run in self._runs(0, samples):
            for (path, shape), start in zip(self._files, self._starts, strict=False):
                if not (rows := range(max(run.start - start, 0), min(run.stop - start, shape[0]))):
                    continue
                try:
                    with h5py.File(path, "r") as file:
                        names = file[_PATHS][rows.start : rows.stop].reshape(len(rows), -1).tolist()
                except OSError as error:
                    raise unreadable(path, error) from None
                for row, slots in zip(rows, names, strict=True):
                    yield from ((path, row, name) for name in map(os.fsdecode, slots) if name not in _NO_IMAGE)


class _Pictures(NamedTuple):
    folder: Path
    shape: tuple[int, ...]
    transforms: Transforms

    def check_present(self, source: _IllustratedSource) -> None:
        @functools.cache
        def listed(parent: str) -> set[str]:
            """Far quicker than asking for each file, above all over a network."""
            return set(os.listdir(self.folder / parent)) if (self.folder / parent).is_dir() else set()

        def is_present(name: str) -> bool:
            parent, own = os.path.split(name)
            return own in listed(parent) or (self.folder / name).exists()  # A file system may ignore case.

        missing = (each for each in source.named_images(_LOOKED_UP) if not is_present(each[2]))
        for path, row, name in missing:
            raise FileNotFoundError(
                f"{path}, row {row}: there is no image {self.folder / name} ({1 + sum(1 for _ in missing):,} missing "
                "in all). Restore it, or correct img_data_dir."
            )

    def read(self, name: str | None, where: str, rng: np.random.Generator) -> torch.Tensor:
        channels, height, width = self.shape
        mode = MODES[channels]
        image = Image.new(mode, (width, height)) if name is None else read_image(self.folder / name, where, mode)
        try:
            pixels = self.transforms(image, rng)
        except ValueError as error:
            raise ValueError(f"{where}: the image {name}: {error}") from None
        if pixels.shape != self.shape:
            raise ValueError(
                f"{where}: the image {name} is {list(pixels.shape)} after the transforms, and image_data_size is "
                f"{list(self.shape)}. Give transforms that resize and crop to that size."
            )
        return pixels


class _Illustrated(Rows):
    def __init__(self, mixture: Mixture, pictures: _Pictures) -> None:
        super().__init__(mixture)
        self._pictures = pictures

    def record(self, index: int) -> _Record:
        record = cast(_Record, self.mixture.sample(max(index, 0)))
        if index != PADDING:
            return record
        places = None if record.places is None else np.full_like(record.places, record.rows.shape[1])
        return _Record(record.where, np.zeros_like(record.rows), [None] * len(record.images), places)


class _OneImage(_Illustrated):
    def sample(self, index: int, rng: np.random.Generator) -> dict[str, Any]:
        where, rows, images, _ = self.record(index)
        if any(images[1:]):
            raise ValueError(f"{where}: it has several images, and LLaVA takes one. Use `multimodal_simple`.")
        return named(_NAMES[:4], rows) | {"image_data": self._pictures.read(images[0], where, rng)}


class _SeveralImages(_Illustrated):
    def sample(self, index: int, rng: np.random.Generator) -> dict[str, Any]:
        where, rows, images, places = self.record(index)
        assert places is not None
        if places.min() < 0 or places.max() > rows.shape[1]:
            found = places.min() if places.min() < 0 else places.max()
            raise ValueError(f"{where}: {_PLACES} has the position {found}, outside 0 to {rows.shape[1]}. {_ADVICE}")
        return named(_NAMES, rows) | {
            "image_data": torch.stack([self._pictures.read(name, where, rng) for name in images]),
            "image_data_loc": places.reshape(len(images), -1).astype(np.int32),
        }


class _ImagesProcessor(RowsProcessor):
    """The keys about images.

    Args:
        img_data_dir: The folder in which the names of `img_path` start.
        image_data_size: Channels, height and width of an image after the transforms.
        transforms: Each is `{name, ...}`. They are applied in order.
        pad_last: Whether a short batch is filled up with samples whose loss mask is 0.
    """

    _kind: ClassVar[type[_Illustrated]]

    def __init__(
        self,
        *,
        img_data_dir: str | os.PathLike,
        image_data_size: list[int],
        transforms: list[dict[str, Any]] | None = None,
        pad_last: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        size = image_data_size
        if not isinstance(size, list | tuple) or len(size) != 3 or size[0] not in (1, 3, 4):
            raise ValueError(f"image_data_size is {size!r:.80}. Give [channels, height, width], with 1, 3 or 4 first.")
        check_at_least(1, **{f"image_data_size[{index}]": each for index, each in enumerate(size)})
        check_switches(pad_last=pad_last)
        self._pictures = _Pictures(Path(img_data_dir).expanduser().absolute(), tuple(size), Transforms(transforms))
        self._pad_last = pad_last

    @classmethod
    def _implied_by(cls, name: str, model: Mapping[str, Any]) -> dict[str, Any]:
        return vocabulary_of(model.get("text_model"))

    def open(self) -> _Illustrated:
        mixture = self._mixture()
        if not self._pictures.folder.is_dir():
            raise FileNotFoundError(f"img_data_dir {self._pictures.folder} is not a folder. Name that of the images.")
        for source in mixture.sources:
            self._pictures.check_present(cast(_IllustratedSource, source))
        return tried(self._kind(mixture, self._pictures))

    def _source(self, files: list[TokenFile], *arguments: Any) -> Source:
        for path, shape in files:
            with h5py.File(path, "r") as file:
                names = file.get(_PATHS)
                is_text = isinstance(names, h5py.Dataset) and h5py.check_string_dtype(names.dtype)
                if not is_text or names.shape[:1] != shape[:1] or 0 in names.shape[1:]:
                    raise ValueError(f"{path} has no dataset {_PATHS!r} with names for {shape[0]} samples. {_ADVICE}")
                self._check_file(path, file)
        return _IllustratedSource(files, *arguments)

    def _check_file(self, path: Path, file: h5py.File) -> None:
        raise NotImplementedError

    def _example_with(self, model: Any, names: tuple[str, ...], *slots: int) -> Any:
        length = self._max_sequence_length or longest_sequence(model)
        tokens = dict.fromkeys(names, torch.empty(1, length or 0, dtype=torch.int32, device="meta"))
        return length and tokens | {"image_data": torch.empty(1, *slots, *self._pictures.shape, device="meta")}


class LlavaHDF5MapDataProcessor(_ImagesProcessor):
    """Batches of `text_input_ids`, `loss_mask`, `labels`, `key_padding_mask` and one image a sample as `image_data`.

    Args:
        vocab_size: If given, a token id or a label outside it is an error.
        image_start_idx: The model's. If given, files that keep another place free for the image give a warning.
    """

    _row_counts, _kind = (4, 5), _OneImage

    def __init__(self, *, vocab_size: int | None = None, image_start_idx: int | None = None, **options: Any) -> None:
        super().__init__(**options)
        self._limit_ids(vocab_size)
        self._start = image_start_idx

    @classmethod
    def _implied_by(cls, name: str, model: Mapping[str, Any]) -> dict[str, Any]:
        start = model.get("image_start_idx", 1) if name == "llava" else None
        return super()._implied_by(name, model) | ({"image_start_idx": start} if isinstance(start, int) else {})

    def _check_file(self, path: Path, file: h5py.File) -> None:
        """Of its first samples. The model would write the image over text, and nothing else would show it."""
        if self._start is None or _PLACES not in file or not file[_PLACES].size:
            return
        places = file[_PLACES][:_LOOKED_AT]
        starts = set(places.reshape(len(places), -1)[:, 0].tolist()) - {self._start, file["data"].shape[2]}
        if starts:
            warnings.warn(
                f"The data in {path.parent} has images that start at position {min(starts)}, but the model puts them "
                f"at image_start_idx={self._start}, over the text. Make the two agree.",
                stacklevel=2,
            )

    def _example(self, model: Any) -> Any:
        return self._example_with(model, _NAMES[:4])


class MultimodalSimpleHDF5MapDataProcessor(_ImagesProcessor):
    """As for LLaVA, with `token_modality_idx`, several images a sample, and their positions as `image_data_loc`.

    Args:
        vocab_size: If given, a token id or a label outside it is an error.
        max_num_img: The slots for images that each sample has in the files.
    """

    _row_counts, _kind = (5,), _SeveralImages

    def __init__(self, *, vocab_size: int | None = None, max_num_img: int = 1, **options: Any) -> None:
        super().__init__(**options)
        self._limit_ids(vocab_size)
        check_at_least(1, max_num_img=max_num_img)
        self._slots = max_num_img

    def _source(self, files: list[TokenFile], *arguments: Any) -> Source:
        source, sizes = super()._source(files, *arguments), {}
        for path, _ in files:
            with h5py.File(path, "r") as file:
                sizes[file[_PLACES].shape[-1]] = path
        if len(sizes) > 1:
            found = " and ".join(f"{size} in {path}" for size, path in sizes.items())
            raise ValueError(f"An image has a different number of patches from file to file: {found}. Keep one kind.")
        return source

    def _check_file(self, path: Path, file: h5py.File) -> None:
        names, places = file[_PATHS], file.get(_PLACES)
        if (slots := int(np.prod(names.shape[1:]))) != self._slots:
            raise ValueError(f"max_num_img is {self._slots}, but {path} has {slots} a sample. Set it to that.")
        shapes = [(len(names), slots), *[(len(names),)] * (slots == 1)]
        if not isinstance(places, h5py.Dataset) or places.dtype.kind not in "iu" or places.shape[:-1] not in shapes:
            raise ValueError(f"{path} has no dataset {_PLACES!r} of [{len(names)}, {slots}, patches]. {_ADVICE}")

    def _example(self, model: Any) -> Any:
        counts = [each._num_patches for each in model.modules() if hasattr(each, "_num_patches")]
        if not counts or not (batch := self._example_with(model, _NAMES, self._slots)):
            return None
        return batch | {"image_data_loc": torch.empty(1, self._slots, counts[0], dtype=torch.int32, device="meta")}
