"""Writes a .mdl file a piece at a time.

Nothing is compressed: LZ4 leaves dense weights as large as they were, takes ten times as long, and rules out mapping.
"""

import functools
import os
import pickle
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any, NamedTuple

import h5py
import numpy as np
import torch

from lightning_wse._atomic import atomic_write
from lightning_wse.formats import _mdl_spec
from lightning_wse.formats._hdf5_files import Sink
from lightning_wse.formats._mdl_layout import (
    ALIGNMENT,
    CHECKSUMS_KEY,
    ORIGINAL,
    TYPE,
    VERSION,
    VERSION_KEY,
    bytes_of,
    pieces,
)
from lightning_wse.formats._pickled import SCALARS
from lightning_wse.models._deferred import Deferred

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def save_mdl(state: Mapping[Any, Any], path: str | os.PathLike[str]) -> None:
    """Write a Cerebras checkpoint. The file appears whole or not at all.

    Args:
        state: Nested dictionaries (with string or integer keys), lists and tuples of tensors, numpy arrays, numbers,
            strings, bytes, None and flat sets. Anything else is a ValueError that names it, and nothing is written.
        path: A local file.
    """
    write = prepare(state, path)
    with atomic_write(Path(path)) as file:
        write(file)


class _Leaf(NamedTuple):
    attributes: dict[str, Any]
    dtype: np.dtype = np.dtype("f4")
    shape: tuple[int, ...] | None = None  # None for a dataset that has only attributes.
    data: Iterable[np.ndarray] = ()
    text: str = ""


def prepare(state: Mapping[Any, Any], path: str | os.PathLike[str]) -> Callable[[IO[bytes]], None]:
    """Check all of ``state``, and return what writes it, once, to an empty file that can be read and sought."""
    values: dict[_mdl_spec.Keys, Any] = {}
    leaves: dict[str, _Leaf] = {}
    try:
        root = _mdl_spec.flatten(state, values)
        if root is None or not isinstance(state, Mapping):
            raise ValueError(f"the state is a {type(state).__name__}, and must be a dictionary")
        for keys, value in values.items():
            name, entry = _mdl_spec.dataset_name(keys), _mdl_spec.dotted(keys)
            if name in leaves or name in ("", "."):
                raise ValueError(f"the name {entry!r} is taken, since keys are joined with dots. Rename that entry")
            leaves[name] = _leaf(value, entry)
        return functools.partial(_write, _mdl_spec.encode(root), leaves)
    except ValueError as error:
        raise ValueError(f"Cannot save {str(path)!r}: {error}.") from None


def _leaf(value: Any, entry: str) -> _Leaf:
    if isinstance(value, torch.Tensor):
        return _tensor(value, entry)
    if isinstance(value, Deferred):
        return _dense(value.like, value.load)
    if value is None:
        return _Leaf({TYPE: "NoneH5Type"})
    if isinstance(value, str):
        text = str.__str__(value)
        # HDF5's strings end at a NUL, and must be valid UTF-8.
        if "\0" not in text and text.encode(errors="ignore").decode() == text:
            return _Leaf({TYPE: "StringH5Type", "string_value": text}, text=text)
        return _array(np.frombuffer(text.encode(errors="surrogatepass"), np.uint8), "str")
    if isinstance(value, bytes):
        return _array(np.frombuffer(value, np.uint8), "bytes")
    if isinstance(value, np.generic) and value.dtype.kind in "biufc":
        return _Leaf({TYPE: "ScalarH5Type", ORIGINAL: "numpy"}, value.dtype, (), [np.asarray(value)])
    if isinstance(value, int) and not -(2**63) <= value < 2**63:
        return _Leaf({TYPE: "StringH5Type", "string_value": hex(value), ORIGINAL: "int"}, text=hex(value))
    if isinstance(value, (int, float)):
        number = np.array(value, bool if isinstance(value, bool) else "i8" if isinstance(value, int) else "f8")
        return _Leaf({TYPE: "ScalarH5Type"}, number.dtype, (), [number])
    if isinstance(value, np.ndarray) and not isinstance(value, np.ma.MaskedArray):
        if value.dtype.kind in "biufc":
            return _array(np.asarray(value))
        if value.dtype.kind in "SUMm":
            return _array(np.asarray(value)[..., None].view(np.uint8), value.dtype.str)
    # Model Zoo keeps a parameter group's tags so.
    if type(value) in (set, frozenset) and all(type(item) in SCALARS for item in value):
        text = pickle.dumps(value, protocol=4).hex()
        return _Leaf({TYPE: "ObjectH5Type", "object_value": text}, text=text)
    kind = f"array of {value.dtype}" if type(value) is np.ndarray else type(value).__name__
    raise ValueError(
        f"{entry!r} is a Python {kind}, which only a pickle could hold. "
        "Turn it into tensors, arrays, numbers, strings, lists or dictionaries"
    )


