"""Reads recipes and options: Lightning's parser, with limits, file names in its errors, and ``wse`` as a class."""

import os
from typing import Any, NoReturn

import yaml
from jsonargparse import ArgumentError, Namespace, set_parsing_settings
from lightning.pytorch.cli import LightningArgumentParser

from lightning_wse.cli._errors import UsageError, involves_user_code
from lightning_wse.cli._instantiation import Instantiator, instantiate
from lightning_wse.cli._limits import MAX_VALUES, check_size, check_structure
from lightning_wse.cli._messages import condense

# A registered name takes no options, so "wse" is read as the class that it stands for.
WSE_CLASSES = {"trainer.strategy": "lightning_wse.WSEStrategy", "trainer.accelerator": "lightning_wse.WSEAccelerator"}

set_parsing_settings(yaml_alias_max_values=MAX_VALUES)


class RecipeParser(LightningArgumentParser):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._module_instantiators: list[Instantiator] = []

    def add_instantiator(self, instantiator: Any, class_type: type, subclasses: bool = True) -> None:
        """LightningCLI adds the two through which ``save_hyperparameters`` sees the recipe's values."""
        self._module_instantiators.append((instantiator, class_type, subclasses))

    def build(self, config: Namespace, *sections: str) -> Namespace:
        """Instantiate some top-level sections of ``config``."""
        chosen = Namespace(**{name: config.get(name) for name in sections})
        return instantiate(self, chosen, self._module_instantiators)

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        raise ArgumentError(None, condense(message)) from ex

    def parse_args(self, args: Any = None, *rest: Any, **kwargs: Any) -> Namespace:  # type: ignore[override]
        by_name = {f"--{key}=wse": f"--{key}={class_path}" for key, class_path in WSE_CLASSES.items()}
        return super().parse_args([by_name.get(arg, arg) for arg in args], *rest, **kwargs)

    def parse_path(self, path: Any, *args: Any, **kwargs: Any) -> Namespace:
        try:
            # Before it is read, since the file might be a checkpoint given by mistake.
            if os.path.isfile(path):
                check_size(os.path.getsize(path))
            return super().parse_path(path, *args, **kwargs)
        except UnicodeDecodeError as error:
            advice = "Save the recipe as UTF-8, and set PYTHONUTF8=1 if the locale has another encoding."
            raise UsageError(f"{path}: this cannot be read as {error.encoding} text. {advice}") from error
        except (ArgumentError, yaml.YAMLError) as error:
            if involves_user_code(error):
                raise
            raise UsageError(f"{path}: {error}") from error

    def parse_string(self, content: str, *args: Any, **kwargs: Any) -> Namespace:
        try:
            check_size(len(content))
            check_structure(content)
        except yaml.MarkedYAMLError as error:
            place = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
            self.error(f"{place}invalid YAML: {error.problem}", error)
        except yaml.YAMLError as error:
            self.error(str(error), error)
        config = super().parse_string(content, *args, **kwargs)
        for key, class_path in WSE_CLASSES.items():
            if config.get(key) == "wse":
                config[key] = Namespace(class_path=class_path)
        return config
