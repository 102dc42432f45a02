"""Turns a `SimpleTrainConfig` into the sections of a native recipe."""

import dataclasses
import os
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from lightning_wse._checks import check_thresholds
from lightning_wse.callbacks._evaluation_schedule import STEPS_PER_EVAL
from lightning_wse.simple_train._environment import checked_variables
from lightning_wse.simple_train._monitoring import WatchConfig

if TYPE_CHECKING:
    from lightning_wse.simple_train._config import SimpleTrainConfig

Section = dict[str, Any]
# The Trainer's arguments that would contradict a field.
_FIELD_OF = {
    **dict.fromkeys(("max_steps", "max_epochs", "limit_train_batches", "overfit_batches"), "num_train_steps"),
    **dict.fromkeys(("gradient_clip_val", "gradient_clip_algorithm"), "max_grad_norm"),
    "accumulate_grad_batches": "per_device_parallelism",
}


def sections(
    config: "SimpleTrainConfig", folder: str, tokenizer: str | None, save_interval: float, given: Mapping[str, Any]
) -> Section:
    """``given`` is the user's own arguments of the Trainer, to which those in the result are to be added."""
    check_thresholds(save_interval=save_interval)
    if "://" in folder:
        raise ValueError(f"the run's folder must be local, and is {folder}.")
    decided = _decided(config)
    conflicts = _FIELD_OF | {name: field for name, (_, field) in decided.items()}
    for name in (name for name in conflicts if given.get(name) is not None):
        raise ValueError(f"trainer.{name} conflicts with {conflicts[name]}, which decides that. Leave it out.")
    if given.get("enable_checkpointing") is False:
        raise ValueError("trainer.enable_checkpointing: such a run always saves its last step. Leave it out.")
    defaults = {name: value for name, value in _defaults(config, folder).items() if given.get(name) is None}
    callbacks = list(_callbacks(config, folder, tokenizer, save_interval))
    if given.get("logger") is not False:
        callbacks.append({"class_path": "lightning.pytorch.callbacks.LearningRateMonitor"})
    sizes, evaluated = config.train_batch_size, (config.per_device_eval_parallelism, config.per_device_parallelism)
    batches = {
        "batch_size": sizes if isinstance(sizes, int) else [*map(dataclasses.asdict, sizes)],
        "eval_batch_size": next((each for each in evaluated if each not in (None, -1)), None),
        "sequence_length": config.train_seq_len,
        "seed": config.data_seed,
    }
    return {
        **({"env_vars": checked_variables(config.env_vars)} if config.env_vars else {}),
        "batches": _set(batches),
        "optimizer_config": config._optimizer._as_mapping(),
        "trainer": defaults | {name: value for name, (value, _) in decided.items()} | {"callbacks": callbacks},
        "ckpt_path": "last",
    }


def _decided(config: "SimpleTrainConfig") -> dict[str, tuple[Any, str]]:
    """The Trainer's arguments, each with the field that decides it."""
    found: dict[str, tuple[Any, str]] = {"max_steps": (config.num_train_steps, "num_train_steps")}
    # EvaluationSchedule decides the steps. These make Lightning's monitors act after each validation.
    found["check_val_every_n_epoch"] = None, "steps_per_eval"
    found["val_check_interval"] = config.steps_per_eval or STEPS_PER_EVAL, "steps_per_eval"
    if config.max_eval_batches is not None:
        found["limit_val_batches"] = config.max_eval_batches, "max_eval_batches"
    if resources := config.resources:
        hardware = {"accelerator": resources.device.kind, "devices": resources.device.count}
        found |= {name: (each, "resources") for name, each in (hardware | {"num_nodes": resources.replicas}).items()}
    if config.tensor_parallel_size > 1:
        strategy = _class("TensorParallelStrategy", tensor_parallel_size=config.tensor_parallel_size)
        found["strategy"] = strategy, "tensor_parallel_size"
    return found


def _defaults(config: "SimpleTrainConfig", folder: str) -> Section:
    on_gpus = config.resources is not None and config.resources.device.kind == "gpu"
    return _set(
        {
            "default_root_dir": folder,
            "devices": config.tensor_parallel_size if config.tensor_parallel_size > 1 else None,
            "precision": "bf16-mixed" if on_gpus else None,
            "logger": _class("loggers.TensorBoardLogger", summary_dir=folder),
            "log_every_n_steps": 1,
            "num_sanity_val_steps": 0,
        }
    )


def _callbacks(
    config: "SimpleTrainConfig", folder: str, tokenizer: str | None, save_interval: float
) -> Iterator[Section]:
    yield _callback(
        "StartingPoint",
        pretrained=config.initialize_from_hf,
        checkpoint=config.initialize_from_checkpoint_path,
        reset=None if config.reset_data_loader_on_init else False,
        allow_partial_checkpoint=config.allow_partial_checkpoint or None,
    )
    if config.z_loss_weight:
        yield _callback("ZLoss", weight=config.z_loss_weight)
    if config.int8:
        yield _callback("Int8Linear")
    if config.per_device_parallelism > 0:
        yield _callback("EqualMicroBatches", size=config.per_device_parallelism)
    # Before the callback that drops the gradients of a bad step, which are the ones worth seeing.
    if config.watch.is_enabled:
        default = vars(WatchConfig())
        yield _callback("Watch", **{name: each for name, each in vars(config.watch).items() if each != default[name]})
    if window := config.skip_bad_steps:
        yield _callback("SkipBadSteps", rolling_interval_length=None if window is True else window)
    if config.ema_beta is not None:
        yield _callback("WeightEMA", beta=config.ema_beta)
    if (profiler := config.profiler).enabled and profiler.start_step < config.num_train_steps:
        steps = {"start_step": profiler.start_step + 1, "end_step": profiler.start_step + profiler.num_steps}
        yield _callback("OpProfiler", **steps, outdir=os.path.join(folder, "profiler"))
    yield _callback(
        "EvaluationSchedule", steps_per_eval=config.steps_per_eval, steps_per_task_eval=config.steps_per_task_eval
    )
    if config._hf_interval:
        asked = config.steps_per_hf_export or config.hf_generation_eos_token_ids or config.pad_tokenizer_to_match_model
        yield _callback(
            "PeriodicExport",
            path=os.path.join(folder, "hf"),
            every_n_steps=config._hf_interval,
            tokenizer=tokenizer,
            eos_token_ids=config.hf_generation_eos_token_ids,
            pad_tokenizer=config.pad_tokenizer_to_match_model or None,
            required=None if asked else False,
        )
    checkpoints = os.path.join(folder, "checkpoints")
    yield _callback(
        "RollingCheckpoints", dirpath=checkpoints, every_n_steps=config.steps_per_export, save_interval=save_interval
    )


def _callback(name: str, **arguments: Any) -> Section:
    return _class(f"callbacks.{name}", **arguments)


def _class(name: str, **arguments: Any) -> Section:
    return _set({"class_path": f"lightning_wse.{name}", "init_args": _set(arguments) or None})


def _set(values: Section) -> Section:
    return {name: value for name, value in values.items() if value is not None}
