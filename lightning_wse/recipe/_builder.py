"""Parses one complete config as LightningCLI does, and builds its objects when asked, the model inside MemoryX."""

import contextlib
import functools
import inspect
import logging
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from jsonargparse import ArgumentError, Namespace
from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer, seed_everything
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.utilities import rank_zero_warn

from lightning_wse._schema import unknown
from lightning_wse.data import ScheduledDataModule
from lightning_wse.models import PretrainedLanguageModel
from lightning_wse.plugin._building import born_in_memoryx
from lightning_wse.plugin._precision import TRUE_PRECISIONS, widen_if_slow
from lightning_wse.recipe import _yaml
from lightning_wse.recipe._checkpoint import saved_model_config
from lightning_wse.recipe._errors import UsageError, under_key
from lightning_wse.recipe._optimizers import attach_optimizer
from lightning_wse.recipe._parser import WSE_CLASSES, Layer, RecipeParser
from lightning_wse.simple_train import OptimizerConfig
from lightning_wse.simple_train._environment import set_variables

TRAINER_COMMANDS = {
    "fit": "Train a model.",
    "validate": "Evaluate a model on its validation data.",
    "test": "Evaluate a model on its test data.",
    "predict": "Run a model on its prediction data.",
}
# A config that does not use them is dumped without them, and so still runs under a plain LightningCLI.
_OWN_SECTIONS = {
    "optimizer_config": "An optimizer with its schedule and clipping, by `type` or `class_path`.",
    "batches": "The arguments of ScheduledDataModule, which then decides the batches of `data`.",
    "env_vars": "Environment variables for the run.",
}

# Their default is None for the parser's sake, but a config, and so the record of a run, has every setting.
_WITH_ADAMW = ("lightning_wse.models.LanguageModel", "lightning_wse.models.PretrainedLanguageModel")


def _default_adamw() -> Namespace:
    _, *options = inspect.signature(torch.optim.AdamW).parameters.values()
    defaults = Namespace(**{each.name: each.default for each in options})
    return Namespace(class_path="torch.optim.AdamW", init_args=defaults)


