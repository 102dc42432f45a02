"""The forty fields, and what can be wrong with them."""

import dataclasses
import functools
import os
from collections.abc import Callable
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from lightning_wse._checks import check_counts
from lightning_wse._schema import Checked, under
from lightning_wse.data._schedule import BatchSchedule, ScheduleStep
from lightning_wse.formats._hf_tokenizer import check_eos_ids
from lightning_wse.optim._checks import check_number
from lightning_wse.optim._warmup_decay import Curve, Shape
from lightning_wse.simple_train._environment import checked_variables
from lightning_wse.simple_train._fit import fit
from lightning_wse.simple_train._monitoring import ProfilerConfig, WatchConfig
from lightning_wse.simple_train._optimizers import SCHEDULE_FIELDS, AdamConfig, OptimizerConfig
from lightning_wse.simple_train._resources import ResourceConfig

_OF_ADAM = ("learning_rate", "weight_decay", "beta1", "beta2", "epsilon", "max_grad_norm", *SCHEDULE_FIELDS)
_COUNTS = (
    *("num_train_steps", "train_seq_len", "tensor_parallel_size"),
    *("steps_per_eval", "steps_per_task_eval", "steps_per_export"),
)
# For these, -1 stands for "the default" or "never".
_COUNTS_OR_NOT = ("per_device_parallelism", "per_device_eval_parallelism", "steps_per_hf_export")


