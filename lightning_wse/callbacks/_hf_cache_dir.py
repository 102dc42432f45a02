"""Moves Hugging Face's caches."""

import os
import sys
from pathlib import Path

from lightning_wse.callbacks._base import Callback
from lightning_wse.callbacks._view import TrainerView


class HFCacheDir(Callback):
    """Sets `HF_HOME`, `TRANSFORMERS_CACHE` and `HF_DATASETS_CACHE` when the trainer starts.

    Args:
        cache_dir: The folder for all three.
    """

    def __init__(self, cache_dir: str | os.PathLike) -> None:
        if not isinstance(cache_dir, (str, os.PathLike)) or not os.fspath(cache_dir):
            raise ValueError(f"cache_dir must be the path of a folder, not {cache_dir!r}.")
        self.cache_dir = cache_dir

    def pre_setup(self, trainer: TrainerView) -> None:
        folder = os.path.expanduser(self.cache_dir)
        os.environ.update(HF_HOME=folder, TRANSFORMERS_CACHE=folder, HF_DATASETS_CACHE=folder)
        # These read the environment once, and have usually been imported by now.
        if hub := sys.modules.get("huggingface_hub.constants"):
            vars(hub).update(HF_HOME=folder, HF_HUB_CACHE=os.environ.get("HF_HUB_CACHE", os.path.join(folder, "hub")))
        if datasets := sys.modules.get("datasets.config"):
            vars(datasets).update(HF_DATASETS_CACHE=Path(folder))
