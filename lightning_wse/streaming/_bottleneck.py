"""Says so when a run is limited by its disk, or by the link to its device."""

import time
import warnings

from lightning_wse.streaming._meter import Meter
from lightning_wse.streaming._sizes import format_size
from lightning_wse.streaming._store import Store

# Long enough that a checkpoint or a neighbour's burst does not count as the run's own pace.
_WINDOW_SECONDS = 30.0
_SHARE = 0.25


class Bottleneck:
    def __init__(self, store: Store, meter: Meter, copies: bool) -> None:
        self._store = store
        self._meter = meter
        self._copies = copies
        self._since: tuple[float, float] | None = None
        self._has_warned = False

    def restart(self) -> None:
        self._since = None

    def after_update(self) -> None:
        """The first step makes the optimizer's state, so it is left out."""
        # A CPU that maps pages of the file cache is busy, not waiting.
        now = time.perf_counter(), self._meter.stall_seconds if self._copies else self._meter.idle_seconds
        since = self._since = self._since or now
        seconds, waited = now[0] - since[0], now[1] - since[1]
        if seconds <= _WINDOW_SECONDS or self._has_warned:
            return
        self._since = now
        if waited > _SHARE * seconds:
            self._has_warned = True
            warnings.warn(
                f"This run is limited by I/O: it waited for MemoryX during {waited / seconds:.0%} of the last "
                f"{seconds:.0f} seconds. The weights move once for each pass whatever its size, so a larger batch "
                f"hides that time. So would {' or '.join(self._remedies())}.",
                stacklevel=2,
            )

    def _remedies(self) -> list[str]:
        remedies = ["a larger device_budget"] * self._copies
        if self._store.on_disk:
            remedies += [
                f"a memoryx_dir on a faster disk than that of {str(self._store.folder)!r}",
                f"enough free RAM to cache its {format_size(self._store.used)}",
            ]
        return remedies
