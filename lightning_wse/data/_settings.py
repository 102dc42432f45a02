"""The structured arguments of a data processor, and their checks."""

import math
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypedDict

from lightning_wse._checks import check_at_least, check_switches

# The list comes first, or jsonargparse would turn it into one string.
Folders = list[str | os.PathLike] | str | os.PathLike
Subset = tuple[tuple[float, float], ...]
_FRACTION = r"\s*((?:\d+\.?\d*|\.\d+)(?:[eE]-?\d+)?)\s*"


class _Weighted(TypedDict):
    data_dir: Folders
    weight: float


class MixturePart(_Weighted, total=False):
    data_subset: str | None


class _Named(TypedDict):
    name: Literal["add_sink_tokens"]


class Transform(_Named, total=False):
    sink_token_id: int
    num_sink_tokens: int
    sink_token_start_pos: int
    truncate_to_original_length: bool


class SourceSettings(NamedTuple):
    folders: list[Path]
    subset: Subset
    weight: float = 1.0
    key: str = "data_dir"  # For messages.


class Sinks(NamedTuple):
    sink_token_id: int = 0
    num_sink_tokens: int = 1
    sink_token_start_pos: int = 0
    truncate_to_original_length: bool = False


def check_same(setting: str, name: str, own: int | None, wanted: int) -> None:
    if own not in (None, wanted):
        raise ValueError(f"{setting}: it is {wanted}, and the data has {name}={own}. Leave one of the two out.")


def sources_of(data_dir: Any, mixture: Any, data_subset: str | None) -> list[SourceSettings]:
    """With weights that sum to 1, and without those of weight 0."""
    if (data_dir is None) == (mixture is None):
        raise ValueError("Give exactly one of data_dir and mixture.")
    subset = _subset(data_subset, "data_subset")
    if mixture is None:
        return [SourceSettings(_folders(data_dir, "data_dir"), subset)]
    if not isinstance(mixture, (list, tuple)):
        raise ValueError(f"mixture is a {type(mixture).__name__}. Give a list of sources.")
    sources = []
    for number, part in enumerate(mixture):
        name = f"mixture[{number}]"
        _check_keys(part, name, ("data_dir", "weight"), ("data_subset",))
        weight, own = part["weight"], part.get("data_subset")
        if isinstance(weight, bool) or not isinstance(weight, (int, float)) or not 0 <= weight < math.inf:
            raise ValueError(f"{name}.weight must be a number of at least 0, not {weight!r}.")
        chosen = subset if own is None else _subset(own, f"{name}.data_subset")
        key = f"{name}.data_dir"
        sources.append(SourceSettings(_folders(part["data_dir"], key), chosen, weight, key))
    # Added one by one, since from Python 3.12 on `sum` rounds otherwise, and the sources' shares would follow.
    total = 0.0
    for source in sources:
        total += source.weight
    if not total:
        raise ValueError("mixture needs a source whose weight is above 0.")
    return [source._replace(weight=source.weight / total) for source in sources if source.weight]


def sinks_of(transforms: Any, vocab_size: int | None) -> list[Sinks]:
    found = []
    for number, transform in enumerate(transforms if isinstance(transforms, (list, tuple)) else [transforms]):
        name = f"data_transforms[{number}]"
        if isinstance(transform, Mapping) and transform.get("name") != "add_sink_tokens":
            raise ValueError(f"{name}.name is {transform.get('name')!r}. The only transform is 'add_sink_tokens'.")
        _check_keys(transform, name, ("name",), Sinks._fields)
        sinks = Sinks(**{key: value for key, value in transform.items() if key != "name"})
        check_at_least(0, **{f"{name}.{key}": getattr(sinks, key) for key in Sinks._fields[:3]})
        check_switches(**{f"{name}.truncate_to_original_length": sinks.truncate_to_original_length})
        if vocab_size is not None and sinks.sink_token_id >= vocab_size:
            raise ValueError(f"{name}.sink_token_id is {sinks.sink_token_id}, but vocab_size is {vocab_size}.")
        found.append(sinks)
    return found


def _check_keys(value: Any, name: str, required: Sequence[str], optional: Sequence[str]) -> None:
    if not isinstance(value, Mapping) or not {*required} <= value.keys() <= {*required, *optional}:
        found = f"has {', '.join(map(str, value))}" if isinstance(value, Mapping) else "is not a mapping"
        raise ValueError(f"{name} {found}. It needs {' and '.join(required)}, and may have {', '.join(optional)}.")


def _folders(value: Any, name: str) -> list[Path]:
    folders = value if isinstance(value, (list, tuple)) else [value]
    if not folders or not all(isinstance(folder, (str, os.PathLike)) for folder in folders):
        raise ValueError(f"{name} is {value!r}. Name at least one folder of .h5 files.")
    return [Path(os.path.abspath(os.path.expanduser(folder))) for folder in folders]


def _subset(text: str | None, name: str) -> Subset:
    if text is None:
        return ((0.0, 1.0),)
    matches = [re.fullmatch(f"{_FRACTION}-{_FRACTION}", part[:100]) for part in str(text).split(",")]
    ranges = tuple((float(match[1]), float(match[2])) for match in matches if match)
    bounds = [bound for pair in ranges for bound in pair]
    if not all(matches) or bounds != sorted(bounds) or bounds[-1] > 1 or any(low == high for low, high in ranges):
        raise ValueError(f'{name} is {text!r}. Give ascending ranges between 0 and 1, such as "0.0-0.5,0.75-1.0".')
    return ranges