class Builder(LightningCLI):
    """For one Trainer method. Nothing is built until it is asked for, and it can be built again."""

    parser: RecipeParser

    def __init__(self, command: str, layers: Sequence[Layer], options: Sequence[str]) -> None:
        self.command = command
        self._layers = layers
        self._options = options
        with quietly():
            super().__init__(
                # With subcommands of its own, LightningCLI would read all of `ckpt_path` into memory.
                run=False,
                parser_class=RecipeParser,
                parser_kwargs={
                    "prog": f"lightning-wse {command}",
                    "description": TRAINER_COMMANDS[command],
                    "allow_abbrev": False,
                },
                trainer_defaults={"strategy": {"class_path": WSE_CLASSES["trainer.strategy"]}},
            )

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        self._command_options = parser.add_method_arguments(
            Trainer, self.command, skip={*self.subcommands()[self.command]}
        )
        for name, summary in _OWN_SECTIONS.items():
            parser.add_argument(f"--{name}", type=dict[str, Any] | None, help=summary)

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        for layer in self._layers:  # Parsing imports the user's modules.
            set_variables(layer.settings.get("env_vars"))
        self.config = self.parser.parse_layers(self._layers, self._options)
        set_variables(self.config.env_vars)
        model = self.config.model
        if model and model.class_path in _WITH_ADAMW and model.init_args.optimizer is None:
            model.init_args.optimizer = _default_adamw()
        if self.config.get("optimizer") and self.config.optimizer_config is not None:
            raise UsageError("optimizer_config: it replaces the `optimizer` section. Leave one of the two out.")
        if self.config.get("lr_scheduler") and not self.config.get("optimizer"):
            raise UsageError("lr_scheduler: this section needs an `optimizer` section beside it.")

    def instantiate_classes(self) -> None:
        """Left to the methods below."""

    @functools.cached_property
    def settings(self) -> dict[str, Any]:
        """Every setting with its default, as plain data."""
        settings: dict[str, Any] = _yaml.load_own(self.dump())
        return settings

    def dump(self, **options: bool) -> str:
        config = self.config.clone()
        for name in (name for name in _OWN_SECTIONS if config[name] is None):
            del config[name]
        return self.parser.dump(config, **{"skip_unset": False, "skip_validation": True, **options})

    @property
    def module_class(self) -> Any:
        module, _, name = self.config.model.class_path.rpartition(".")
        return getattr(__import__(module, fromlist=[name]), name)

    @property
    def streams(self) -> bool:
        return str(getattr(self.config.trainer.strategy, "class_path", "")).endswith(".WSEStrategy")

    @property
    def true_dtype(self) -> torch.dtype | None:
        """What the Trainer converts the weights to, if it does."""
        precision = str(self.config.trainer.precision)
        return TRUE_PRECISIONS.get("64-true" if precision == "64" else precision)

    def seed(self, offset: int = 0) -> None:
        if self.config.seed_everything is not False:
            seed_everything((self.config.seed_everything + offset) % 2**32, workers=True, verbose=False)

    def build_trainer(
        self, first: Sequence[Callback] = (), last: Sequence[Callback] = (), kind: type[Trainer] = Trainer, **over: Any
    ) -> Trainer:
        """``first`` and ``last`` go around the recipe's callbacks, and ``over`` replaces its arguments."""
        config = Namespace(trainer=self.config.trainer.clone())
        for name, value in over.items():
            config.trainer[name] = value
        with under_key("trainer"):
            arguments = {**self.parser.build(config, "trainer").trainer}
            own = arguments["callbacks"] or []
            arguments["callbacks"] = [*first, *(own if isinstance(own, list) else [own]), *last]
            trainer = kind(**arguments)
        widen_if_slow(trainer.strategy.root_device, trainer.precision_plugin)
        return trainer

    def build_model(self, trainer: Trainer | None = None) -> LightningModule:
        with born_in_memoryx(trainer), under_key("model"):
            model: LightningModule = self.parser.build(self.config, "model").model
        if self.config.get("optimizer"):
            sections = self.parser.build(self.config, "optimizer", "lr_scheduler")
            attach_optimizer(model, sections.optimizer, sections.get("lr_scheduler"))
        if self.config.optimizer_config is not None:
            config = OptimizerConfig._read(self.config.optimizer_config, "optimizer_config")
            with under_key("model"):
                config.attach(model)
        return model

    def build_data(self) -> LightningDataModule | None:
        with under_key("data"):
            data: LightningDataModule | None = self.parser.build(self.config, "data").get("data")
        if (batches := self.config.batches) is None:
            return data
        _, *known = inspect.signature(ScheduledDataModule).parameters
        for key in batches.keys() - known:
            raise unknown(f"batches.{key}", key, known)
        with under_key("batches"):
            return ScheduledDataModule(data, **dict.fromkeys(known) | batches)

    def call(self, trainer: Trainer, model: LightningModule, data: LightningDataModule | None, **over: Any) -> None:
        options = {name: self.config[name] for name in self._command_options}
        getattr(trainer, self.command)(model, datamodule=data, **options | over)

    def apply_checkpoint_settings(self, path: str) -> None:
        """Put the checkpoint's hyperparameters over the recipe's, and the command line's over both."""
        saved = saved_model_config(path, weights_only=self.config.weights_only is not False)
        if not saved:
            return
        # A converted file has the decoder's keys, which this module takes from its pretrained model instead.
        if self.module_class is PretrainedLanguageModel and not saved.keys() & {"class_path", "pretrained"}:
            return
        requested = self.config.model.clone()
        try:
            self.config = self.parser.parse_object({"model": saved}, self.config)
        except ArgumentError as error:
            raise UsageError(f"ckpt_path: the hyperparameters in {path} do not fit the model. {error}") from error
        self.config = self.parser.parse_args([arg for arg in self._options if arg.startswith("--model.")], self.config)
        changed = [f"model.{key}" for key, value in self.config.model.items() if requested.get(key) != value]
        if changed:
            rank_zero_warn(f"The checkpoint overrides {', '.join(changed)}. A `--model.NAME` option overrides both.")


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Without Lightning's banners, for objects that will not run."""
    disabled = logging.root.manager.disable
    logging.disable(logging.INFO)
    try:
        yield
    finally:
        logging.disable(disabled)
