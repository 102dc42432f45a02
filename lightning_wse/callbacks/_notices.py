"""Names the settings that are accepted and have no effect."""

from collections.abc import Iterable, Sequence
from typing import Any


def idle_settings(callbacks: Iterable[Any]) -> list[str]:
    return [name for each in callbacks for name in getattr(each, "notices", list)()]


def notice_of(names: Sequence[str]) -> str:
    return f"These settings have no effect here: {'; '.join(dict.fromkeys(names))}."
