"""Trains any model with sparse weights."""

import contextlib
from collections.abc import Mapping
from typing import Any

from lightning.pytorch import strategies
from torch.nn import Module

from lightning_wse.callbacks._base import Callback
from lightning_wse.callbacks._plain_view import PlainView
from lightning_wse.callbacks._view import TrainerView
from lightning_wse.callbacks._workloads import length_of
from lightning_wse.loggers._rates import samples_in
from lightning_wse.plugin._strategy import engine_of
from lightning_wse.sparsity import SparsityAlgorithm, _stored
from lightning_wse.sparsity._configuration import assigned, configure
from lightning_wse.sparsity._linear import Linears
from lightning_wse.sparsity._sparsifier import Sparsifier


class SparsityCallback(Callback):
    """Masks weights, their gradients and their optimizer state. `WSEStrategy` stores and sends only the live entries.

    Args:
        sparsity: A share of zeros, a mapping as in Model Zoo's files, an algorithm of `lightning_wse.sparsity`, or a
            list of those, in which the first filter that matches takes a weight.
    """

    _needs_whole_weights = True

    def __init__(self, sparsity: float | dict[str, Any] | list[Any] | SparsityAlgorithm) -> None:
        self._algorithms = configure(sparsity)
        self._parts: tuple[Sparsifier, Linears] | None = None
        # What a phase takes over from the one before.
        self._inherited: dict[str, Any] = {}

    @property
    def _sparsifier(self) -> Sparsifier:
        assert self._parts is not None
        return self._parts[0]

    def _prepare_model(self, model: Module) -> None:
        assigned(self._algorithms, model)

    def _densities(self, model: Module, steps: int | None) -> dict[str, tuple[float, float]]:
        """The mean and the greatest of each weight."""
        by_algorithm = {each: each._densities(steps) for each in self._algorithms}
        return {name: by_algorithm[each] for name, (_, each) in assigned(self._algorithms, model).items()}

    def setup(self, trainer: TrainerView) -> None:
        if len(trainer.get_callbacks(SparsityCallback)) > 1:
            raise ValueError("sparsity: it is given twice. Put all of the algorithms in one list.")
        strategy = getattr(trainer._lightning, "strategy", None)
        if isinstance(strategy, (strategies.FSDPStrategy, strategies.DeepSpeedStrategy)):
            raise ValueError(
                f"sparsity: {type(strategy).__name__} flattens the weights, so they cannot be masked one by one. Use "
                "wse, ddp, or ModelParallelStrategy with fully_shard."
            )
        # Another run on the same model goes on with its masks.
        weights = {name: id(each) for name, each in trainer.model.named_parameters()}
        if self._parts is None or any(
            weights.get(name) != id(own.weight) for name, own in self._parts[0].weights.items()
        ):
            self._parts = (
                (sparsifier := Sparsifier(self._algorithms, trainer.model)),
                Linears(sparsifier, trainer.model),
            )

    def _joined(self, trainer: TrainerView) -> Sparsifier:
        strategy = getattr(trainer._lightning, "strategy", None)
        self._sparsifier.engine = engine_of(strategy) or getattr(trainer, "_engine", None)
        if self._inherited:
            inherited, self._inherited = self._inherited, {}
            self._load(inherited.get(_stored.MASKS, {}), inherited.get(_stored.KEY))
        return self._sparsifier

    def _weights(self) -> list[Any]:
        return [own.weight for own in self._parts[0].weights.values()] if self._parts else []

    def _expect(self, trainer: TrainerView, steps: int | None) -> None:
        """Before the engine makes room for the run."""
        if engine := engine_of(getattr(trainer._lightning, "strategy", None)):
            greatest = {each: each._densities(steps)[1] for each in self._algorithms}
            for own in self._sparsifier.weights.values():
                engine.densities[id(own.weight)] = own.density if own.has_mask else greatest[own.algorithm]

    def on_enter_fit(self, trainer: TrainerView, stack: contextlib.ExitStack, train: Any, val: Any, loop: Any) -> None:
        if isinstance(trainer, PlainView):
            self._expect(trainer, loop.max_steps)

    def on_enter_train(self, trainer: TrainerView, stack: contextlib.ExitStack, *_: Any) -> None:
        assert self._parts is not None
        stack.enter_context(self._joined(trainer).training(trainer._optimizers))
        stack.enter_context(self._parts[1].running())

    def on_enter_validate(self, trainer: TrainerView, stack: contextlib.ExitStack, *_: Any) -> None:
        assert self._parts is not None
        stack.enter_context(self._parts[1].running())

    def on_validate_start(self, trainer: TrainerView, *_: Any) -> None:
        self._joined(trainer).prepare()

    def on_train_batch_start(self, trainer: TrainerView, model: Module, batch: Any, batch_idx: int) -> None:
        assert self._parts is not None
        assert trainer._lightning is not None
        self._sparsifier.prepare()
        tokens = max(samples_in(batch), 1) * (length_of(batch) or 1)
        self._parts[1].choose(tokens, trainer._lightning.strategy.root_device)

    def on_train_batch_end(self, trainer: TrainerView, *_: Any) -> None:
        if trainer.should_run_optimizer_step and getattr(trainer.model, "automatic_optimization", True):
            self._sparsifier.drop_dense_gradients()

    def on_save_checkpoint(self, trainer: TrainerView, state_dict: dict) -> None:
        if self._parts is None:
            return
        if isinstance(trainer, PlainView):
            # Apart from the weights, so that the module also loads without this callback.
            state_dict[_stored.MASKS] = self._sparsifier.masks()
        else:
            self._joined(trainer).prepare()
            state_dict["model"] |= {name + _stored.SUFFIX: mask for name, mask in self._sparsifier.masks().items()}
        state_dict[_stored.KEY] = _stored.entry_of(*self._parts)

    def preprocess_checkpoint(self, trainer: TrainerView, state_dict: dict) -> None:
        weights = state_dict.get("model", {})
        if isinstance(trainer, PlainView) and (masks := _stored.masks_among(weights, trainer.model.state_dict())):
            state_dict[_stored.MASKS] = masks
            for name in masks:
                del weights[name + _stored.SUFFIX]

    def on_load_checkpoint(self, trainer: TrainerView, state_dict: dict) -> None:
        sparsifier = self._joined(trainer)
        masks = _stored.masks_in(state_dict, trainer.model.state_dict())
        missing = [name for name in sparsifier.weights if name not in masks] if "model" in state_dict else []
        if missing:
            problem = f"sparsity: the checkpoint has no mask for {len(missing)} weights, such as {missing[0]}"
            checkpoint = getattr(trainer, "checkpoint", None)
            if checkpoint and not (checkpoint.disable_strict_checkpoint_loading or trainer._follows_a_phase):  # type: ignore[attr-defined]
                raise ValueError(f"{problem}. To make them by init_method, set disable_strict_checkpoint_loading.")
            trainer.logger.info(f"{problem}, so init_method makes them.")
            sparsifier.forget_masks(missing)
        self._load(masks, state_dict.get(_stored.KEY))

    def _load(self, masks: Mapping[str, Any], entry: Any) -> None:
        assert self._parts is not None
        _stored.restore(*self._parts, entry)
        self._sparsifier.set_masks({name: mask for name, mask in masks.items() if name in self._sparsifier.weights})
