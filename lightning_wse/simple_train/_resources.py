"""The hardware that a run asks for."""

import dataclasses
from typing import Any, Literal

from lightning_wse._checks import check_counts
from lightning_wse._schema import Checked, filled


@dataclasses.dataclass(frozen=True)
class DeviceConfig(Checked):
    """`count` devices on each node. For the CPU that is the number of processes."""

    kind: Literal["cpu", "gpu", "tpu"] = "cpu"
    variant: str | None = None
    count: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        check_counts(1, count=self.count)

    @classmethod
    def _read(cls, given: Any, path: str) -> "DeviceConfig":
        return filled(cls, {"kind": given.lower()} if isinstance(given, str) else given, path)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ResourceConfig(Checked):
    """`device` and `replicas`, the nodes, decide the run. The rest is for a cluster's scheduler, and gives a notice."""

    cpu: int | float = 1
    ram: str = "4g"
    disk: str = "16g"
    device: DeviceConfig = dataclasses.field(default_factory=DeviceConfig)
    preemptible: bool = True
    regions: list[str] | None = None
    zone: str | None = None
    replicas: int = 1
    device_alternatives: list[str] | None = None
    image: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_counts(1, replicas=self.replicas)

    @classmethod
    def with_cpu(cls, count: int = 1, **others: Any) -> "ResourceConfig":
        return cls(device=DeviceConfig("cpu", count=count), **others)

    @classmethod
    def with_gpu(cls, type: str | None = None, count: int = 1, **others: Any) -> "ResourceConfig":
        return cls(device=DeviceConfig("gpu", type, count), **others)

    @classmethod
    def with_tpu(cls, type: str, slice_count: int = 1, **others: Any) -> "ResourceConfig":
        """`SimpleTrainConfig` refuses it."""
        return cls(device=DeviceConfig("tpu", type), replicas=slice_count, **others)

    def chip_count(self) -> int:
        """The devices of all nodes."""
        return self.device.count * self.replicas

    def _idle(self) -> list[str]:
        fields = (each for each in dataclasses.fields(self) if each.name not in ("device", "replicas"))
        names = [each.name for each in fields if getattr(self, each.name) != each.default]
        return names + ["device.variant"] * (self.device.variant not in (None, "auto"))
