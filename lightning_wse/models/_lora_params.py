"""The settings of low-rank adapters."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TypedDict

from lightning_wse._checks import is_number


class LoraParams(TypedDict, total=False):
    r: int
    alpha: float
    dropout: float
    fan_in_fan_out: bool
    merge_weights: bool
    target_modules: list[str] | str | None


@dataclasses.dataclass(frozen=True)
class LoraConfig:
    r: int = 0
    alpha: float = 1
    dropout: float = 0.0
    fan_in_fan_out: bool = False
    merge_weights: bool = False
    target_modules: list[str] | str | None = None

    def __post_init__(self) -> None:
        targets = self.target_modules
        names = isinstance(targets, (list, tuple)) and all(isinstance(each, str) for each in targets)
        checks = {
            "r": (type(self.r) is int and self.r >= 0, "a whole number, 0 or more"),
            "alpha": (is_number(self.alpha) and self.alpha > 0, "a positive number"),
            "dropout": (is_number(self.dropout) and 0 <= self.dropout < 1, "at least 0 and below 1"),
            "fan_in_fan_out": (isinstance(self.fan_in_fan_out, bool), "true or false"),
            "merge_weights": (isinstance(self.merge_weights, bool), "true or false"),
            "target_modules": (targets is None or isinstance(targets, str) or names, "a list of class names"),
        }
        for name, (valid, expected) in checks.items():
            if not valid:
                raise ValueError(f"lora_params: {name}={getattr(self, name)!r} must be {expected}.")

    @property
    def scale(self) -> float:
        return self.alpha / self.r

    @property
    def targets(self) -> list[str]:
        return [self.target_modules] if isinstance(self.target_modules, str) else list(self.target_modules or ())


def lora_configs(lora_params: LoraParams | Sequence[LoraParams]) -> list[LoraConfig]:
    keys = list(LoraParams.__annotations__)
    configs = []
    for entry in lora_params if isinstance(lora_params, (list, tuple)) else [lora_params]:
        if not isinstance(entry, Mapping):
            raise ValueError(f"lora_params takes a mapping such as {{'r': 8}}, or a list of them, not {entry!r}.")
        if unknown := [key for key in entry if key not in keys]:
            raise ValueError(f"lora_params has no key {unknown[0]!r}. The keys are {', '.join(keys)}.")
        configs.append(LoraConfig(**entry))
    if not any(config.r for config in configs):
        raise ValueError(
            "lora_params: r=0 adds no adapter, which would leave nothing to train. Set a rank, such as r=8."
        )
    return configs
