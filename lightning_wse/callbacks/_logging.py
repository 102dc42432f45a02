"""How often metrics pass, and how much the console says."""

import logging

from lightning_wse._checks import check_counts
from lightning_wse.callbacks._machinery import Machinery


class Logging(Machinery):
    """Metrics reach the loggers on every `log_steps`-th step and the last. The others are dropped, not averaged.

    Args:
        log_steps: Counted from the start of a fit or a validation. 0 leaves only the last.
        log_level: For the console and `run.log`.
        wsc_log_level: For a Cerebras cluster. It has no effect.
        enable_act_frequency: For a Cerebras cluster. It has no effect.
    """

    def __init__(
        self,
        log_steps: int = 1,
        log_level: str = "INFO",
        wsc_log_level: dict[str, str | int] | str | None = None,
        enable_act_frequency: bool = False,
    ) -> None:
        check_counts(0, log_steps=log_steps)
        if not isinstance(logging.getLevelName(str(log_level).upper()), int):
            raise ValueError(f"log_level={log_level!r} is not one of DEBUG, INFO, WARNING, ERROR and CRITICAL.")
        self.log_steps = log_steps
        self.log_level = log_level.upper()
        self.wsc_log_level = wsc_log_level
        self.enable_act_frequency = enable_act_frequency

    def notices(self) -> list[str]:
        return [f"logging.{name}" for name in ("wsc_log_level", "enable_act_frequency") if getattr(self, name)]

    def _logs(self, count: int) -> bool:
        return bool(self.log_steps) and count % self.log_steps == 0
