"""Refuses YAML that would take too long to load, or that would lose a setting, before anything is built from it."""

from dataclasses import dataclass, field

import yaml

MAX_BYTES = 2**20
MAX_VALUES = 20_000
MAX_DEPTH = 64

_NOT_A_MAPPING = "a recipe is a mapping with sections such as `model:` and `trainer:`"


@dataclass
class _Collection:
    """A mapping or list that has started and not yet ended."""

    start: yaml.CollectionStartEvent
    values_before: int
    children: int = 0
    keys: set[str] = field(default_factory=set)

    def add(self, child: yaml.NodeEvent) -> None:
        is_key = isinstance(self.start, yaml.MappingStartEvent) and self.children % 2 == 0
        self.children += 1
        if is_key and isinstance(child, yaml.ScalarEvent) and child.value != "<<":
            if child.value in self.keys:
                raise _refusal(f"the key {child.value!r} appears twice", child)
            self.keys.add(child.value)


def check_size(nbytes: int) -> None:
    if nbytes > MAX_BYTES:
        raise yaml.YAMLError(f"a recipe may have {MAX_BYTES:,} bytes, and this has {nbytes:,}")


def check_structure(text: str) -> None:
    """Raise ``YAMLError`` unless ``text`` is one mapping within the limits, with no repeated key.

    This reads events, because loading expands merge keys exponentially and recurses without a bound.
    """
    values = 0
    anchor_sizes: dict[str | None, int] = {}
    stack: list[_Collection] = []
    for event in yaml.parse(text, Loader=yaml.CSafeLoader):
        if isinstance(event, yaml.CollectionEndEvent):
            ended = stack.pop()
            anchor_sizes[ended.start.anchor] = values - ended.values_before
        elif isinstance(event, yaml.NodeEvent):
            if stack:
                stack[-1].add(event)
            elif not isinstance(event, yaml.MappingStartEvent):
                raise _refusal(_NOT_A_MAPPING, event)
            if isinstance(event, yaml.CollectionStartEvent):
                stack.append(_Collection(event, values))
            values += anchor_sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
            if values > MAX_VALUES:
                raise _refusal(f"a recipe may have {MAX_VALUES:,} keys and values, with its aliases expanded", event)
            if len(stack) > MAX_DEPTH:
                raise _refusal(f"a recipe may be nested {MAX_DEPTH} levels deep", event)
    if not values:
        raise yaml.YAMLError(f"this is empty, and {_NOT_A_MAPPING}")


def _refusal(problem: str, event: yaml.Event) -> yaml.YAMLError:
    assert event.start_mark is not None
    return yaml.YAMLError(f"line {event.start_mark.line + 1}: {problem}")
