"""Reads the model's settings from a checkpoint without loading its tensors."""

import os
from typing import Any

import torch

from lightning_wse.plugin import _frozen
from lightning_wse.plugin._checkpoint_reader import CheckpointError, read_outline
from lightning_wse.recipe._errors import UsageError

_TRAINER_KEYWORDS = ("best", "last", "hpc", "registry")


def saved_model_config(ckpt_path: str | os.PathLike[str], *, weights_only: bool) -> dict[str, Any]:
    """The ``model:`` section that the checkpoint's hyperparameters make; empty where there are none to read."""
    path = os.fspath(ckpt_path)
    if not os.path.isfile(path):
        if os.path.isdir(path) or "://" in path or path.partition(":")[0] in _TRAINER_KEYWORDS:
            return {}
        raise UsageError(f"ckpt_path: there is no checkpoint at {path}.")

    try:
        checkpoint = read_outline(path, weights_only)
        _frozen.check_version(checkpoint, path)
    except CheckpointError as error:
        raise UsageError(f"ckpt_path: {error}") from error
    saved = checkpoint.get("hyper_parameters", {})
    # A tensor has no data here, so the recipe's value stands.
    settings = {key: value for key, value in saved.items() if not isinstance(value, torch.Tensor)}
    settings.pop("_instantiator", None)
    class_path = settings.pop("_class_path", None)
    return {"class_path": class_path, "dict_kwargs": settings} if class_path else settings
