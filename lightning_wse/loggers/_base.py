"""What a Model Zoo logger is."""

import abc
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.loggers import Logger as LightningLogger

# Each is told of a Lightning Trainer that has one of these loggers. The bridge, a layer above, adds itself.
watchers: list[Callable[["pl.Trainer"], None]] = []


class Logger(LightningLogger):
    """A subclass defines `log_metrics`, and may define any hook of a Model Zoo callback."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        finalize: Any = cls.finalize
        if len(inspect.signature(finalize, follow_wrapped=False).parameters) == 1:
            # Model Zoo's hook, for the trainer's end. Lightning calls the same name with a status, after every run.
            @functools.wraps(finalize)
            def unless_from_lightning(self: Logger, status: str | None = None) -> None:
                if status is None:
                    finalize(self)

            cls.finalize = unless_from_lightning  # type: ignore[method-assign]

    @abc.abstractmethod
    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        """Records numbers, tensors of any shape or text, by tag."""

    @property
    def name(self) -> Any:
        return vars(self).get("name", "")

    @name.setter
    def name(self, value: str | None) -> None:
        """In Model Zoo the attribute is free for a subclass's own use."""
        vars(self)["name"] = value

    @property
    def version(self) -> Any:
        return ""

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """Model Zoo's loggers record none."""

    def log_graph(self, model: Any, input_array: Any = None) -> None:
        """The one call through which Lightning lets a logger find its Trainer."""
        for watcher in watchers:
            watcher(model.trainer)

    def pre_setup(self, trainer: Any) -> None: ...

    def setup(self, trainer: Any) -> None: ...

    def finalize(self, status: str | None = None) -> None:
        """Lightning calls this with a status after each run. The logger may be used again afterwards."""
        self.save()
