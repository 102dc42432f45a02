"""What the callbacks that write a Hugging Face folder share."""

import functools
import os
from pathlib import Path
from typing import Any, Literal

import torch
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from torch.nn import Module

from lightning_wse._checks import check_choice
from lightning_wse.callbacks._base import Callback
from lightning_wse.callbacks._plain_view import PlainView
from lightning_wse.callbacks._view import TrainerView
from lightning_wse.callbacks._weight_ema import averaged_state
from lightning_wse.formats._hf_export import as_transformers
from lightning_wse.formats._hf_folder import check_folder, check_room, size_of
from lightning_wse.formats._hf_tokenizer import Companions
from lightning_wse.formats._model import Model, from_state, plain
from lightning_wse.models._description import describe
from lightning_wse.plugin._conversion import export
from lightning_wse.plugin._sweeper import sweeping_behind
from lightning_wse.streaming import _machine, _torch
from lightning_wse.streaming._shards import whole
from lightning_wse.streaming._store import Store

Dtype = Literal["float32", "bfloat16", "float16"]


class Exporting(Callback):
    _found_tokenizer: str | None = None

    def __init__(self, path: str | os.PathLike, tokenizer: str | None, dtype: Dtype | None, overwrite: bool) -> None:
        check_choice("dtype", dtype, ("float32", "bfloat16", "float16", None))
        if "://" in os.fspath(path):
            raise ValueError(f"path must be a local folder, and is {path}. Export first, and then upload the result.")
        self.path = Path(path).expanduser()
        self.tokenizer = tokenizer
        self.dtype = dtype
        self.overwrite = overwrite

    @property
    def _dtype(self) -> torch.dtype | None:
        return getattr(torch, self.dtype) if self.dtype else None

    @property
    def _tokenizer(self) -> str | None:
        return self.tokenizer or self._found_tokenizer

    def _adjust(self, companions: Companions) -> None:
        """Changes the tokenizer or the generation config."""

    def _check_path(self, path: Path) -> None:
        check_folder(path, replace=self.overwrite, how_to_replace="overwrite=True")

    def _check_at(self, path: Path, module: Module) -> None:
        """All that would stop the export, before the training that it would waste. The weights are not read."""
        try:
            self._check_path(path)
            model = as_transformers(model_of(module, module.state_dict()), self._dtype).model
            self._adjust(Companions(model.description.config, model.description.origin, self._tokenizer))
            check_room(path, size_of(model.weights))
        except ValueError as error:
            raise ValueError(f"{type(self).__name__}: {error}") from None

    def _export_from(self, trainer: TrainerView, path: Path) -> None:
        """Every rank calls it, since some may hold parts of the weights."""
        state = {name: whole(each) for name, each in averaged_state(trainer._lightning, trainer.model).items()}
        if trainer._is_global_zero:
            self._export(path, trainer.model, state)

    def _export(self, path: Path, module: Module, state: dict[str, Any]) -> None:
        check = functools.partial(self._check_path, path)
        check()
        # No store of its own is needed to release the mapped files that the weights lie in.
        with sweeping_behind(state, Store(_machine.default_folder())), _torch.unobserved():
            notices = export(model_of(module, state), path, self._tokenizer, self._dtype, check, self._adjust)
        for notice in notices:
            self._tell(notice)
        rank_zero_info(f"Exported the model to {path}")

    def _tell(self, notice: str) -> None:
        rank_zero_warn(notice)


def is_trial(trainer: TrainerView) -> bool:
    return isinstance(trainer, PlainView) and bool(trainer.lightning.fast_dev_run)  # type: ignore[attr-defined]


def model_of(module: Module, state: dict[str, Any]) -> Model:
    description = describe(module)
    if description is None:
        raise ValueError(
            f"the model is a {type(module).__name__}, and only the models of lightning_wse.models can be exported. "
            "For a transformers model inside a module of your own, call its save_pretrained."
        )
    return plain(from_state(description, state))
