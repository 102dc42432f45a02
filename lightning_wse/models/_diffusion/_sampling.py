"""The reverse process: from noise to latents, by DDPM (Ho et al., 2020) or DDIM (Song et al., 2021)."""

import dataclasses
import math
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from lightning_wse._checks import check_choice, check_limit, check_positive, check_sizes, given
from lightning_wse.models._diffusion._config import DiTConfig

# From noisy latents, timesteps and labels to the noise.
Predictor = Callable[[Tensor, Tensor, Tensor], Tensor]

# `reverse_process` may repeat these keys of the model.
_REPEATED = ("beta_start", "beta_end", "num_diffusion_steps", "schedule_name", "num_classes")


def signal_shares(config: DiTConfig) -> Tensor:
    """For each timestep, the share of a noisy latent's variance that is the latent's: the papers' alpha bar."""
    steps = config.num_diffusion_steps
    betas = torch.linspace(config.beta_start, config.beta_end, steps, dtype=torch.float64, device="cpu") * 1000 / steps
    # A beta of 1 would leave nothing to go back from.
    return (1 - betas.clamp(max=0.999)).cumprod(0)


@dataclasses.dataclass(frozen=True)
class Sampler:
    """The options of `DiT.sample`, with their defaults."""

    config: DiTConfig
    name: str = "ddpm"
    num_inference_steps: int | None = None
    variance_type: str = "fixed_small"
    eta: float = 0.0
    clip_sample: bool = False
    clip_sample_range: float = 1.0
    guidance_scale: float = 1.0
    num_cfg_channels: int | None = None
    custom_labels: Any = None

    @classmethod
    def of(cls, config: DiTConfig, options: Mapping[str, Any]) -> "Sampler":
        """``options`` go over the model's `reverse_process`."""
        # Model Zoo's files write None, which YAML reads as text.
        written = {
            key: value
            for section in (config.reverse_process or {}).values()
            for key, value in (section or {}).items()
            if value not in (None, "None")
        }
        for key in _REPEATED:
            if written.pop(key, own := getattr(config, key)) != own:
                warnings.warn(f"reverse_process: {key} differs from the model's {own!r}, which is used.", stacklevel=4)
        keys = written | dict(options)
        for key in keys:
            check_choice("An option of sampling", key, [each.name for each in dataclasses.fields(cls)[1:]])
        name = str(keys.pop("name", cls.name)).lower()
        # The file's settings for one sampler do not stand in the way of asking for the other.
        foreign = "eta" if name == "ddpm" else "variance_type"
        if foreign in (options if "name" in options else keys):
            raise ValueError(f"{foreign} has no meaning for the sampler {name}. Leave it out.")
        return cls(config, name, **keys)

    def __post_init__(self) -> None:
        config = self.config
        check_choice("The sampler's name", self.name, ("ddpm", "ddim"))
        check_choice("variance_type", self.variance_type, ("fixed_small", "fixed_large"))
        check_choice("clip_sample", self.clip_sample, (True, False))
        check_positive(clip_sample_range=self.clip_sample_range)
        check_sizes(**given(num_inference_steps=self.num_inference_steps, num_cfg_channels=self.num_cfg_channels))
        check_limit("num_inference_steps", self.num_inference_steps or 1, config.num_diffusion_steps)
        check_limit("num_cfg_channels", self.num_cfg_channels or 1, config.latent_shape[0])
        if not (isinstance(self.eta, int | float) and 0 <= self.eta <= 1):
            raise ValueError(f"eta must be from 0 to 1, not {self.eta!r}.")
        if not (isinstance(self.guidance_scale, int | float) and 0 <= self.guidance_scale < math.inf):
            raise ValueError(f"guidance_scale must be at least 0, not {self.guidance_scale!r}.")
        if self.guidance_scale != 1 and not config.label_dropout_rate:
            raise ValueError("guidance_scale needs the null class of a model trained with label_dropout_rate above 0.")

    def timesteps(self) -> list[int]:
        """Evenly spread from the last to the first."""
        total = self.config.num_diffusion_steps
        spread = torch.linspace(total - 1, 0, self.num_inference_steps or total, dtype=torch.float64, device="cpu")
        return spread.round().long().tolist()

    def run(self, predict: Predictor, labels: Tensor, seed: int) -> Tensor:
        # On the CPU, so that a seed gives the same noise on every device.
        generator, shape = torch.Generator().manual_seed(seed), (len(labels), *self.config.latent_shape)

        def noise() -> Tensor:
            return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(labels.device)

        timesteps, x = self.timesteps(), noise()
        shares = signal_shares(self.config)[timesteps].tolist()
        for timestep, now, then in zip(timesteps, shares, [*shares[1:], 1.0], strict=True):
            x, deviation = self._step(x, self._guided(predict, x, timestep, labels), now, then)
            if deviation:
                x = x + deviation * noise()
        return x

    def _guided(self, predict: Predictor, x: Tensor, timestep: int, labels: Tensor) -> Tensor:
        if self.guidance_scale == 1:
            return predict(x, torch.full_like(labels, timestep), labels).float()
        # In one pass, so that streamed weights come by once.
        both = torch.cat([labels, torch.full_like(labels, self.config.num_classes)])
        told, untold = predict(torch.cat([x, x]), torch.full_like(both, timestep), both).float().chunk(2)
        guided = untold.lerp(told, self.guidance_scale)[:, : self.num_cfg_channels]
        return torch.cat([guided, told[:, guided.shape[1] :]], 1)

    def _step(self, x: Tensor, noise: Tensor, now: float, then: float) -> tuple[Tensor, float]:
        """The mean and the deviation at the signal share ``then``. DDPM's mean is DDIM's for an eta of 1."""
        clean = (x - math.sqrt(1 - now) * noise) / math.sqrt(now)
        if self.clip_sample:
            clean = clean.clamp(-self.clip_sample_range, self.clip_sample_range)
            noise = (x - math.sqrt(now) * clean) / math.sqrt(1 - now)
        beta = 1 - now / then
        variance = (self.eta**2 if self.name == "ddim" else 1) * beta * (1 - then) / (1 - now)
        mean = math.sqrt(then) * clean + math.sqrt(max(1 - then - variance, 0)) * noise
        is_large = self.name == "ddpm" and self.variance_type == "fixed_large" and then < 1
        return mean, math.sqrt(beta if is_large else variance)
