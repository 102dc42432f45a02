"""Builds the next phase's module around the weights of the last."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor, nn

from lightning_wse import WSEStrategy
from lightning_wse.plugin._lightning import phases as loops
from lightning_wse.plugin._patching import swapped
from lightning_wse.recipe import _hollow
from lightning_wse.recipe._hollow import Hollowing
from lightning_wse.recipe._phase import Phase


class Heir:
    """Takes each of ``weights`` that fits by name and shape. Those of a file are copied, and the others are not."""

    def __init__(self, phase: Phase, trainer: Trainer, weights: dict[str, Any], *, from_file: bool) -> None:
        self._phase = phase
        self._trainer = trainer
        self._weights = weights
        self._from_file = from_file
        self._hollowing: Hollowing | None = None
        self._given: set[int] = set()
        self._taken: set[tuple[int, torch.Size]] = set()

    def build(self, *, hollow_only_if_all_fit: bool = False) -> LightningModule:
        builder = self._phase.builder
        if not self._weights:
            return builder.build_model(self._trainer)
        try:
            model = self._build_hollow(hollow_only_if_all_fit)
        except Exception:
            # The constructor wants the values of its weights. If it is simply at fault, the real build says so.
            model = None
        if model is None:
            self._hollowing = None
            builder.seed()
            model = builder.build_model(self._trainer)
        if not is_overridden("configure_model", model):
            self.fill(model)
        return model

    def _build_hollow(self, only_if_all_fit: bool) -> LightningModule | None:
        everything = Hollowing()
        model, drew = self._rehearse(everything)
        # The skipped draws would change whatever else is random in the module.
        if drew and _hollow.has_unsaved_values(model):
            return None
        numbers = everything.numbers(_hollow.fitting(model, self._weights))
        fit = {id(each) for each in _hollow.fitting(model, self._weights)}
        if any(id(each) not in fit for each in model.parameters()):
            if only_if_all_fit or not numbers:
                return None
            model, _ = self._rehearse(Hollowing(numbers))
        if not _hollow.can_be_filled(model, self._weights):
            return None
        if is_overridden("configure_model", model):
            # Lightning calls that hook when it is due, and it need not bear a second call.
            del model
            self._hollowing = Hollowing(numbers)
            return self._construct(self._hollowing)
        return model

    def _construct(self, hollowing: Hollowing) -> LightningModule:
        # Another seed, or a new layer would start as a copy of the first phase's first one.
        self._phase.builder.seed(self._phase.index)
        with hollowing.installed(), hollowing.active():
            return self._phase.builder.build_model(self._trainer)

    def _rehearse(self, hollowing: Hollowing) -> tuple[LightningModule, bool]:
        """The complete module, and whether making it drew random numbers."""
        self._phase.builder.seed(self._phase.index)
        before = loops.random_states(self._trainer)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            model = self._construct(hollowing)
            if is_overridden("configure_model", model):
                model.trainer = self._trainer
                with hollowing.installed(), hollowing.active(), self._trainer.init_module():
                    model.configure_model()
        return model, repr(before) != repr(loops.random_states(self._trainer))

    @contextlib.contextmanager
    def following_configure_model(self, model: LightningModule) -> Iterator[None]:
        """Around the Trainer's call."""
        if not is_overridden("configure_model", model):
            yield
            return
        hollowing, configure = self._hollowing or Hollowing(()), model.configure_model

        def configure_model() -> None:
            del vars(model)["configure_model"]
            with hollowing.active():
                configure()
            hollowing.forget()
            self.fill(model)

        with hollowing.installed(), swapped(model, configure_model=configure_model):
            yield

    def fill(self, model: LightningModule) -> None:
        """May be called again for layers that have been added since."""
        copied = {}
        for name, own in model.state_dict(keep_vars=True).items() if self._weights else ():
            value: Any = self._weights.get(name)
            sized = isinstance(own, Tensor) and not nn.parameter.is_lazy(own)
            if name not in self._weights or (sized and getattr(value, "shape", None) != own.shape):
                continue
            del self._weights[name]
            if type(own) is not nn.Parameter:
                copied[name] = value
            elif id(own) not in self._given:
                self._given.add(id(own))
                self._give(own, value)
        if copied:
            model.load_state_dict(copied, strict=False)

    def _give(self, parameter: Tensor, value: Tensor) -> None:
        true_dtype = self._phase.builder.true_dtype
        dtype = true_dtype if true_dtype and parameter.is_floating_point() else parameter.dtype
        place = value.data_ptr(), value.shape
        # Weights that were tied and no longer are must not share memory.
        tied = place in self._taken
        self._taken.add(place)
        data = value.detach().to(dtype, copy=tied)
        if self._from_file or data.data_ptr() != place[0]:
            data = off_the_file(self._trainer, data)
        if parameter.is_meta:
            _hollow.replace_data(parameter, data)
        else:
            parameter.data = data.to(parameter.device)

    def release(self) -> None:
        """Lets go of what found no place."""
        self._weights.clear()


def off_the_file(trainer: Trainer, tensor: Tensor) -> Tensor:
    """A tensor of a mapped checkpoint, in memory that the run owns."""
    streams = isinstance(trainer.strategy, WSEStrategy) and tensor.dim()
    return trainer.strategy._take_in(tensor) if streams else tensor.clone()  # type: ignore[attr-defined]
