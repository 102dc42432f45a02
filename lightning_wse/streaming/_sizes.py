"""Byte counts as users type and read them."""

import re
from decimal import Decimal

KIB, MIB, GIB = 2**10, 2**20, 2**30

_UNITS = {"b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("b", 1000), ("ib", 1024))
}
_SIZE = re.compile(r"\s*(\d{1,20}(?:\.\d{1,20})?)\s*([a-z]*)\s*", re.ASCII | re.IGNORECASE)


def parse_size(value: int | str, name: str) -> int:
    """Read ``value``, the option called ``name``, as a positive number of bytes."""
    match = _SIZE.fullmatch(str(value))
    if match:
        number, unit = Decimal(match[1]), match[2].lower() or "b"
        nbytes = number * _UNITS.get(unit, 0)
        # A fraction of a byte means that the unit was forgotten.
        if nbytes >= 1 and (unit != "b" or nbytes == int(nbytes)):
            return int(nbytes)
    raise ValueError(
        f"{name}={value!r} is not a positive size. Give a whole number of bytes, or a number and one of the units "
        "KiB, MiB, GiB, TiB, KB, MB, GB and TB, such as '2GiB'."
    )


def format_size(nbytes: int) -> str:
    for power, unit in ((4, "TiB"), (3, "GiB"), (2, "MiB"), (1, "KiB")):
        if nbytes >= 1024**power:
            return f"{nbytes / 1024**power:.1f} {unit}"
    return f"{nbytes} B"


def round_up(nbytes: int, multiple: int) -> int:
    return -(-nbytes // multiple) * multiple
