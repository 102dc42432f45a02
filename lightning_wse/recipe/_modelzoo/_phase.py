"""Translates one trainer of a Model Zoo file."""

import copy
from typing import Any, NamedTuple

import lightning.pytorch as pl
import torch

from lightning_wse import callbacks, registry
from lightning_wse._schema import named_keys
from lightning_wse.data import DataProcessor, GptHDF5MapDataProcessor, HDF5DataModule, ProcessorDataModule, _plain
from lightning_wse.data._input import idle_keys
from lightning_wse.models import Gpt2Model, PretrainedModel, _registry
from lightning_wse.models._family_keys import name_of
from lightning_wse.models._pretrained import family_of
from lightning_wse.models._zoo_model import ZooModel
from lightning_wse.models._zoo_models import DecoderModel
from lightning_wse.recipe._errors import UsageError, under_key
from lightning_wse.recipe._modelzoo import _components
from lightning_wse.recipe._modelzoo._components import public_path, spec
from lightning_wse.recipe._modelzoo._sections import Section, built, listed, renamed, required, section
from lightning_wse.sparsity._configuration import configure
from lightning_wse.trainer import ModelZooModule, _defaults
from lightning_wse.trainer._backend import Settings

# The keys of each command's section: its validation loaders, and its checkpoints.
COMMANDS = {
    "fit": ("val_dataloader", "ckpt_path"),
    "validate": ("val_dataloader", "ckpt_path"),
    "validate_all": ("val_dataloaders", "ckpt_paths"),
}
_MACHINERY = {
    "precision": callbacks.MixedPrecision,
    "loop": callbacks.TrainingLoop,
    "checkpoint": callbacks.Checkpoint,
    "logging": callbacks.Logging,
}
_INIT = ("device", "backend", "model_dir", "model", "seed", "optimizer", "schedulers", "sparsity", *_MACHINERY)


