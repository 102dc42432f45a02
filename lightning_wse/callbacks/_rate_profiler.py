"""Sample rates, for other callbacks to read."""

from lightning_wse.callbacks._base import Callback
from lightning_wse.loggers._rates import Metered


class RateProfiler(Metered, Callback):  # type: ignore[misc]
    """Measures the current training segment or validation, over all ranks."""

    @property
    def rate(self) -> float:
        """Samples a second, over the last few batches."""
        return self._meter.rate

    @property
    def global_rate(self) -> float:
        """Samples a second, since the start."""
        return self._meter.global_rate

    @property
    def elapsed_seconds(self) -> float:
        return self._meter.seconds

    @property
    def total_count(self) -> int:
        return self._meter.samples
