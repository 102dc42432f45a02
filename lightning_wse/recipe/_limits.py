"""Refuses YAML that would take too long to load, or that would lose a setting, before anything is built from it."""

from dataclasses import dataclass, field
from typing import NamedTuple

import yaml

MAX_BYTES = 2**20
MAX_VALUES = 100_000
MAX_CHARACTERS = 4 * MAX_BYTES
MAX_DEPTH = 64
MAX_PHASES = 200

_NOT_A_MAPPING = "a recipe is a mapping with sections such as `model:` and `trainer:`"


class _Size(NamedTuple):
    values: int = 1
    characters: int = 0
    depth: int = 0


@dataclass
class _Collection:
    """A mapping or list that has started and not yet ended."""

    start: yaml.CollectionStartEvent
    before: _Size
    deepest: int = 0
    children: int = 0
    keys: set[str] = field(default_factory=set)

    def add(self, child: yaml.NodeEvent, repeated: list[str] | None) -> None:
        is_key = isinstance(self.start, yaml.MappingStartEvent) and self.children % 2 == 0
        self.children += 1
        if is_key and isinstance(child, yaml.ScalarEvent) and child.value != "<<":
            if child.value in self.keys:
                refusal = _refusal(f"the key {child.value!r} appears twice", child)
                if repeated is None:
                    raise refusal
                repeated.append(str(refusal))
            self.keys.add(child.value)


def check_size(nbytes: int) -> None:
    if nbytes > MAX_BYTES:
        raise yaml.YAMLError(f"a recipe may have {MAX_BYTES:,} bytes, and this has more")


def check_structure(text: str, repeated: list[str] | None = None) -> None:
    """Raise ``YAMLError`` unless ``text`` is one mapping within the limits, with no repeated key.

    This reads events, because loading expands merge keys exponentially and recurses without a bound.
    With ``repeated``, the complaints about keys are added to it and not raised.
    """
    values = characters = 0
    sizes: dict[str | None, _Size] = {}
    stack: list[_Collection] = []
    for event in yaml.parse(text, Loader=yaml.CSafeLoader):
        if isinstance(event, yaml.CollectionEndEvent):
            ended = stack.pop()
            before = ended.before
            size = _Size(values - before.values, characters - before.characters, ended.deepest - before.depth)
            sizes[ended.start.anchor] = size
            if stack:
                stack[-1].deepest = max(stack[-1].deepest, ended.deepest)
        elif isinstance(event, yaml.NodeEvent):
            if stack:
                stack[-1].add(event, repeated)
            elif not isinstance(event, yaml.MappingStartEvent):
                raise _refusal(_NOT_A_MAPPING, event)
            size = _Size()
            if isinstance(event, yaml.CollectionStartEvent):
                stack.append(_Collection(event, _Size(values, characters, len(stack))))
            elif isinstance(event, yaml.ScalarEvent):
                size = sizes[event.anchor] = _Size(characters=len(event.value))
            elif any(each.start.anchor == event.anchor for each in stack):
                raise _refusal(f"the alias *{event.anchor} is inside the value that it stands for", event)
            else:
                size = sizes.get(event.anchor, size)
            values, characters = values + size.values, characters + size.characters
            stack[-1].deepest = max(stack[-1].deepest, len(stack) + size.depth)
            if values > MAX_VALUES:
                raise _refusal(f"a recipe may have {MAX_VALUES:,} keys and values, with its aliases expanded", event)
            if characters > MAX_CHARACTERS:
                raise _refusal(f"a recipe may have {MAX_CHARACTERS:,} characters, with its aliases expanded", event)
            if stack[-1].deepest > MAX_DEPTH:
                raise _refusal(f"a recipe may be nested {MAX_DEPTH} levels deep", event)
    if not values:
        raise yaml.YAMLError(f"this is empty, and {_NOT_A_MAPPING}")


def _refusal(problem: str, event: yaml.Event) -> yaml.YAMLError:
    assert event.start_mark is not None
    return yaml.YAMLError(f"line {event.start_mark.line + 1}: {problem}")
