"""What a run records about itself."""

import dataclasses
from typing import Any

from lightning_wse._checks import check_counts
from lightning_wse._schema import Checked
from lightning_wse.callbacks._watch import Target


@dataclasses.dataclass(frozen=True, kw_only=True)
class WatchConfig(Checked):
    """The arguments of the callback `Watch`. It is off without targets, a positive interval, or anything to log."""

    watch_targets: list[Target] | Target = dataclasses.field(default_factory=lambda: ["grads", "params"])
    include_norms: bool = True
    include_per_parameter_norms: bool = True
    include_histograms: bool = False
    split_scan_layers: bool = True
    interval: int = 10

    def __post_init__(self) -> None:
        if isinstance(self.watch_targets, str):
            object.__setattr__(self, "watch_targets", [self.watch_targets])
        super().__post_init__()

    @property
    def is_enabled(self) -> bool:
        return bool(self.watch_targets) and self.interval > 0 and (self.include_norms or self.include_histograms)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ProfilerConfig(Checked):
    """Traces `num_steps` steps from `start_step`, counted from 0. The last two fields are JAX's, and give a notice."""

    enabled: bool = False
    start_step: int = 5
    num_steps: int = 25
    perfetto_link: bool = False
    profile_options: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_counts(0, start_step=self.start_step)
        check_counts(1, num_steps=self.num_steps)
