"""Leaves frozen weights out of a checkpoint, and takes them from the model when it is loaded."""

import copy
import weakref
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor

from lightning_wse._checks import wrong_version
from lightning_wse.formats._mdl_layout import DTYPES
from lightning_wse.plugin._checkpoint_reader import CheckpointError
from lightning_wse.plugin._precision import TRUE_PRECISIONS
from lightning_wse.streaming import _torch
from lightning_wse.streaming._tensors import address_of, is_plain

KEY = "wse_frozen"
_VERSION = 1
# WeightAveraging saves the average as the first of these, and the model's own weights as the second.
_SECTIONS = ("state_dict", "current_model_state")
_PIECE = 2**19  # Elements.

Fingerprint = dict[str, Any]


class Base:
    """A model's weights as the user built it, which is what the user can build again.

    ``requires_grad`` alone cannot tell what to leave out: a frozen weight may have been trained earlier, loaded from
    a checkpoint, or updated by hand.
    """

    def __init__(self, module: torch.nn.Module, precision: str) -> None:
        self.module = weakref.ref(module)
        self._trainable: set[str] = set()
        # Lightning converts the model to a true precision only after it has loaded a checkpoint.
        dtype = TRUE_PRECISIONS.get(precision)
        self._fingerprints = {
            key: _fingerprint(weight, dtype if dtype and weight.is_floating_point() else weight.dtype)
            for key, weight in _parameters(module).items()
        }

    def note_trainable(self, module: torch.nn.Module) -> None:
        """Remembered, because ``toggle_optimizer`` makes trainable weights look frozen for a while."""
        self._trainable |= {key for key, weight in _parameters(module).items() if weight.requires_grad}

    def leave_out(self, checkpoint: dict[str, Any], module: torch.nn.Module) -> dict[str, Any]:
        self.note_trainable(module)
        sections = {name: copy.copy(checkpoint[name]) for name in _SECTIONS if name in checkpoint}
        omitted = {
            key: fingerprint
            for key, fingerprint in self._fingerprints.items()
            if key not in self._trainable and all(_is(weights.get(key), fingerprint) for weights in sections.values())
        }
        if not (sections and omitted):
            return checkpoint
        for weights in sections.values():
            for key in omitted:
                del weights[key]
        return {**checkpoint, **sections, KEY: {"version": _VERSION, "weights": omitted}}


def check_version(checkpoint: dict[str, Any], path: str | Path) -> None:
    record = checkpoint.get(KEY, {"version": _VERSION})
    found = record.get("version") if isinstance(record, dict) else None
    if found != _VERSION:
        raise CheckpointError.about(path, wrong_version("its list of frozen weights", found, _VERSION))


def check_base(checkpoint: dict[str, Any], module: torch.nn.Module, path: str | Path, strict: bool) -> None:
    own = module.state_dict()
    omitted = {key: each for key, each in checkpoint[KEY]["weights"].items() if key not in checkpoint["state_dict"]}
    different = [key for key, fingerprint in omitted.items() if not _converts_to(own.get(key), fingerprint)]
    if not different:
        return
    problem = (
        f"was saved with exclude_frozen_parameters=True, and {len(different)} of the {len(omitted)} weights that it "
        f"leaves out, such as {different[0]!r}, are missing from this model or have other values here."
    )
    if strict:
        raise CheckpointError.about(
            path,
            f"it {problem} Nothing was loaded. Build a new model from the same pretrained weights or seed, in the same "
            "precision. To use another base on purpose, set `strict_loading = False` on the module.",
        )
    rank_zero_warn(f"{str(path)!r} {problem}")


def fill_in(checkpoint: dict[str, Any], module: torch.nn.Module) -> None:
    """Complete the checkpoint with views of the model's own weights, so that callbacks too can load it strictly."""
    own = module.state_dict()
    for name in checkpoint.keys() & _SECTIONS:
        for key in checkpoint[KEY]["weights"].keys() & own.keys():
            checkpoint[name].setdefault(key, own[key])


def _parameters(module: torch.nn.Module) -> dict[str, Tensor]:
    """By their keys in a checkpoint, which hooks can make differ from their names. A tied one has several."""
    known = {(address_of(each), each.shape): each for each in module.parameters() if is_plain(each)}
    saved = {key: each for key, each in module.state_dict().items() if isinstance(each, Tensor) and is_plain(each)}
    return {key: known[place] for key, each in saved.items() if (place := (address_of(each), each.shape)) in known}


def _is(weight: Any, fingerprint: Fingerprint) -> bool:
    return getattr(weight, "dtype", None) == DTYPES[fingerprint["dtype"]] and _converts_to(weight, fingerprint)


def _converts_to(weight: Any, fingerprint: Fingerprint) -> bool:
    dtype = DTYPES.get(fingerprint["dtype"])
    comparable = isinstance(weight, Tensor) and is_plain(weight)
    return comparable and dtype is not None and _fingerprint(weight, dtype) == fingerprint


def _fingerprint(weight: Tensor, dtype: torch.dtype) -> Fingerprint:
    """Of every value, since a sample would miss the few rows of an embedding that training has changed."""
    checksum = 0
    with _torch.unobserved():
        for piece in _pieces(weight.detach()):
            # Always a copy: a storage that NumPy has seen can no longer hand its memory over to MemoryX.
            values = piece.to("cpu", dtype, copy=True, memory_format=torch.contiguous_format)
            checksum = zlib.crc32(values.view(-1).view(torch.uint8).numpy().data, checksum)
    return {"dtype": str(dtype).removeprefix("torch."), "shape": list(weight.shape), "crc32": checksum}


def _pieces(tensor: Tensor) -> Iterator[Tensor]:
    """In the order of the indices, whatever the layout in memory."""
    if tensor.numel() <= _PIECE:
        yield tensor
    elif len(tensor) == 1:
        yield from _pieces(tensor[0])
    else:
        for half in tensor.chunk(2):
            yield from _pieces(half)
