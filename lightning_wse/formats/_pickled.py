"""Reads a pickle's opcodes as data. Nothing is imported or called."""

import pickletools
from dataclasses import dataclass
from typing import Any

MAX_BYTES = 16 * 2**20
MAX_DEPTH = 100
SCALARS = (type(None), bool, int, float, str, bytes)
_VALUES = {"BININT", "BININT1", "BININT2", "LONG1", "LONG4", "BINFLOAT", "SHORT_BINBYTES", "BINBYTES"}
_VALUES |= {"SHORT_BINUNICODE", "BINUNICODE"}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_EMPTY = {"EMPTY_LIST": list, "EMPTY_DICT": dict, "EMPTY_SET": set}
# How many items an opcode takes from the stack. None stands for all since the last mark.
_TAKES = {
    **{"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3, "APPEND": 1, "SETITEM": 2, "BUILD": 1},
    **dict.fromkeys(("STACK_GLOBAL", "REDUCE", "NEWOBJ"), 2),
    **dict.fromkeys(("TUPLE", "APPENDS", "SETITEMS", "ADDITEMS", "FROZENSET")),
}


@dataclass(frozen=True)
class PickledObject:
    """Stands for an object in a checkpoint that could only be rebuilt by running code.

    Args:
        entry: The dotted path of the object in the checkpoint.
    """

    entry: str


@dataclass(eq=False, repr=False)
class Call:
    """What unpickling would have called. ``function`` is a dotted name."""

    function: Any
    arguments: Any
    state: Any = None


def parse(pickled: bytes) -> Any:
    """Containers and scalars as themselves, and a ``Call`` for anything else. Raises ValueError."""
    if len(pickled) > MAX_BYTES:
        raise ValueError(f"it is longer than {MAX_BYTES // 2**20} MiB")
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[Any, Any] = {}
    try:
        for opcode, argument, _ in pickletools.genops(pickled):
            name = opcode.name
            if name in _VALUES or name in _CONSTANTS:
                stack.append(_CONSTANTS.get(name, argument))
            elif name in _EMPTY:
                stack.append(_EMPTY[name]())
            elif name == "MARK":
                marks.append(len(stack))
            elif name in ("MEMOIZE", "BINPUT", "LONG_BINPUT"):
                memo[len(memo) if argument is None else argument] = stack[-1]
            elif name in ("BINGET", "LONG_BINGET"):
                stack.append(memo[argument])
            elif name == "GLOBAL":
                stack.append(Call(str(argument).replace(" ", "."), None))
            elif name in _TAKES:
                count = _TAKES[name]
                start = marks.pop() if count is None else len(stack) - count
                items, stack[start:] = stack[start:], []
                _apply(name, items, stack)
            elif name not in ("PROTO", "FRAME", "STOP"):
                raise ValueError(f"it uses the opcode {name}")
        return stack.pop()
    except (LookupError, TypeError, AttributeError):
        raise ValueError("its opcodes make no sense") from None


def _apply(name: str, items: list[Any], stack: list[Any]) -> None:
    if name.startswith("TUPLE"):
        stack.append(tuple(items))
    elif name.startswith("APPEND"):
        stack[-1].extend(items)
    elif name.startswith("SETITEM"):
        stack[-1].update(zip(_keys(items[::2]), items[1::2], strict=True))
    elif name == "ADDITEMS":
        set.update(stack[-1], _keys(items))
    elif name == "FROZENSET":
        stack.append(frozenset(_keys(items)))
    elif name == "STACK_GLOBAL":
        stack.append(Call(".".join(items)[:200], None))
    elif name == "BUILD":
        stack[-1].state = items[0]
    else:
        stack.append(Call(items[0].function, items[1]))


def _keys(items: list[Any]) -> list[Any]:
    # Hashing tuples that share their parts can take for ever.
    if not all(isinstance(item, SCALARS) for item in items):
        raise ValueError("it has a key that is not a number or a string")
    return items


def as_data(pickled: bytes, entry: str) -> Any:
    """The value if it is made of containers and scalars alone, and otherwise a placeholder."""
    budget = len(pickled)  # Each item takes a byte, unless the pickle repeats whole containers.

    def is_data(value: Any, depth: int) -> bool:
        nonlocal budget
        budget -= 1
        if budget < 0 or depth > MAX_DEPTH or isinstance(value, Call):
            return False
        items = value.values() if isinstance(value, dict) else value
        return isinstance(value, SCALARS) or all(is_data(item, depth + 1) for item in items)

    try:
        value = parse(pickled)
    except ValueError:
        return PickledObject(entry)
    return value if is_data(value, 0) else PickledObject(entry)
