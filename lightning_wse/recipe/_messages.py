"""Keeps messages short. jsonargparse's errors list a failure for every type that an option could have had."""

import re
from collections.abc import Iterable

from lightning_wse._checks import nearest

_KEY = re.compile(r'Parser key "(.+?)":\s*(.*)')
# The parser of a nested class has already condensed its part.
_CONDENSED = re.compile(r"([a-z_][\w.]*): (.+)")
_CLASS = re.compile(r"Problem with given class_path '(.+)':")
_EXPECTED = re.compile(r"(?:Expected an? |Not a valid subclass of )(?:<class '(.+)'>|(\S+|typing\..+\]))")
_CALLABLE = re.compile(r"Type \S.*? expects a function or a callable class: ")
_MISTYPED = re.compile(r"Expected (?:an? )?(?:<class '(.+)'>|typing\.Literal\[(.+)\])(?:\. Got value: (.*))?")
_OWNED = re.compile(r".* \(in \w+(\.\w+)+\)")
_FILLER = ("Does not validate", "Subtypes:", "Errors:", "Given value type:", "Subclass types", "a class", "a dict")
_UNKNOWN = (
    re.compile(r"Group '(.+)' does not accept option '(.+)'"),
    re.compile(r"Option '(.+)' is not accepted"),
    re.compile(r"unrecognized arguments: --([^=\s]+).*", re.DOTALL),
)


def explain_unknown(message: str, keys: Iterable[str]) -> str:
    """Rewords a complaint about a key that is not among ``keys``, which are dotted paths."""
    match = next(filter(None, (pattern.fullmatch(message) for pattern in _UNKNOWN)), None)
    if match is None:
        return message
    path, known = ".".join(match.groups()).split("."), [key.split(".") for key in keys]
    for depth, name in enumerate(path):
        names = {key[depth] for key in known if key[:depth] == path[:depth] and len(key) > depth}
        if name not in names:
            return f"{'.'.join(path[: depth + 1])}: unknown key.{nearest(name, names)}"
    return message


def condense(message: str) -> str:
    """One line with the option's full path and the first specific complaint; other messages come back as they are."""
    if not _KEY.match(message):
        return message
    keys: list[str] = []
    expected: list[str] = []
    owner = ""
    for raw in message.splitlines():
        line = _CALLABLE.sub("", raw.strip().removeprefix("- "))
        if match := _KEY.fullmatch(line) or _CONDENSED.fullmatch(line):
            keys.append(match[1])
            expected.clear()
            line = match[2]
        if match := _CLASS.fullmatch(line):
            owner = f" (in {match[1]})"
        elif match := _EXPECTED.fullmatch(line):
            expected.append((match[1] or match[2]).replace("NoneType", "null"))
        elif line.startswith("Given value:"):
            return f"{'.'.join(keys)}: expected {' or '.join(expected)}, got {line.partition(': ')[2]}{owner}"
        elif line and not line.startswith(_FILLER):
            # A whole section would bury the complaint.
            complaint = line.partition(". Got value: Namespace(")[0]
            if match := _CONDENSED.fullmatch(complaint):
                keys, complaint = [*keys, match[1]], match[2]
            if match := _MISTYPED.fullmatch(complaint):
                complaint = f"expected {match[1] or f'one of {match[2]}'}" + (f", got {match[3]}" if match[3] else "")
            return f"{'.'.join(keys)}: {complaint}{'' if _OWNED.fullmatch(complaint) else owner}"
    return message


def first_few(names: list[str]) -> str:
    return ", ".join([*names[:3], "..."] if len(names) > 3 else names)
