"""Model Zoo's way of naming a loader: a function and its arguments."""

import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from lightning_wse._schema import named_keys
from lightning_wse.data._base import DataProcessor
from lightning_wse.data._processor import IGNORED, GptHDF5MapDataProcessor


def idle_keys(kind: type[DataProcessor]) -> frozenset[str]:
    """The keys of Model Zoo's files that mean nothing to this processor."""
    # The processors of tokens take these two only to warn of them.
    in_vain = {"shuffle_buffer", "use_worker_cache"} if issubclass(kind, GptHDF5MapDataProcessor) else set()
    return (IGNORED | {"shuffle_buffer", "vocab_size"}) - named_keys(kind) | in_vain | kind._idle_keys


class DataLoader:
    """Calls `input_fn(*args, **kwargs)` for the real loader, which may be any iterable of batches or a processor."""

    def __init__(self, input_fn: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        if not callable(input_fn):
            raise TypeError(
                f"DataLoader takes a function that makes a loader, not a {type(input_fn).__name__}. "
                "A loader that is already made can be given to the Trainer as it is."
            )
        if isinstance(input_fn, type) and issubclass(input_fn, DataProcessor):
            # So that a loader's section of a Model Zoo file can be passed as it is.
            kwargs.pop("data_processor", None)
            if unused := sorted(kwargs.keys() & idle_keys(input_fn)):
                warnings.warn(f"These settings have no effect here: {', '.join(unused)}.", stacklevel=2)
            kwargs = {key: value for key, value in kwargs.items() if key not in unused}
        self._make = functools.partial(input_fn, *args, **kwargs)

    @functools.cached_property
    def dataloader(self) -> Any:
        return self._create()

    def _create(self) -> Any:
        made = self._make()
        return made.create_dataloader() if hasattr(made, "create_dataloader") else made

    def __iter__(self) -> Iterator[Any]:
        return iter(self.dataloader)

    def __len__(self) -> int:
        return len(self.dataloader)
