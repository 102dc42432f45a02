"""Words a message about the native recipe in the keys of the file that it came from."""

import re

from lightning_wse.recipe._modelzoo import _legacy, _runconfig
from lightning_wse.recipe._modelzoo._phase import COMMANDS

_KEY = re.compile(r"[\w.]+(?=(\[\d+\])?: )")
# The native recipe's classes, of which the file knows nothing.
_CONTAINER = re.compile(
    r" \(in lightning_wse\.\w+\.(ModelZooModule|OptimizerFactory|HDF5DataModule|ProcessorDataModule)\)$"
)
_OWN_SECTION = re.compile(r"^model: ((model|optimizer|schedulers|sparsity|loop): )")
_LEGACY = {
    **{f"trainer.init.{place}": f"runconfig.{key}" for key, place in _runconfig.PLACES.items()},
    **{f"trainer.init.precision.{key}": f"optimizer.{key}" for key in _legacy.PRECISION},
    **{f"trainer.{command}.{loaders}": "eval_input" for command, (loaders, _) in COMMANDS.items()},
    **{f"trainer.{command}.{paths}": "runconfig.checkpoint_path" for command, (_, paths) in COMMANDS.items()},
    **{f"trainer.init.{key}": key for key in ("model", "optimizer", "sparsity")},
    "trainer.init.precision.enabled": "model.mixed_precision",
    "trainer.init.precision.fp16_type": "model.fp16_type",
    "trainer.init.loop.grad_accum_steps": "optimizer.grad_accum_steps",
    "trainer.init.schedulers": "optimizer.learning_rate",
    "trainer.fit.train_dataloader": "train_input",
    "trainer.fit": "train_input",
    "trainer.validate": "eval_input",
    "trainer.validate_all": "eval_input",
}


def as_trainer(message: str, command: str) -> str:
    loaders, paths = (f"trainer.{command}.{key}" for key in COMMANDS[command])
    places = {
        "model": "trainer.init",
        "model.optimizer.optimizer": "trainer.init.optimizer",
        "model.ckpt_path": paths,
        "model.ckpt_paths": "trainer.validate_all.ckpt_paths",
        "data": f"trainer.{command}",
        "data.train": "trainer.fit.train_dataloader",
        "data.val": loaders,
        "trainer.strategy": "trainer.init.backend",
    }
    return _respelled(_OWN_SECTION.sub(r"model.\1", _CONTAINER.sub("", message)), places)


def as_legacy(message: str) -> str:
    return _respelled(message, _LEGACY)


def _respelled(message: str, places: dict[str, str]) -> str:
    """Only the key that the message starts with, since the rest may quote the user's own text."""
    match = _KEY.match(message)
    names = [name for name in match[0].split(".") if name != "init_args"] if match else []
    for depth in range(len(names), 0, -1):
        if match and (place := places.get(".".join(names[:depth]))):
            return ".".join([place, *names[depth:]]) + message[match.end() :]
    return message
