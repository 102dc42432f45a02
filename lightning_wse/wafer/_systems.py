"""Cerebras systems, by the vendor's published figures."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class System:
    name: str
    wafer: str
    cores: int
    sram_gigabytes: int

    def __str__(self) -> str:
        return f"{self.name} ({self.wafer}: {self.cores:,} cores, {self.sram_gigabytes} GB of SRAM)"


SYSTEMS = {
    system.name: system for system in (System("CS-2", "WSE-2", 850_000, 40), System("CS-3", "WSE-3", 900_000, 44))
}