@dataclasses.dataclass(frozen=True, kw_only=True)
class SimpleTrainConfig(Checked):
    """A training run. Steps are numbered from 0, and a nested config may be given as a mapping.

    Args:
        resources: Devices and nodes. By default the Trainer chooses.
        train_batch_size: Samples in a step, over all devices: a number, or entries with `start` and `value`.
        num_train_steps: Optimizer steps, with those that are skipped.
        learning_rate: AdamW's peak rate. Required without `optimizer_config`.
        train_seq_len: Tokens in a sample. By default the data's own or, where it has none, the model's longest.
        data_seed: Shuffles the training data, and seeds nothing else.
        weight_decay: By default 0.1. Norms, tables and biases are spared.
        beta1: By default 0.9.
        beta2: By default 0.95.
        epsilon: By default 1e-8.
        max_grad_norm: By default 1. 0 turns clipping off.
        warmup: A fraction of the first cycle up to 1, and steps above that. By default 0.01.
        decay: Likewise, of each cycle. By default all that follows the warm-up.
        rewarmup: The warm-up of later cycles. By default 0.
        lr_schedule: The shape of the decay. By default cosine.
        min_lr_ratio: The end of the decay, as a share of the peak. By default 0.1.
        cycle_length: A fraction of the run or a number of steps, or a list of numbers. By default one cycle.
        z_loss_weight: Adds this times the squared logsumexp of each token's logits to its training loss.
        ema_beta: Keeps a moving average of the weights, which is validated, scored and exported.
        skip_bad_steps: Skips outliers and NaNs. A number is how many steps are remembered, and true is 128.
        steps_per_eval: Between validations. By default 1000.
        steps_per_export: Between permanent checkpoints. By default only the last is kept.
        steps_per_task_eval: Between runs of the harnesses among the callbacks. By default 10,000.
        steps_per_hf_export: Between Hugging Face exports. By default `steps_per_export`, and -1 is never.
        hf_generation_eos_token_ids: Where an export's generation stops, beside the tokenizer's own id.
        per_device_parallelism: Samples in a micro-batch. -1 leaves each device's share whole.
        per_device_eval_parallelism: Samples in each device's validation batch. By default as in training.
        max_eval_batches: Of each validation set. By default all.
        initialize_from_checkpoint_path: Another run's checkpoint, or its folder.
        reset_data_loader_on_init: Whether only that checkpoint's weights are taken. If not, it is resumed.
        allow_partial_checkpoint: Whether what a checkpoint lacks starts afresh.
        int8: Whether linear layers multiply in int8.
        pad_tokenizer_to_match_model: Whether an export's tokenizer is filled up to the model's vocabulary.
        optimizer_config: Replaces AdamW, and so the fields from `learning_rate` to `cycle_length` that describe it.
        initialize_from_hf: A Hugging Face name or folder, whose weights go into the configured model.
        watch: Which norms and histograms are logged.
        profiler: Which steps torch's profiler traces.
        explicit_mesh_axes: Means nothing in PyTorch, so true gives a notice.
        tensor_parallel_size: The devices that share each layer of the native decoder.
        env_vars: Set before the model is built.
    """

    resources: ResourceConfig | None = None
    train_batch_size: int | list[ScheduleStep]
    num_train_steps: int
    learning_rate: float | None = None
    train_seq_len: int | None = None
    data_seed: int | None = None
    weight_decay: float | None = None
    beta1: float | None = None
    beta2: float | None = None
    epsilon: float | None = None
    max_grad_norm: float | None = None
    warmup: int | float | None = None
    decay: int | float | None = None
    rewarmup: int | float | None = None
    lr_schedule: Shape | None = None
    min_lr_ratio: float | None = None
    cycle_length: int | float | list[int] | None = None
    z_loss_weight: float | None = None
    ema_beta: float | None = None
    skip_bad_steps: bool | int = False
    steps_per_eval: int | None = None
    steps_per_export: int | None = None
    steps_per_task_eval: int | None = None
    steps_per_hf_export: int | None = None
    hf_generation_eos_token_ids: list[int] | None = None
    per_device_parallelism: int = -1
    per_device_eval_parallelism: int | None = None
    max_eval_batches: int | None = None
    initialize_from_checkpoint_path: str | None = None
    reset_data_loader_on_init: bool = True
    allow_partial_checkpoint: bool = False
    int8: bool = False
    pad_tokenizer_to_match_model: bool = False
    optimizer_config: OptimizerConfig | None = None
    initialize_from_hf: str | None = None
    watch: WatchConfig = dataclasses.field(default_factory=WatchConfig)
    profiler: ProfilerConfig = dataclasses.field(default_factory=ProfilerConfig)
    explicit_mesh_axes: bool = False
    tensor_parallel_size: int = 1
    env_vars: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_values()
        self._check_optimizer()
        self._check_sources()
        self._check_devices()

    def learning_rate_at(self, step: int) -> float:
        """The rate of that step's update."""
        return self._curve(step)

    def batch_size_at(self, step: int) -> int:
        check_counts(0, step=step)
        return self._batches.size_at(step)

    def fit(
        self,
        model: LightningModule | Callable[[], LightningModule],
        data: Any = None,
        val_data: Any = None,
        *,
        output_dir: str | os.PathLike,
        tokenizer: str | None = None,
        save_interval: float = 600,
        seed: int = 0,
        **trainer_arguments: Any,
    ) -> Trainer:
        """Trains, or goes on from the newest checkpoint in ``output_dir``. Returns the Trainer.

        Args:
            model: A module, or a function that makes one. A function's weights are made in MemoryX, under ``seed``.
            data: A DataModule or a training DataLoader. By default the module's own loaders.
            val_data: One validation DataLoader or several, beside a training DataLoader.
            output_dir: For checkpoints, exports and logs.
            tokenizer: For the exports. By default that of the pretrained model, or of the raw training data.
            save_interval: Seconds between temporary checkpoints.
            seed: For `seed_everything`.
            trainer_arguments: Lightning's, such as `strategy`, `precision`, `logger` and further `callbacks`.
        """
        return fit(
            self, model, data, val_data, os.fspath(output_dir), tokenizer, save_interval, seed, trainer_arguments
        )

    @functools.cached_property
    def _batches(self) -> BatchSchedule:
        return BatchSchedule(self.train_batch_size, "train_batch_size")

    @functools.cached_property
    def _optimizer(self) -> OptimizerConfig:
        given = {name: getattr(self, name) for name in _OF_ADAM if getattr(self, name) is not None}
        return self.optimizer_config or AdamConfig(**given)

    @functools.cached_property
    def _curve(self) -> Curve:
        return Curve(**self._optimizer._schedule(self.num_train_steps))

    @property
    def _hf_interval(self) -> int | None:
        return None if self.steps_per_hf_export == -1 else self.steps_per_hf_export or self.steps_per_export

    def _check_values(self) -> None:
        check_counts(1, **{name: getattr(self, name) for name in _COUNTS})
        check_counts(0, data_seed=self.data_seed, max_eval_batches=self.max_eval_batches)
        for name in _COUNTS_OR_NOT:
            if (value := getattr(self, name)) is not None and value < 1 and value != -1:
                raise ValueError(f"{name} must be -1 or at least 1, not {value}.")
        if not isinstance(self.skip_bad_steps, bool) and self.skip_bad_steps < 2:
            raise ValueError(f"skip_bad_steps must be true, false or at least 2 steps, not {self.skip_bad_steps}.")
        check_number("z_loss_weight", self.z_loss_weight or 0)
        check_number("ema_beta", self.ema_beta or 0, below=1)
        check_eos_ids("hf_generation_eos_token_ids", self.hf_generation_eos_token_ids)
        checked_variables(self.env_vars)

    def _check_optimizer(self) -> None:
        given = [name for name in _OF_ADAM if getattr(self, name) is not None]
        if self.optimizer_config is None and self.learning_rate is None:
            raise ValueError("learning_rate: it is required, unless optimizer_config is given.")
        if self.optimizer_config is not None and given:
            raise ValueError(
                f"{', '.join(given)} would be ignored, since optimizer_config replaces the optimizer and its schedule. "
                f"Move {'them' if len(given) > 1 else 'it'} into optimizer_config."
            )
        with under("" if self.optimizer_config is None else "optimizer_config"):
            self.learning_rate_at(0)

    def _check_sources(self) -> None:
        sources = {name: getattr(self, name) for name in ("initialize_from_hf", "initialize_from_checkpoint_path")}
        for name in (name for name, each in sources.items() if each == ""):
            raise ValueError(f"{name} is empty. Name the source, or leave the field out.")
        if all(sources.values()):
            raise ValueError(f"{' and '.join(sources)} are two sources of weights. Give one.")
        if not self.reset_data_loader_on_init and self.initialize_from_checkpoint_path is None:
            raise ValueError(
                "reset_data_loader_on_init: false resumes initialize_from_checkpoint_path, which is not given. "
                "A run always resumes its own checkpoint, so leave the field out."
            )

    def _check_devices(self) -> None:
        resources, group = self.resources, self.tensor_parallel_size
        if resources is not None and resources.device.kind == "tpu":
            raise ValueError(
                "resources: a TPU is asked for, and this package runs on CPUs and CUDA GPUs. Ask for those."
            )
        if resources is not None and resources.chip_count() % group:
            raise ValueError(
                f"tensor_parallel_size is {group}, and resources has {resources.chip_count()} devices in all. "
                "Ask for a multiple of that size."
            )
        if self.int8 and group > 1:
            raise ValueError("int8 cannot be combined with tensor_parallel_size above 1. Leave one of the two out.")
        micro_batch = self.per_device_parallelism
        self._batches.check_shared(resources.chip_count() // group if resources else 1, max(micro_batch, 0))

    def _notices(self) -> list[str]:
        """What is harmless, and has no effect."""
        optimizer, late = self._optimizer, [each for each in self._batches.starts if each >= self.num_train_steps]
        prefix = "" if self.optimizer_config is None else "optimizer_config."
        of_exports = [
            name for name in ("hf_generation_eos_token_ids", "pad_tokenizer_to_match_model") if getattr(self, name)
        ]
        of_decay = [
            name for name in ("decay", "min_lr_ratio") if getattr(optimizer, name) != getattr(OptimizerConfig, name)
        ]
        found = {
            "it means nothing in PyTorch": ["explicit_mesh_axes"] * self.explicit_mesh_axes,
            "only a cluster's scheduler reads that": [f"resources.{name}" for name in self.resources._idle()]
            if self.resources
            else [],
            "only JAX's profiler reads that": [
                f"profiler.{name}" for name in ("perfetto_link", "profile_options") if getattr(self.profiler, name)
            ],
            "the run ends before that": [f"train_batch_size from step {each}" for each in late]
            + ["profiler"] * (self.profiler.enabled and self.profiler.start_step >= self.num_train_steps),
            "there is only one cycle": [f"{prefix}rewarmup"]
            * bool(optimizer.rewarmup and len(self._curve.starts) == 1),
            "the rate is constant": [prefix + name for name in of_decay if optimizer.lr_schedule == "constant"],
            "nothing is exported without steps_per_hf_export": [] if self._hf_interval else of_exports,
        }
        return [f"{', '.join(names)}: no effect, since {reason}." for reason, names in found.items() if names]
