"""The DataModule that decides the batches of another."""

import os
from collections.abc import Mapping
from typing import Any

from lightning.pytorch import LightningDataModule, Trainer
from lightning.pytorch.core.hooks import DataHooks
from lightning.pytorch.utilities import rank_zero_warn
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch.utils.data import RandomSampler

from lightning_wse._checks import check_at_least, check_counts
from lightning_wse.data._data_module import ProcessorDataModule
from lightning_wse.data._loader import BatchLoader
from lightning_wse.data._rebatching import EvaluationLoader, TrainingLoader, obstacle
from lightning_wse.data._schedule import BatchSchedule, Sizes
from lightning_wse.models._shape import longest_sequence

_FORWARDED = (
    *("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer"),
    *("state_dict", "load_state_dict", "teardown", "on_exception"),
)


def _hook(name: str) -> property:
    """Lightning must find a loader's hook overridden only where the data has that loader."""

    def get(self: "ScheduledDataModule") -> Any:
        if (source := self._source(name)) is None:
            return getattr(DataHooks, name).__get__(self)
        rebatched = self._training_loader if name == "train_dataloader" else self._evaluation_loaders
        return lambda: rebatched(source())

    return property(get)


class ScheduledDataModule(LightningDataModule):
    """Reads the samples of `data` as one stream, in batches whose size follows the step. `max_steps` ends the run.

    Args:
        data: Its loaders are those of this package, or DataLoaders over datasets that can be indexed. None stands for
            the LightningModule's own loaders.
        batch_size: Over all replicas. A number, or entries with `start` and `value`.
        eval_batch_size: For each replica, outside training. By default its share of the largest training batch.
        sequence_length: Tokens in a sample. By default the data's own or, where it has none, the model's longest.
        seed: Shuffles the training data. By default it is shuffled if its loader says so.
    """

    def __init__(
        self,
        data: LightningDataModule | None,
        batch_size: Sizes,
        eval_batch_size: int | None = None,
        sequence_length: int | None = None,
        seed: int | None = None,
    ) -> None:
        super().__init__()
        self._schedule = BatchSchedule(batch_size)
        check_counts(1, eval_batch_size=eval_batch_size, sequence_length=sequence_length)
        check_at_least(0, seed=seed or 0)
        self.data = data
        self._eval_size, self._sequence_length, self._seed = eval_batch_size, sequence_length, seed
        if isinstance(data, ProcessorDataModule) and sequence_length is not None:
            data._use_length(sequence_length, is_default=False)
        if isinstance(data, ProcessorDataModule) and seed is not None:
            data._use_seed(seed)
        if data is not None:
            self.prepare_data_per_node = data.prepare_data_per_node
            # On the instance, since Lightning asks the LightningModule for whatever this one does not define.
            vars(self).update({name: getattr(data, name) for name in _FORWARDED if is_overridden(name, data)})

    def __getattr__(self, name: str) -> Any:
        """For code that reads `trainer.datamodule.vocab_size` and the like."""
        if name.startswith("_") or vars(self).get("data") is None:
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")
        return getattr(self.data, name)

    @property
    def _trainer(self) -> Trainer:
        if self.trainer is None:
            raise ValueError(
                "ScheduledDataModule takes the step from a Trainer. Without one, use ScheduledBatchSampler."
            )
        return self.trainer

    def _check_run(self, trainer: Trainer) -> None:
        """It also tells the data of the Trainer, and of the model's length."""
        length, longest = self._sequence_length, longest_sequence(trainer.lightning_module)
        if length and longest and length > longest:
            raise ValueError(
                f"sequence_length: it is {length}, and the model has {longest} positions. "
                "Lower the length, or raise the model's max_position_embeddings."
            )
        if trainer.state.fn == "fit" and (trainer.max_steps < 0 or trainer.accumulate_grad_batches != 1):
            raise ValueError(
                "ScheduledDataModule gives one batch for each step, without end. Set the Trainer's max_steps, and "
                "leave out accumulate_grad_batches: EqualMicroBatches splits a batch."
            )
        if self.data is not None:
            self.data.trainer = trainer
        if isinstance(self.data, ProcessorDataModule) and longest:
            self.data._use_length(longest, is_default=True)

    def prepare_data(self) -> None:
        self._check_run(self._trainer)
        if self.data is not None:
            self.data.prepare_data()

    def setup(self, stage: str) -> None:
        self._check_run(self._trainer)
        if stage == "fit":
            self._schedule.check_shared(self._share()[1])
        if self.data is not None:
            self.data.setup(stage)

    def _share(self) -> tuple[int, int]:
        """The ranks of a tensor-parallel group are one replica."""
        given = self._trainer.distributed_sampler_kwargs or {}
        return given.get("rank", 0), given.get("num_replicas", 1)

    def _source(self, hook: str) -> Any:
        owners = (self.data, self.trainer and self.trainer.lightning_module)
        return next((getattr(each, hook) for each in owners if each is not None and is_overridden(hook, each)), None)

    train_dataloader = _hook("train_dataloader")
    val_dataloader = _hook("val_dataloader")
    test_dataloader = _hook("test_dataloader")
    predict_dataloader = _hook("predict_dataloader")

    def _training_loader(self, loader: Any) -> Any:
        (rank, replicas), sizes = self._share(), self._schedule.sizes
        if reason := obstacle(loader):
            own = getattr(loader, "batch_size", None)
            if own is None or {own * replicas} != set(sizes) or self._seed is not None or self._sequence_length:
                raise ValueError(
                    f"the training loader's batches, order and length cannot be changed, since {reason}. Give a "
                    "DataLoader over a dataset that can be indexed, with no sampler. Or ask for no seed and no length, "
                    "and for one batch size, which is the loader's times the replicas."
                )
            return loader
        if loader.batch_size not in (1, *sizes, *(size // replicas for size in sizes)):
            rank_zero_warn(
                f"The training data's batch_size of {loader.batch_size} has no effect: the run sets {sizes}."
            )
        seed = self._seed
        if not isinstance(loader, BatchLoader):
            self._check_length(loader)
            if seed is None and isinstance(loader.sampler, RandomSampler):
                seed = int(os.environ.get("PL_GLOBAL_SEED", 0))
        elif seed is not None and (loader._order.shuffle, loader._order.seed) != (True, seed):
            raise ValueError("seed: it cannot reach this loader. Give its processor to a ProcessorDataModule.")
        trainer = self._trainer
        return TrainingLoader(loader, self._schedule, seed, lambda: trainer.global_step, rank, replicas)

    def _check_length(self, loader: Any) -> None:
        if self._sequence_length is None:
            return
        sample = loader.dataset[0]
        if isinstance(sample, (Mapping, tuple)):
            sample = sample.get("input_ids") if isinstance(sample, Mapping) else sample[0]
        if (found := len(sample) if hasattr(sample, "__len__") else "no") != self._sequence_length:
            raise ValueError(
                f"sequence_length: it is {self._sequence_length}, and the first sample has {found} tokens. Only the "
                "processors of lightning_wse.data can cut their samples anew, so set the length in your own data."
            )

    def _evaluation_loaders(self, loader: Any) -> Any:
        if isinstance(loader, Mapping):
            return {name: self._evaluation_loaders(each) for name, each in loader.items()}
        if isinstance(loader, (list, tuple)):
            return [self._evaluation_loaders(each) for each in loader]
        if reason := obstacle(loader):
            rank_zero_warn(f"An evaluation loader keeps its own batches, since {reason}.")
            return loader
        (rank, replicas), sizes = self._share(), self._schedule.sizes
        size = self._eval_size or max(max(sizes) // replicas, 1)
        if loader.batch_size not in (1, size, size * replicas, *sizes):
            rank_zero_warn(
                f"The evaluation data's batch_size of {loader.batch_size} has no effect: the run sets {size}."
            )
        return EvaluationLoader(loader, size, rank, replicas)
