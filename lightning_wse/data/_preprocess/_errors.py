"""What can be wrong with a record, or missing from the installation."""

import contextlib
from collections.abc import Iterator


class BadRecord(ValueError):
    """It stops the run, unless bad records are skipped."""


class Undecodable(BadRecord):
    """A line that is not JSON."""


class Unusable(Exception):
    """A sound record that gives no sample. The message is the reason, by which such records are counted."""


@contextlib.contextmanager
def needing_extra() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        advice = "Install the extra that has it: pip install 'lightning-wse[hf]'"
        raise ValueError(f"Preprocessing needs the package {error.name}. {advice}") from None
