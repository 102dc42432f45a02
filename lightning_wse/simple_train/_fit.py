"""Runs a `SimpleTrainConfig`'s native sections on objects that Python has made."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from lightning.pytorch import LightningDataModule, LightningModule, Trainer, seed_everything
from lightning.pytorch.cli import instantiate_class
from lightning.pytorch.utilities import rank_zero_warn

from lightning_wse.data import ScheduledDataModule
from lightning_wse.plugin._building import born_in_memoryx
from lightning_wse.plugin._precision import widen_if_slow
from lightning_wse.simple_train._environment import set_variables
from lightning_wse.simple_train._translation import sections

if TYPE_CHECKING:
    from lightning_wse.simple_train._config import SimpleTrainConfig


def fit(
    config: "SimpleTrainConfig",
    model: LightningModule | Callable[[], LightningModule],
    data: Any,
    val_data: Any,
    folder: str,
    tokenizer: str | None,
    save_interval: float,
    seed: int,
    given: dict[str, Any],
) -> Trainer:
    if "default_root_dir" in given:
        raise ValueError("default_root_dir conflicts with output_dir. Leave it out.")
    native = sections(config, folder, tokenizer, save_interval, given)
    for notice in config._notices():
        rank_zero_warn(notice)
    scheduled = ScheduledDataModule(_as_module(data, val_data), **native["batches"])
    with _environment(native.get("env_vars", {})):
        seed_everything(seed, workers=True, verbose=False)
        arguments: dict[str, Any] = {"strategy": "wse"} | given
        arguments |= {name: _built(each) for name, each in native["trainer"].items()}
        own = given.get("callbacks") or []
        arguments["callbacks"] = [*(own if isinstance(own, (list, tuple)) else [own]), *arguments["callbacks"]]
        trainer = Trainer(**arguments)
        widen_if_slow(trainer.strategy.root_device, trainer.precision_plugin)
        with born_in_memoryx(trainer):
            module = model if isinstance(model, LightningModule) else model()
        if not isinstance(module, LightningModule):
            raise TypeError(f"model must be a LightningModule, or a function that makes one, not {module!r:.80}.")
        config._optimizer.attach(module)
        trainer.fit(module, datamodule=scheduled, ckpt_path=native["ckpt_path"])
    return trainer


def _built(value: Any) -> Any:
    if isinstance(value, list):
        return [*map(_built, value)]
    return instantiate_class((), value) if isinstance(value, dict) else value


def _as_module(data: Any, val_data: Any) -> LightningDataModule | None:
    if isinstance(data, LightningDataModule) and val_data is not None:
        raise ValueError("val_data is for use beside a DataLoader. A DataModule has its own validation data.")
    if isinstance(data, LightningDataModule):
        return data
    loaders = LightningDataModule()
    for name, loader in {"train_dataloader": data, "val_dataloader": val_data}.items():
        if loader is not None:
            setattr(loaders, name, lambda loader=loader: loader)
    return loaders


@contextlib.contextmanager
def _environment(variables: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    set_variables(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        set_variables({name: value for name, value in before.items() if value is not None})
