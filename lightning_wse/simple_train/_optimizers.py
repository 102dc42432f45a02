"""An optimizer with its schedule and its clipping, as Levanter configures one."""

import dataclasses
import inspect
from collections.abc import Iterator, Mapping
from typing import Any, Literal

import torch
from lightning.pytorch import LightningModule
from torch import nn
from torch.optim import Optimizer

from lightning_wse import optim
from lightning_wse._schema import Checked, filled, imported, unknown
from lightning_wse.optim._base import RATE_FACTOR
from lightning_wse.optim._checks import check_number, check_numbers
from lightning_wse.optim._groups import hidden_matrices
from lightning_wse.optim._warmup_decay import Curve, Shape
from lightning_wse.simple_train._attaching import attach
from lightning_wse.streaming._optimizer import Group

# A class, and its arguments other than the parameters.
_Call = tuple[type[Optimizer], dict[str, Any]]
SCHEDULE_FIELDS = ("warmup", "rewarmup", "decay", "lr_schedule", "min_lr_ratio", "cycle_length")


@dataclasses.dataclass(frozen=True, kw_only=True)
class OptimizerConfig(Checked):
    """The base of the others. The schedule's fields are those of `optim.WarmupDecayLR`.

    `weight_decay` spares what `optim.decay_groups` does. A `max_grad_norm` of 0 or None turns clipping off.
    """

    learning_rate: float | None = 6e-4
    weight_decay: float | None = 0.1
    max_grad_norm: float | None = 1.0
    warmup: int | float = 0.01
    rewarmup: int | float = 0
    decay: int | float | None = None
    lr_schedule: Shape = "cosine"
    min_lr_ratio: float = 0.1
    cycle_length: int | float | list[int] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("learning_rate", self._peak)
        check_numbers(weight_decay=self.weight_decay or 0, max_grad_norm=self.max_grad_norm or 0)
        for name in vars(self).keys() & {"beta1", "beta2", "momentum"}:
            check_number(name, getattr(self, name), below=1)
        for name in vars(self).keys() & {"epsilon", "adam_lr"}:
            check_number(name, getattr(self, name))
        self._optimizer()

    def learning_rate_at(self, step: int, num_train_steps: int) -> float:
        """The rate of the update of ``step``, counted from 0."""
        return Curve(**self._schedule(num_train_steps))(step)

    def attach(self, module: LightningModule) -> None:
        """Replaces the module's `configure_optimizers` and `configure_gradient_clipping`."""
        attach(self, module)

    @property
    def _peak(self) -> Any:
        return self.learning_rate

    def _schedule(self, steps: int) -> dict[str, Any]:
        return {"learning_rate": self._peak, "num_train_steps": steps} | {
            name: getattr(self, name) for name in SCHEDULE_FIELDS
        }

    def _optimizer(self) -> _Call:
        raise ValueError(
            "type: OptimizerConfig is only a base. Use AdamConfig, LionConfig, MuonConfig or CustomConfig."
        )

    @property
    def _common(self) -> dict[str, Any]:
        return {"lr": self._peak, "weight_decay": self.weight_decay or 0.0}

    def _groups(self, model: nn.Module) -> Iterator[Group]:
        return iter(optim.decay_groups(model))

    def _as_mapping(self) -> dict[str, Any]:
        """What `_read` takes, without the defaults."""
        changed = {each.name for each in dataclasses.fields(self) if getattr(self, each.name) != each.default}
        return {name: each for name, each in vars(self).items() if name in changed or name == "type"}

    @staticmethod
    def _read(given: Any, path: str) -> "OptimizerConfig":
        if not isinstance(given, (Mapping, str)):
            raise ValueError(f"{path}: expected a mapping with `type` or `class_path`, got {given!r:.80}")
        fields = {"type": given} if isinstance(given, str) else dict(given)
        name = fields.pop("type", None)
        if "class_path" in fields and name is not None:
            raise ValueError(f"{path}: type and class_path are two ways to name the optimizer. Give one.")
        own = next((each for each in _TYPES.values() if _is_path_of(each, fields.get("class_path"))), None)
        if own is not None and fields.keys() <= {"class_path", "init_args"}:
            return filled(own, fields.get("init_args"), path)
        if "class_path" in fields:
            return filled(CustomConfig, fields, path)
        if str(name or "adam").lower() not in _TYPES:
            raise ValueError(
                f"{unknown(f'{path}.type', name, _TYPES, f'optimizer {name!r}')} Give any other by class_path."
            )
        return filled(_TYPES[str(name or "adam").lower()], fields, path)


