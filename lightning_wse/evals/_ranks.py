"""Shares work among the ranks, so that an error on one is an error on all."""

from collections.abc import Callable
from typing import TypeVar

import torch.distributed as dist

_T = TypeVar("_T")


def place() -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else (0, 1)


class _AnotherRank(RuntimeError):
    pass


def together(work: Callable[[], _T]) -> list[_T]:
    """Each rank's result. It may be nested: a failure then meets the others at their next exchange, and ends there."""
    rank, ranks = place()
    if ranks == 1:
        return [work()]
    gathered: list = [None] * ranks
    try:
        own = work()
    except Exception as error:
        if not getattr(error, "_is_known_to_all", False):
            dist.all_gather_object(gathered, (f"rank {rank}: {type(error).__name__}: {error}", None))
            error._is_known_to_all = True  # type: ignore[attr-defined]
        raise
    dist.all_gather_object(gathered, (None, own))
    for problem in filter(None, (problem for problem, _ in gathered)):
        failure = _AnotherRank(f"The evaluation failed on {problem}")
        failure._is_known_to_all = True  # type: ignore[attr-defined]
        raise failure
    return [result for _, result in gathered]


def shared(count: int, work: Callable[[slice], dict[int, _T]], in_step: bool = False) -> list[_T]:
    """The results by number. ``work`` does the items that the slice picks: with ``in_step``, all on every rank."""
    if in_step:
        try:
            return [each for _, each in sorted(work(slice(None)).items())]
        except Exception as error:
            # The others wait for a weight, and not for news. They end when this rank does.
            error._is_known_to_all = True  # type: ignore[attr-defined]
            raise
    rank, ranks = place()
    found = {key: each for part in together(lambda: work(slice(rank, None, ranks))) for key, each in part.items()}
    return [found[number] for number in range(count)]
