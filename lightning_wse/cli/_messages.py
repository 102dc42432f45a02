"""Shortens jsonargparse's errors, which list a failure for every type that an option could have had."""

import re

_KEY = re.compile(r'Parser key "(.+?)":\s*(.*)')
# The parser of a nested class has already condensed its part.
_CONDENSED = re.compile(r"([a-z_][\w.]*): (.+)")
_CLASS = re.compile(r"Problem with given class_path '(.+)':")
_EXPECTED = re.compile(r"(?:Expected an? |Not a valid subclass of )(?:<class '(.+)'>|(\S+|typing\..+\]))")
_FILLER = ("Does not validate", "Subtypes:", "Errors:", "Given value type:", "Subclass types", "a class", "a dict")


def condense(message: str) -> str:
    """One line with the option's full path and the first specific complaint; other messages come back as they are."""
    if not _KEY.match(message):
        return message
    keys: list[str] = []
    expected: list[str] = []
    owner = ""
    for raw in message.splitlines():
        line = raw.strip().removeprefix("- ")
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
            return f"{'.'.join(keys)}: {complaint}{owner}"
    return message
