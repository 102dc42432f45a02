"""Translates Model Zoo trainer files into native recipes."""

import argparse
import dataclasses
from collections.abc import Callable
from typing import Any


@dataclasses.dataclass(frozen=True)
class Translation:
    config: dict[str, Any]
    notices: list[str]
    check_only: bool
    spell: Callable[[str], str]


def recognizes(document: dict[str, Any]) -> bool:
    return False


def add_flags(parser: argparse.ArgumentParser) -> None:
    """Lists ``cszoo``'s flags in the help."""


def split_flags(args: list[str]) -> tuple[Any, list[str]]:
    """``cszoo``'s flags, and the rest of the command line."""
    return None, args


def translate(document: dict[str, Any], command: str | None, flags: Any) -> Translation:
    raise NotImplementedError
