"""Sample rates, for other callbacks to read."""

from lightning_wse.callbacks._performance import Performance
from lightning_wse.callbacks._view import live


class RateProfiler(Performance):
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
    def projected_rate(self) -> float | None:
        """Samples a second on the Cerebras systems that the run models. It is no measurement, and None between runs."""
        running = (view for view in live if view._lightning and any(each is self for each in view.all_callbacks))
        return next((self._figures(view)["projected_samples_per_sec"] for view in running), None)

    @property
    def elapsed_seconds(self) -> float:
        return self._meter.seconds

    @property
    def total_count(self) -> int:
        return self._meter.samples