def _array(array: np.ndarray, original: str | None = None) -> _Leaf:
    attributes = {TYPE: "NumpyArrayH5Type", "is_bfloat16": False, **({ORIGINAL: original} if original else {})}
    return _Leaf(
        attributes, array.dtype, array.shape, (array[(*at, ...)] for at in pieces(array.shape, array.itemsize))
    )


def _tensor(tensor: torch.Tensor, entry: str) -> _Leaf:
    if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
        raise ValueError(f"the tensor {entry!r} has no values yet")
    wrapped = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if wrapped or tensor.layout is not torch.strided or tensor.is_quantized or tensor.is_nested:
        raise ValueError(f"the tensor {entry!r} is sparse, quantized, nested or wrapped. Make it a plain dense one")
    return _dense(tensor, tensor.detach)


def _dense(tensor: torch.Tensor, load: Callable[[], torch.Tensor]) -> _Leaf:
    """``tensor`` gives the shape and the type, and ``load`` the values once they are due."""
    attributes = {TYPE: "TorchTensorH5Type", "is_bfloat16": tensor.dtype is torch.bfloat16}
    stored = tensor.dtype
    if _numpy_dtype(stored) is None:
        stored = _INTEGERS[tensor.itemsize]
        if tensor.dtype is not torch.bfloat16:
            attributes[ORIGINAL] = str(tensor.dtype).removeprefix("torch.")

    def data() -> Iterator[np.ndarray]:
        values = load()
        for index in pieces(tuple(tensor.shape), tensor.itemsize):
            piece = values[index].resolve_conj().resolve_neg().view(stored).cpu().contiguous()
            # Tensor.numpy would mark the storage as one that can never be resized.
            yield np.from_dlpack(piece)

    return _Leaf(attributes, np.dtype(_numpy_dtype(stored)), tuple(tensor.shape), data())


@functools.cache
def _numpy_dtype(dtype: torch.dtype) -> np.dtype | None:
    name = str(dtype).removeprefix("torch.")
    return np.dtype(name) if hasattr(np, name) or name == "bool" else None


def _write(spec: bytes, leaves: dict[str, _Leaf], file: IO[bytes]) -> None:
    sink = Sink(file)
    checksums = [zlib.crc32(spec)]
    try:
        # From the format of HDF5 1.8 on, its own records have checksums.
        with h5py.File(sink, "w", libver=("v108", "v108"), alignment_interval=ALIGNMENT) as h5:
            for name, leaf in leaves.items():
                checksums.append(_write_leaf(h5, file, name, leaf))
            h5.attrs.update({"__version__": 0.4, "__cstorch_version__": "2.4.0", "__spec__": spec.hex()})
            h5.attrs.update({VERSION_KEY: VERSION, CHECKSUMS_KEY: np.array(checksums, np.uint32)})
    finally:
        if sink.error is not None:
            raise sink.error


def _write_leaf(h5: h5py.File, file: IO[bytes], name: str, leaf: _Leaf) -> int:
    settings = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    settings.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
    settings.set_fill_time(h5py.h5d.FILL_TIME_NEVER)
    settings.set_obj_track_times(False)
    space = h5py.h5s.create(h5py.h5s.NULL) if leaf.shape is None else h5py.h5s.create_simple(leaf.shape)
    stored = h5py.h5d.create(h5.id, name.encode(), h5py.h5t.py_create(leaf.dtype, logical=True), space, dcpl=settings)
    h5py.Dataset(stored).attrs.update(leaf.attributes)
    checksum = zlib.crc32(leaf.text.encode())
    # HDF5 has only set the room aside. Filling it ourselves leaves other threads running, and errors as they are.
    if (offset := stored.get_offset()) is not None:
        file.seek(offset)
        for piece in map(bytes_of, leaf.data):
            checksum = zlib.crc32(piece, checksum)
            file.write(piece)
    return checksum