class Phase:
    """``command`` is None where nothing will run. The first section that the file has then stands for it."""

    def __init__(self, trainer: Any, command: str | None) -> None:
        self._runs = command is not None
        self._trainer = section(trainer, "trainer", ("init", *COMMANDS))
        required(self._trainer, "init", "trainer")
        self._init = section(self._trainer["init"], "trainer.init", (*_INIT, "callbacks", "loggers"))
        self.command = command or next((each for each in COMMANDS if each in self._trainer), "fit")
        if command and command not in self._trainer:
            raise UsageError(f"trainer.{command}: `{command}` needs this section, and the file has none.")
        self.backend = self._backend()
        # The settings that have no effect.
        self.notices = self.backend.notices()
        # The other commands' settings that the native recipe has no place for.
        self.left_out: list[str] = []
        # As the file has them, for the loaders.
        self._model_name = ""
        self._model_keys: Section = {}
        self.config = {"seed_everything": False, "trainer": self.backend.lightning()}
        self.config["model"] = spec(public_path(ModelZooModule), self._module() | self._checkpoints())
        self._has_only_tokens = True
        data = self._data()
        self.config["data"] = spec(public_path(HDF5DataModule if self._has_only_tokens else ProcessorDataModule), data)

    def _backend(self) -> Settings:
        given = section(self._init.get("backend"), "trainer.init.backend")
        kind = given.get("backend_type") or self._init.get("device") or "CSX"
        given = {key: value for key, value in given.items() if value is not None}
        settings: Settings = built(Settings, given | {"backend_type": str(kind).upper()}, "trainer.init.backend")
        if self._runs and settings.backend_type == "GPU" and not settings.checks_only and not torch.cuda.is_available():
            raise UsageError("trainer.init.backend: this machine has no GPU. Use --target_device CSX, or CPU.")
        return settings

    def _module(self) -> Section:
        init, arguments = self._init, {"model": self._model()}
        arguments |= {key: init[key] for key in ("model_dir", "seed", "sparsity") if init.get(key) is not None}
        if "sparsity" in arguments:
            try:
                configure(arguments["sparsity"])
            except ValueError as error:
                raise UsageError(f"trainer.init.{error}") from None
        if init.get("optimizer") is not None:
            arguments["optimizer"] = _components.optimizer(init["optimizer"], "trainer.init.optimizer", self.notices)
        if init.get("schedulers"):
            arguments["schedulers"] = _components.schedulers(init["schedulers"], "trainer.init.schedulers")  # type: ignore[assignment]
        for key, kind in _MACHINERY.items():
            if init.get(key) is not None:
                keys = section(init[key], path := f"trainer.init.{key}")
                built(kind, keys, path)  # Later, a constructor's complaint would not say which section it is about.
                arguments[key] = spec(public_path(kind), keys)
        return arguments | self._callbacks_and_loggers()

    def _model(self) -> Section:
        path = "trainer.init.model"
        keys = renamed(section(required(self._init, "model", "trainer.init"), path), {"model_name": "name"}, path)
        name = keys.pop("name", None)
        with under_key(f"{path}.name"):
            kind = Gpt2Model if name is None else registry.get_model(name)
        given, keys = keys, self._without(keys, _registry.IGNORED - named_keys(kind), "model")
        with under_key(path):
            family = family_of(keys) if kind is PretrainedModel else None
        name = name if name in _registry.OTHERS else name_of(kind) or name or "gpt2"
        self._model_name, self._model_keys = copy.deepcopy(family or (name, given))
        if issubclass(kind, ZooModel):
            with under_key(path):
                keys, idle = kind._from_file(keys)
            self.notices += [f"model.{each}" for each in idle]
        elif (whole := _plain.section_name(kind)) and keys.keys() != {whole}:
            keys = {whole: keys}
        return spec(
            public_path(kind), renamed(keys, _registry.ALIASES, path) if issubclass(kind, DecoderModel) else keys
        )

    def _without(self, keys: Section, ignored: frozenset[str], path: str) -> Section:
        self.notices += [f"{path}.{key}" for key in keys if key in ignored and keys[key] not in (None, False)]
        return {key: value for key, value in keys.items() if key not in ignored}

    def _callbacks_and_loggers(self) -> Section:
        found: dict[str, list[Any]] = {"callbacks": [], "loggers": [], "without": []}
        defaults = {name.lower(): name for name in _defaults.NAMES}
        for key, base in (("callbacks", pl.Callback), ("loggers", pl.loggers.Logger)):
            path = f"trainer.init.{key}"
            for name, arguments in (_components.named(each, path) for each in listed(self._init.get(key))):
                if arguments is not None:
                    found[key].append(_components.callback_or_logger(name, arguments, base, path))
                elif name.lower() in defaults:
                    found["without"].append(defaults[name.lower()])
                else:
                    _components.class_path(name, base, path)
                    self.notices.append(f"{name}: null (write {{}} to add it)")
        return {key: items for key, items in found.items() if items}

    def _section(self, command: str) -> Section:
        keys = (*COMMANDS[command], *["train_dataloader"] * (command == "fit"))
        return section(self._trainer.get(command), f"trainer.{command}", keys)

    def _checkpoints(self) -> Section:
        """`ckpt_path` differs between absent and null."""
        own = self._section(self.command)
        found = {"ckpt_path": own["ckpt_path"]} if "ckpt_path" in own else {}
        if "ckpt_paths" in (every := self._section("validate_all")):
            found["ckpt_paths"] = listed(every["ckpt_paths"]) or [None]
        return found

    def _data(self) -> Section:
        """The loaders of the other commands are checked too."""
        loaders = {command: self._loaders(command) for command in COMMANDS if command in self._trainer}
        own = loaders.get(self.command, [])
        # The recipe's parser would not say which loader a constructor complains of. Those of tokens rarely differ.
        seen = [each[1:] for each in own if issubclass(each.kind, GptHDF5MapDataProcessor)]
        for path, kind, arguments in (each for found in loaders.values() for each in found):
            if (kind, arguments) not in seen:
                built(kind, arguments, path)
                seen.append((kind, arguments))
        validating = [each[1:] for each in own[self.command == "fit" :]]
        for command in (each for each in loaders if each != self.command):
            if [each[1:] for each in loaders[command]] != validating:
                self.left_out.append(f"trainer.{command}.{COMMANDS[command][0]}")
            if self._section(command).get("ckpt_path"):
                self.left_out.append(f"trainer.{command}.ckpt_path")
        specs = [spec(public_path(each.kind), each.arguments) for each in own]
        data: Section = {"train": specs.pop(0)} if specs and self.command == "fit" else {}
        return data | ({"val": specs if len(specs) > 1 else specs[0]} if specs else {})

    def _loaders(self, command: str) -> list["_Loader"]:
        given, path, key = self._section(command), f"trainer.{command}", COMMANDS[command][0]
        loaders = [self._loader(each, f"{path}.{key}") for each in listed(given.get(key))]
        if command == "validate" and len(loaders) != 1 and command == self.command:
            raise UsageError(f"{path}.{key}: `validate` takes one loader, and has {len(loaders)}. Use validate_all.")
        if command == "fit":
            loaders.insert(0, self._loader(required(given, "train_dataloader", path), f"{path}.train_dataloader"))
        return loaders

    def _loader(self, given: Any, path: str) -> "_Loader":
        keys = section(given, path)
        with under_key(f"{path}.data_processor"):
            kind = registry.get_data_processor(required(keys, "data_processor", path))
        del keys["data_processor"]
        self._has_only_tokens &= issubclass(kind, GptHDF5MapDataProcessor)
        name = path.rpartition(".")[2].removesuffix("s")
        if not issubclass(kind, DataProcessor):
            keys = self._without(keys, _plain.idle_keys(kind), name)
            return _Loader(path, _plain.PlainProcessor, {"processor": public_path(kind), "keys": keys})
        keys = self._without(keys, idle_keys(kind), name)
        with under_key(path):
            implied = kind._implied_by(self._model_name, self._model_keys)
        overruled = [key for key, value in implied.items() if keys.get(key) not in (None, value)]
        self.notices += [f"{name}.{key} (the model's {implied[key]} is used)" for key in overruled]
        return _Loader(path, kind, keys | implied)


class _Loader(NamedTuple):
    path: str
    kind: type
    arguments: Section