def _is_path_of(kind: type, path: Any) -> bool:
    return path in (kind.__name__, f"lightning_wse.simple_train.{kind.__name__}")


@dataclasses.dataclass(frozen=True, kw_only=True)
class AdamConfig(OptimizerConfig):
    """torch's AdamW."""

    type: Literal["adam"] = "adam"
    beta1: float = 0.9
    beta2: float = 0.95
    epsilon: float = 1e-8

    def _optimizer(self) -> _Call:
        return torch.optim.AdamW, self._common | {"betas": (self.beta1, self.beta2), "eps": self.epsilon}


@dataclasses.dataclass(frozen=True, kw_only=True)
class LionConfig(OptimizerConfig):
    """`optim.Lion`."""

    type: Literal["lion"] = "lion"
    beta1: float = 0.9
    beta2: float = 0.95

    def _optimizer(self) -> _Call:
        return optim.Lion, self._common | {"betas": (self.beta1, self.beta2)}


@dataclasses.dataclass(frozen=True, kw_only=True)
class MuonConfig(OptimizerConfig):
    """Muon for the weights of linear layers. Tables, the output head, biases and norms follow AdamW at `adam_lr`."""

    type: Literal["muon"] = "muon"
    weight_decay: float | None = 0.0
    adam_lr: float = 6e-4
    momentum: float = 0.95
    nesterov: bool = True
    backend_steps: int = 5
    muon_epsilon: float = 1e-8
    beta1: float = 0.9
    beta2: float = 0.95
    epsilon: float = 1e-8

    def _optimizer(self) -> _Call:
        for name in ("learning_rate", "backend_steps", "muon_epsilon"):
            check_number(name, getattr(self, name), positive=True)
        muon = {"momentum": self.momentum, "nesterov": self.nesterov, "ns_steps": self.backend_steps}
        adam = {"betas": (self.beta1, self.beta2), "eps": self.epsilon}
        return optim.MuonAdamW, self._common | muon | adam | {"muon_eps": self.muon_epsilon}

    def _groups(self, model: nn.Module) -> Iterator[Group]:
        matrices, rest = hidden_matrices(model), {"use_muon": False, RATE_FACTOR: self.adam_lr / self._peak}
        if not matrices:
            raise ValueError(
                "optimizer_config: no hidden linear layer is trained, so Muon would take nothing. Use adam."
            )
        for group in super()._groups(model):
            yield group | {"params": [each for each in group["params"] if each in matrices]}
            yield group | {"params": [each for each in group["params"] if each not in matrices], **rest}


@dataclasses.dataclass(frozen=True, kw_only=True)
class CustomConfig(OptimizerConfig):
    """Any optimizer. The rate and the decay may be in `init_args` instead, and default to the class's own."""

    class_path: str
    init_args: dict[str, Any] | None = None
    learning_rate: float | None = None
    weight_decay: float | None = None

    @property
    def _class(self) -> Any:
        kind = imported(self.class_path if "." in self.class_path else f"torch.optim.{self.class_path}", "class_path")
        if not (isinstance(kind, type) and issubclass(kind, Optimizer)):
            raise ValueError(f"class_path: {self.class_path} is not a subclass of torch.optim.Optimizer.")
        return kind

    @property
    def _peak(self) -> Any:
        rate = inspect.signature(self._class).parameters.get("lr")
        rates = (self.learning_rate, (self.init_args or {}).get("lr"), rate and rate.default)
        if (peak := next((each for each in rates if each not in (None, inspect.Parameter.empty)), None)) is None:
            raise ValueError(f"learning_rate: {self.class_path} has no default rate. Give one.")
        return peak

    def _optimizer(self) -> _Call:
        arguments = dict(self.init_args or {})
        for field, name in {"learning_rate": "lr", "weight_decay": "weight_decay"}.items():
            if getattr(self, field) is not None and name in arguments:
                raise ValueError(f"{field}: it is given again as init_args.{name}. Leave one of the two out.")
        arguments |= {"lr": self._peak} | ({} if self.weight_decay is None else {"weight_decay": self.weight_decay})
        try:
            inspect.signature(self._class).bind([], **arguments)
        except TypeError as error:
            raise ValueError(f"init_args: {self.class_path} cannot be called with them: {error}.") from None
        return self._class, arguments


_TYPES: dict[str, type[OptimizerConfig]] = {"adam": AdamConfig, "lion": LionConfig, "muon": MuonConfig}
