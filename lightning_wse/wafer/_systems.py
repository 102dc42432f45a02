"""Cerebras systems, by the vendor's published figures."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class System:
    name: str
    wafer: str
    cores: int
    sram_gigabytes: int
    # Against a CS-2.
    speed: int
    # Of a projection that measurements back. There is only one of a CS-3.
    error: float
    link_bytes_per_second: float = 150e9

    @property
    def dense_flops_per_second(self) -> float:
        """The 16-bit peak. That of a CS-3 is not published, and is taken to follow its speed."""
        return 7.5e15 * self.speed

    def __str__(self) -> str:
        return f"{self.name} ({self.wafer}: {self.cores:,} cores, {self.sram_gigabytes} GB of SRAM)"


SYSTEMS = {
    system.name: system
    for system in (System("CS-2", "WSE-2", 850_000, 40, 1, 0.2), System("CS-3", "WSE-3", 900_000, 44, 2, 0.35))
}
