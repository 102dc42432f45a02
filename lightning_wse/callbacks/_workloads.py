"""Counts the work of a LightningModule's step, or of a Model Zoo model's forward pass, without running either."""

import inspect
import warnings
from collections.abc import Mapping
from typing import Any
from unittest import mock

import lightning.pytorch as pl
import torch
from lightning.pytorch.utilities.seed import isolate_rng
from lightning_utilities import apply_to_collection
from torch import Tensor, nn

from lightning_wse import _summaries
from lightning_wse.callbacks._outputs import as_outputs
from lightning_wse.loggers._rates import samples_in
from lightning_wse.models._shape import windows_of
from lightning_wse.wafer._counting import count
from lightning_wse.wafer._meta import as_meta, sparing, twin_of
from lightning_wse.wafer._workload import Workload

STEPS = {"fit": "training_step", "validate": "validation_step", "test": "test_step", "predict": "predict_step"}


class Uncountable(Exception):
    pass


def tensors_of(batch: Any, kinds: Any = Tensor) -> list[Tensor]:
    found: list[Tensor] = []
    apply_to_collection(batch, kinds, lambda each: found.append(each) or each, allow_frozen=True)  # type: ignore[func-returns-value]
    return found


def shapes_of(batch: Any) -> tuple[Any, ...]:
    return tuple((each.shape, each.dtype) for each in tensors_of(batch))


def length_of(batch: Any) -> int | None:
    """Of a sample, if the batch is made of tokens."""
    tokens = batch.get("input_ids") if isinstance(batch, Mapping) else None
    tokens = next(iter(tensors_of(batch if tokens is None else tokens)), None)
    return tokens.shape[1] if tokens is not None and tokens.dim() == 2 and not tokens.is_floating_point() else None


def is_ours(model: nn.Module) -> bool:
    return type(model).__module__.startswith("lightning_wse.models.")


def workload_of(model: nn.Module, batch: Any, command: str = "fit", optimizers: int = 1) -> Workload:
    """Raises `Uncountable` for a step that needs real values."""
    try:
        with isolate_rng(), warnings.catch_warnings(), _summaries.collecting(None), torch.inference_mode(False):
            warnings.simplefilter("ignore")  # The real step repeats them.
            twin = twin_of(model)
            meta = apply_to_collection(batch, Tensor, as_meta, allow_frozen=True)
            with torch.set_grad_enabled(command == "fit"), sparing(model):
                step = _step_of(twin, meta, command, optimizers)
                return count(twin, step, max(samples_in(batch), 1), length_of(batch), windows_of(twin))
    except Exception as error:
        reason = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]:.200}"
        raise Uncountable(f"its step cannot run on the meta device ({reason})") from error


def _step_of(twin: Any, batch: Any, command: str, optimizers: int) -> Any:
    run = twin
    if command != "fit":
        twin.eval()
    if isinstance(twin, pl.LightningModule):
        # Whatever the step does to its Trainer, its loggers and its optimizers must come to nothing.
        twin.trainer = mock.MagicMock(global_step=0, current_epoch=0, global_rank=0, world_size=1, max_steps=1)
        stand_ins = [mock.MagicMock() for _ in range(optimizers)]
        vars(twin.to("meta")).update(
            log=mock.Mock(),
            log_dict=mock.Mock(),
            clip_gradients=mock.Mock(),
            lr_schedulers=mock.MagicMock(),
            optimizers=lambda *_, **__: stand_ins if optimizers > 1 else mock.MagicMock(),
            manual_backward=Tensor.backward,
        )
        run = getattr(twin, STEPS[command])
    # The batch's index, and the loader's.
    others = [] if run is twin else [*inspect.signature(run).parameters.values()][1:]
    indices = [0 for each in others if each.default is each.empty and each.kind is not each.VAR_KEYWORD]

    def step() -> None:
        loss = as_outputs(run(batch, *indices)).get("loss")
        if loss is not None and loss.requires_grad and getattr(twin, "automatic_optimization", True):
            loss.backward()

    return step
