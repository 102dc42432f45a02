"""``fit``, ``validate``, ``test`` and ``predict``: a LightningCLI that builds the model inside MemoryX."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from jsonargparse import ArgumentError
from lightning.pytorch import Trainer
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.utilities import rank_zero_warn

from lightning_wse import WSEStrategy
from lightning_wse.cli._arguments import normalize
from lightning_wse.cli._checkpoint import saved_model_config
from lightning_wse.cli._errors import UsageError
from lightning_wse.cli._optimizers import attach_optimizer
from lightning_wse.cli._parser import WSE_CLASSES, RecipeParser
from lightning_wse.cli._save_config import SaveNumberedConfig


class RecipeCLI(LightningCLI):
    """Builds the Trainer, model and data for one Trainer method, which ``run`` then calls."""

    parser: RecipeParser

    def __init__(self, command: str, args: Sequence[str], *, description: str) -> None:
        self.command = command
        super().__init__(
            args=normalize(args),
            # With subcommands of its own, LightningCLI would read all of `ckpt_path` into memory.
            run=False,
            parser_class=RecipeParser,
            parser_kwargs={"prog": f"lightning-wse {command}", "description": description, "allow_abbrev": False},
            trainer_defaults={"strategy": {"class_path": WSE_CLASSES["trainer.strategy"]}},
            save_config_callback=SaveNumberedConfig,
        )

    def run(self) -> None:
        options = {name: self.config_init[name] for name in self._command_options}
        getattr(self.trainer, self.command)(self.model, datamodule=self.datamodule, **options)

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        self._command_options = parser.add_method_arguments(
            Trainer, self.command, skip={*self.subcommands()[self.command]}
        )

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        self.config = parser.parse_args(args)
        if self.config.get("lr_scheduler") and not self.config.get("optimizer"):
            raise UsageError("lr_scheduler: this section needs an `optimizer` section beside it.")
        if self.config.ckpt_path:
            self._apply_checkpoint_settings([arg for arg in args if arg.startswith("--model.")])

    def instantiate_classes(self) -> None:
        # Callbacks, then model, then data, as in LightningCLI: each draws the same random numbers as it does there.
        self.config_init = self.parser.build(self.config, *(vars(self.config).keys() - {"model", "data"}))
        self.trainer = self.instantiate_trainer()
        with _born_in_memoryx(self.trainer):
            self.model = self.parser.build(self.config, "model").model
        self.datamodule = self.parser.build(self.config, "data").get("data")
        if self.config_init.get("optimizer"):
            attach_optimizer(self.model, self.config_init.optimizer, self.config_init.get("lr_scheduler"))

    def _apply_checkpoint_settings(self, model_options: list[str]) -> None:
        """Put the checkpoint's hyperparameters over the recipe's, and the command line's over both."""
        path = self.config.ckpt_path
        saved = saved_model_config(path, weights_only=self.config.weights_only is not False)
        if not saved:
            return
        requested = self.config.model.clone()
        try:
            self.config = self.parser.parse_object({"model": saved}, self.config)
        except ArgumentError as error:
            raise UsageError(f"ckpt_path: the hyperparameters in {path} do not fit the model. {error}") from error
        self.config = self.parser.parse_args(model_options, self.config)
        changed = [f"model.{key}" for key, value in self.config.model.items() if requested.get(key) != value]
        if changed:
            rank_zero_warn(f"The checkpoint overrides {', '.join(changed)}. A `--model.NAME` option overrides both.")


@contextmanager
def _born_in_memoryx(trainer: Trainer) -> Iterator[None]:
    if not isinstance(trainer.strategy, WSEStrategy):
        # Other strategies would build on the GPU, whose generator gives other weights than LightningCLI's.
        yield
        return
    dtype = torch.get_default_dtype()
    with trainer.init_module():
        # True half precision changes the default dtype, and with it the random weights. Setup converts them later.
        # `init_module` restores the dtype when it ends.
        torch.set_default_dtype(dtype)
        yield
