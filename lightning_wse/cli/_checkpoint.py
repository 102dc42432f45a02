"""Reads the model's settings from a checkpoint without loading its tensors."""

import os
import pickle
from typing import Any

import torch

from lightning_wse.cli._errors import UsageError

_TRAINER_KEYWORDS = ("best", "last", "hpc", "registry")


def saved_model_config(ckpt_path: str | os.PathLike[str], *, weights_only: bool) -> dict[str, Any]:
    """The ``model:`` section that the checkpoint's hyperparameters make; empty where there are none to read."""
    path = os.fspath(ckpt_path)
    if not os.path.isfile(path):
        if os.path.isdir(path) or "://" in path or path.partition(":")[0] in _TRAINER_KEYWORDS:
            return {}
        raise UsageError(f"ckpt_path: there is no checkpoint at {path}.")

    saved = _load_without_tensors(path, weights_only).get("hyper_parameters", {})
    # A tensor has no data here, so the recipe's value stands.
    settings = {key: value for key, value in saved.items() if not isinstance(value, torch.Tensor)}
    settings.pop("_instantiator", None)
    class_path = settings.pop("_class_path", None)
    return {"class_path": class_path, "dict_kwargs": settings} if class_path else settings


def _load_without_tensors(path: str, weights_only: bool) -> dict[str, Any]:
    try:
        # Unlike a private mapping, the meta device needs no address space that the kernel might refuse.
        checkpoint = torch.load(path, map_location="meta", weights_only=weights_only)
    except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, OSError) as error:
        if "Unsupported global" in str(error):
            raise UsageError(
                f"ckpt_path: {path} holds Python objects, and loading them can run code. "
                "If you trust the file, pass --weights_only=false."
            ) from error
        raise UsageError(f"ckpt_path: {path} is unreadable, damaged or not a checkpoint.") from error
    if not isinstance(checkpoint, dict) or "state_dict" not in checkpoint:
        raise UsageError(f"ckpt_path: {path} is not a Lightning checkpoint: it has no 'state_dict'.")
    return checkpoint
