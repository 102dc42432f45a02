"""The process groups of a run. Each thread has its own, since the collectives of one group must keep their order."""

import dataclasses
import os
import uuid
import warnings
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist

Value = TypeVar("Value")


@dataclasses.dataclass(frozen=True)
class Group:
    """By default, this process alone."""

    handle: Any = None
    rank: int = 0
    size: int = 1

    @classmethod
    def of(cls, handle: Any) -> "Group":
        return cls(handle, dist.get_rank(handle), dist.get_world_size(handle))

    def gather(self, value: Value) -> list[Value]:
        """Every member's ``value``, once all have given theirs."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self.handle)
        return values


@dataclasses.dataclass(frozen=True)
class Groups:
    everyone: Group
    node: Group  # The ranks that can map each other's memory.
    gradients: Group  # On the run's own backend. The others carry host tensors, which NCCL cannot.
    health: Group

    @classmethod
    def create(cls, node_rank: int, timeout: timedelta) -> "Groups":
        everyone, health = (Group.of(dist.new_group(backend="gloo", timeout=timeout)) for _ in range(2))
        gradients = Group.of(dist.new_group(timeout=timeout))
        node, _ = dist.new_subgroups_by_enumeration(_nodes(everyone, node_rank), timeout, "gloo")
        return cls(everyone, Group.of(node), gradients, health)

    def destroy(self) -> None:
        for group in (self.everyone, self.node, self.gradients, self.health):
            dist.destroy_process_group(group.handle)


def _nodes(everyone: Group, node_rank: int) -> list[list[int]]:
    """The ranks of each node; or each rank alone, where containers keep them apart."""
    token = f"wse-{uuid.uuid4()}"
    with os.fdopen(os.memfd_create(token)) as proof:
        cards = everyone.gather((node_rank, f"/proc/{os.getpid()}/fd/{proof.fileno()}", token))
        reachable = all(everyone.gather(all(_links_to(*card) for node, *card in cards if node == node_rank)))
    if not reachable:
        warnings.warn(
            "The ranks of a node cannot open each other's files through /proc, so each keeps its own weights and "
            "optimizer state. To share them, run a node's ranks as one user in one container.",
            stacklevel=2,
        )
        return [[rank] for rank in range(everyone.size)]
    nodes = [node for node, _, _ in cards]
    return [[rank for rank, each in enumerate(nodes) if each == node] for node in sorted(set(nodes))]


def _links_to(path: str, token: str) -> bool:
    try:
        return token in os.readlink(path)
    except OSError:
        return False
