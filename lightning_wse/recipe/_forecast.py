"""How each phase would run on Cerebras systems, and on this machine."""

import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from lightning_wse.callbacks._flags import MICRO_BATCH_SIZE, UNSET, flag
from lightning_wse.callbacks._jobs import job_of
from lightning_wse.callbacks._micro_batches import largest_fitting
from lightning_wse.callbacks._workloads import Uncountable, is_ours, workload_of
from lightning_wse.recipe._errors import UsageError, under_key
from lightning_wse.recipe._outline import Outline
from lightning_wse.recipe._plan import footprint_of, plan_of, ranks_on_node
from lightning_wse.recipe._sample import accumulation_of, sample_of, steps_of
from lightning_wse.recipe._self_managed_check import follows, module_of
from lightning_wse.streaming._engine import default_budget
from lightning_wse.streaming._sizes import parse_size
from lightning_wse.wafer import _local
from lightning_wse.wafer._projection import Job, project
from lightning_wse.wafer._workload import Workload

# Beside the float32 state, a cluster keeps a 16-bit copy of each weight, with a 16-bit index.
_WORKING_COPY = 4


@dataclasses.dataclass
class Forecast:
    plan: dict[str, Any]
    job: Job | None


def forecasts(outlines: Sequence[Outline], system: str | None, num_csx: int | None) -> Iterator[Forecast]:
    """``system`` and ``num_csx`` go over the recipe's."""
    step = 0
    for index, outline in enumerate(outlines):
        if outline.phase.keeps_own_checkpoints:
            goes_on = follows(outlines, index) and module_of(outline)._loads("global_step")
        else:
            goes_on = "global_step" in outline.phase.carry
        first = step * goes_on
        with outline.phase.placing_errors():
            forecast = _forecast(outline, system, num_csx, first)
        if outline.command == "fit":
            step = first + ((forecast.plan["projection"] or {}).get("steps") or 0)
        yield forecast


def _forecast(outline: Outline, system: str | None, num_csx: int | None, first_step: int) -> Forecast:
    plan, trainer, owner = plan_of(outline), outline.phase.builder.config.trainer, outline.owner
    model, callbacks = outline.trained, outline.callbacks
    command, setup, state = outline.command, _setup_of(outline), footprint_of(plan)
    ranks = setup.ranks * trainer.num_nodes
    try:
        sample = sample_of(outline, ranks)
        workload = workload_of(model, sample.batch, command, len(outline.optimizers or ()))
        if not any(each.weights for each in workload.layers):
            raise Uncountable("the model has no weights yet")
    except Uncountable as error:
        outline.phase.notify(f"there is no projection and no step time, since {error}.")
        return Forecast(plan | {"projection": None, "local": _local.estimate(setup, state, None, 1, 1)}, None)
    accumulated, modelled = accumulation_of(outline), _arguments(trainer.accelerator)
    with under_key("model"):
        steps = steps_of(outline, sample.batches_in_epoch, first_step)
    job = job_of(
        model,
        workload,
        callbacks,
        command,
        system=system or modelled.get("system", "CS-3"),
        systems=num_csx or modelled.get("num_csx") or (1 if owner else ranks),
        batch_size=sample.batch_size * accumulated,
        steps=steps,
    )
    try:
        projection = project(job, steps)
    except ValueError as error:
        raise UsageError(str(error)) from None
    one_copy = state.total - state.gradients + state.gradients // setup.ranks
    projection["memoryx_bytes"] = one_copy + _WORKING_COPY * state.parameters
    setting = flag(callbacks, MICRO_BATCH_SIZE, command)
    if setting is UNSET and not (owner and setup.tier and is_ours(model)):
        setting = None
    size = _local_size(setup, _local.tier_of(setup, state), workload, setting)
    local = _local.estimate(setup, state, workload, workload.samples * accumulated, size)
    local["seconds_to_finish"] = steps and steps * local["step_seconds"]
    return Forecast(plan | {"projection": projection, "local": local}, job)


def _local_size(setup: _local.Setup, tier: str | None, workload: Workload, setting: Any) -> int:
    if setting is None or isinstance(setting, int):
        return min(setting or workload.samples, workload.samples)
    streams = tier == "disk" or (tier is not None and setup.device.type != "cpu")
    return largest_fitting(workload, setup.device, setup.budget if streams else None, setting)


def _arguments(given: Any) -> dict[str, Any]:
    """Of a strategy or an accelerator, which may be only a name."""
    return dict(getattr(given, "init_args", None) or {})


def _setup_of(outline: Outline) -> _local.Setup:
    trainer = outline.phase.builder.config.trainer
    strategy = _arguments(trainer.strategy)
    on_cpu = "cpu" in (trainer.accelerator, _arguments(trainer.accelerator).get("device"))
    device = torch.device("cpu" if on_cpu or not torch.cuda.is_available() else "cuda")
    budget = strategy.get("device_budget") and parse_size(strategy["device_budget"], "device_budget")
    own = getattr(outline.owner, "precision", None)
    is_half = "16" in str(trainer.precision) or getattr(own, "_autocast_type", None)
    return _local.Setup(
        device=device,
        dtype=torch.bfloat16 if is_half and device.type == "cuda" else torch.float32,
        tier=strategy.get("memoryx", "auto") if outline.phase.builder.streams else None,
        folder=Path(folder).expanduser().resolve() if (folder := strategy.get("memoryx_dir")) else None,
        budget=budget or default_budget(device),
        host_cap=budget if device.type == "cpu" else None,
        ranks=ranks_on_node(outline),
    )
