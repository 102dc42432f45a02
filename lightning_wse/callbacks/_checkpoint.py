"""When checkpoints are written, and how they are named and found."""

import re
import string
import time
from pathlib import Path
from typing import Any

from lightning_wse._checks import check_counts
from lightning_wse.callbacks._machinery import Machinery


class Checkpoint(Machinery):
    """Writes `.mdl` checkpoints into `model_dir`, and says which one a run starts from.

    Args:
        steps: Save every so many steps of a fit, and at its end. None or 0 saves nothing.
        autoload_last_checkpoint: Start from the newest checkpoint in `model_dir`, unless `ckpt_path` is given.
        disable_strict_checkpoint_loading: Tolerate weights that only the model or only the checkpoint has.
        save_initial_checkpoint: Also save before the first step.
        checkpoint_name: The file's name, with `{step}`. If it is taken, the time is added to the step.
    """

    def __init__(
        self,
        steps: int | None = None,
        autoload_last_checkpoint: bool = True,
        disable_strict_checkpoint_loading: bool = False,
        save_initial_checkpoint: bool = False,
        checkpoint_name: str = "checkpoint_{step}.mdl",
    ) -> None:
        check_counts(0, steps=steps)
        parts = list(string.Formatter().parse(checkpoint_name))
        fields = [(field, spec, conversion) for _, field, spec, conversion in parts if field is not None]
        if fields != [("step", "", None)] or "/" in checkpoint_name:
            raise ValueError(
                f"checkpoint_name={checkpoint_name!r} must be a file name with {{step}}, and no other field."
            )
        self.steps = steps
        self.autoload_last_checkpoint = autoload_last_checkpoint
        self.disable_strict_checkpoint_loading = disable_strict_checkpoint_loading
        self.save_initial_checkpoint = save_initial_checkpoint
        self.checkpoint_name = checkpoint_name
        step = r"(\d+)(?:_(\d{8}_\d{6}))?"
        self._pattern = re.compile("".join(re.escape(text) + (step if field else "") for text, field, _, _ in parts))

    def get_all_checkpoints(self, model_dir: str | Path) -> list[Path]:
        """From the oldest to the newest: by step, and then by the time in the name."""
        found = [(self._pattern.fullmatch(path.name), path) for path in Path(model_dir).glob("*")]
        return [path for *_, path in sorted((int(match[1]), match[2] or "", path) for match, path in found if match)]

    def get_latest_checkpoint(self, model_dir: str | Path) -> Path | None:
        return next(reversed(self.get_all_checkpoints(model_dir)), None)

    def _free_path(self, model_dir: Path, step: int) -> Path:
        path, now = model_dir / self.checkpoint_name.format(step=step), time.time()
        while path.exists():
            stamp = time.strftime("%Y%m%d_%H%M%S", time.localtime(now))
            path, now = model_dir / self.checkpoint_name.format(step=f"{step}_{stamp}"), now + 1
        return path

    def on_train_start(self, trainer: Any, model: Any, train_dataloader: Any, loop: Any, loop_idx: int) -> None:
        if self.save_initial_checkpoint and trainer._fit.is_at_start:
            trainer.save_checkpoint()

    def on_train_batch_end(self, trainer: Any, model: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if trainer.should_run_optimizer_step and self.steps and trainer._fit.steps_done % self.steps == 0:
            trainer.save_checkpoint()
        elif trainer._fit.is_over:
            trainer._fit.save_end()
