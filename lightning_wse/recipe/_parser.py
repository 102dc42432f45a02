"""Lightning's parser, with recipes given as plain data, short errors, and ``wse`` as a class."""

import contextlib
import dataclasses
import os
from collections.abc import Sequence
from typing import Any, NoReturn

from jsonargparse import ArgumentError, Namespace, set_parsing_settings
from jsonargparse.typing import Path_fr
from lightning.pytorch.cli import LightningArgumentParser

from lightning_wse.recipe import _yaml
from lightning_wse.recipe._instantiation import Instantiator, instantiate
from lightning_wse.recipe._limits import MAX_VALUES
from lightning_wse.recipe._messages import condense, explain_unknown

# A registered name takes no options, so "wse" is read as the class that it stands for.
WSE_CLASSES = {"trainer.strategy": "lightning_wse.WSEStrategy", "trainer.accelerator": "lightning_wse.WSEAccelerator"}

set_parsing_settings(yaml_alias_max_values=MAX_VALUES)


@dataclasses.dataclass(frozen=True)
class Layer:
    """Settings that go over those before them. Files that they name are looked for beside ``path``."""

    settings: dict[str, Any]
    path: str = ""


class RecipeParser(LightningArgumentParser):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._module_instantiators: list[Instantiator] = []
        self._layers: dict[str, Layer] = {}

    def add_instantiator(self, instantiator: Any, class_type: type, subclasses: bool = True) -> None:
        """LightningCLI adds the two through which ``save_hyperparameters`` sees the recipe's values."""
        self._module_instantiators.append((instantiator, class_type, subclasses))

    def build(self, config: Namespace, *sections: str) -> Namespace:
        """Instantiate some top-level sections of ``config``."""
        chosen = Namespace(**{name: config.get(name) for name in sections})
        return instantiate(self, chosen, self._module_instantiators)

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        keys = [action.dest for action in self._actions]
        sections = ["phases"] if "seed_everything" in keys else []
        raise ArgumentError(None, condense(explain_unknown(message, [*keys, *sections]))) from ex

    def parse_layers(self, layers: Sequence[Layer], options: Sequence[str]) -> Namespace:
        """Each layer goes in as a `--config` of its own, so that they merge as LightningCLI's configs do."""
        self._layers = {f"{{layer: {index}}}": layer for index, layer in enumerate(layers)}
        return self.parse_args([*(f"--config={name}" for name in self._layers), *options])

    def parse_args(self, args: Any = None, *rest: Any, **kwargs: Any) -> Namespace:  # type: ignore[override]
        by_name = {f"--{key}=wse": f"--{key}={{class_path: {path}}}" for key, path in WSE_CLASSES.items()}
        return super().parse_args([by_name.get(arg, arg) for arg in args], *rest, **kwargs)

    def parse_string(self, content: str, *args: Any, **kwargs: Any) -> Namespace:
        layer = self._layers.get(content)
        if layer is None:
            return super().parse_string(content, *args, **kwargs)
        with Path_fr(layer.path).relative_path_context() if os.path.isfile(layer.path) else contextlib.nullcontext():
            config = super().parse_string(_yaml.dump(layer.settings), *args, **kwargs)
        for key, class_path in WSE_CLASSES.items():
            if config.get(key) == "wse":
                config[key] = Namespace(class_path=class_path)
        return config
