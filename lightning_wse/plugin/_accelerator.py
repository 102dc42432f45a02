"""The accelerator: the wafer being modelled, and the real device that computes."""

from collections.abc import Callable
from typing import Any, Literal

import lightning.pytorch as pl
import torch
from lightning.pytorch.accelerators import Accelerator, AcceleratorRegistry, CPUAccelerator, CUDAAccelerator
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from lightning_wse._checks import check_choice, check_counts
from lightning_wse.wafer._systems import SYSTEMS

SystemName = Literal["CS-2", "CS-3"]
DeviceName = Literal["auto", "cpu", "cuda"]


class WSEAccelerator(Accelerator):
    """Computes on a CPU or a CUDA GPU under ``WSEStrategy``. It does not drive Cerebras hardware.

    Args:
        system: The Cerebras system that the run models. It never changes the results.
        device: What really computes. "auto" is a CUDA GPU if there is one, and otherwise the CPU.
        num_csx: How many of those systems projections are for. By default one for each device.
    """

    _real: type[CPUAccelerator] | type[CUDAAccelerator] | None = None

    def __new__(
        cls, system: SystemName = "CS-3", device: DeviceName = "auto", num_csx: int | None = None
    ) -> "WSEAccelerator":
        # Lightning asks the class, not the instance, about devices, so each real device has a subclass.
        if cls is WSEAccelerator:
            on_cuda = device == "cuda" or (device == "auto" and CUDAAccelerator.is_available())
            return super().__new__(_OnCUDA if on_cuda else _OnCPU)
        return super().__new__(cls)

    def __init__(self, system: SystemName = "CS-3", device: DeviceName = "auto", num_csx: int | None = None) -> None:
        check_counts(1, num_csx=num_csx)
        check_choice("system", system, SYSTEMS)
        check_choice("device", device, ("auto", "cpu", "cuda"))
        if device == "cuda" and not CUDAAccelerator.is_available():
            raise ValueError("device='cuda' was asked for, but torch finds no CUDA GPU. Use device='cpu' or 'auto'.")
        self.system, self.num_csx = system, num_csx
        self.device = self._backend().name()
        if device not in ("auto", self.device):
            raise ValueError(f"A subclass of WSEAccelerator computes on {self.device!r} here. Use device='auto'.")
        self._engine_stats: Callable[[], dict[str, float]] | None = None

    @classmethod
    def _backend(cls) -> type[CPUAccelerator] | type[CUDAAccelerator]:
        return cls._real or (CUDAAccelerator if CUDAAccelerator.is_available() else CPUAccelerator)

    def setup_device(self, device: torch.device) -> None:
        self._backend()().setup_device(device)

    def setup(self, trainer: "pl.Trainer") -> None:
        if self._engine_stats is None:
            raise MisconfigurationException(
                f"WSEAccelerator was given with {type(trainer.strategy).__name__}, which streams nothing. "
                "Add strategy='wse' to the Trainer."
            )
        self._backend()().setup(trainer)

    def teardown(self) -> None:
        self._backend()().teardown()

    def get_device_stats(self, device: torch.device | str | int) -> dict[str, Any]:
        """The real device's statistics, with resident bytes, bytes streamed and stall time."""
        stats = self._backend()().get_device_stats(device)
        return {**stats, **(self._engine_stats() if self._engine_stats else {})}

    @classmethod
    def parse_devices(cls, devices: Any) -> Any:
        return cls._backend().parse_devices(devices)

    @classmethod
    def get_parallel_devices(cls, devices: Any) -> list[torch.device]:
        return cls._backend().get_parallel_devices(devices)

    @classmethod
    def auto_device_count(cls) -> int:
        return cls._backend().auto_device_count()

    @classmethod
    def is_available(cls) -> bool:
        return cls._backend().is_available()

    @staticmethod
    def name() -> str:
        return "wse"


class _OnCPU(WSEAccelerator, CPUAccelerator):
    _real = CPUAccelerator


class _OnCUDA(WSEAccelerator, CUDAAccelerator):
    _real = CUDAAccelerator


def report_through(accelerator: Accelerator, stats: Callable[[], dict[str, float]]) -> Accelerator:
    """The accelerator that a streamed run uses: the user's, able to report the engine's statistics if it can be."""
    if type(accelerator) in (CPUAccelerator, CUDAAccelerator):
        accelerator = WSEAccelerator(device="cpu" if type(accelerator) is CPUAccelerator else "cuda")
    if isinstance(accelerator, WSEAccelerator):
        accelerator._engine_stats = stats
    return accelerator


AcceleratorRegistry.register("wse", WSEAccelerator, description="A CPU or CUDA GPU that models a wafer", override=True)
