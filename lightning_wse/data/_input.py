"""Model Zoo's way of naming a loader: a function and its arguments."""

import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from lightning_wse.data._processor import IGNORED, GptHDF5MapDataProcessor


class DataLoader:
    """Calls `input_fn(*args, **kwargs)` for the real loader, which may be any iterable of batches or a processor."""

    def __init__(self, input_fn: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        if not callable(input_fn):
            raise TypeError(
                f"DataLoader takes a function that makes a loader, not a {type(input_fn).__name__}. "
                "A loader that is already made can be given to the Trainer as it is."
            )
        if input_fn is GptHDF5MapDataProcessor:
            # So that a loader's section of a Model Zoo file can be passed as it is.
            kwargs.pop("data_processor", None)
            if unused := sorted(kwargs.keys() & IGNORED):
                warnings.warn(f"These settings have no effect here: {', '.join(unused)}.", stacklevel=2)
            kwargs = {key: value for key, value in kwargs.items() if key not in IGNORED}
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
