"""DiT with its loss and its sampler."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_wse.models._checks import check_indices
from lightning_wse.models._diffusion._config import DiTConfig
from lightning_wse.models._diffusion._denoiser import Denoiser
from lightning_wse.models._diffusion._sampling import Sampler, signal_shares
from lightning_wse.models._zoo_model import ZooModel, entries

# Keys of `vae` that only the autoencoder needs.
_AUTOENCODER = (
    "act_fn",
    "block_out_channels",
    "down_block_types",
    "in_channels",
    "layers_per_block",
    "norm_num_groups",
    "out_channels",
    "sample_size",
    "up_block_types",
)


class DiT(ZooModel):
    """Learns the noise in noisy latents. `model(latents, timesteps, labels)` gives its prediction."""

    config: DiTConfig

    def __init__(self, **keys: Any) -> None:
        super().__init__(DiTConfig(**keys))
        self.config.check()
        self.model = Denoiser(self.config)
        # No buffer, which a cast of the model would round.
        self._shares = signal_shares(self.config)

    def forward(self, batch: Mapping[str, Tensor]) -> Tensor:
        """The mean squared error of the predicted noise.

        Args:
            batch: `input` and `diffusion_noise`, `[batch, channels, height, width]`; `label` and `timestep`, `[batch]`.
        """
        latents, noise, timesteps, labels = entries(batch, "input", "diffusion_noise", "timestep", "label")
        shapes = [list(each.shape) for each in (latents, noise, timesteps, labels)]
        wanted = [[len(latents), *self.config.latent_shape]] * 2 + [[len(latents)]] * 2
        if shapes != wanted:
            raise ValueError(
                f"input, diffusion_noise, timestep and label have the shapes {shapes}, and need {wanted}. "
                "Set vae.latent_channels and vae.latent_size to those of the data."
            )
        check_indices("timestep", timesteps, "num_diffusion_steps", self.config.num_diffusion_steps)
        self._check_labels("label", labels)
        precise = torch.promote_types(latents.dtype, torch.float32)
        shares = self._shares.to(timesteps.device)[timesteps].view(-1, 1, 1, 1)
        noisy = shares.sqrt().to(precise) * latents + (1 - shares).sqrt().to(precise) * noise
        return F.mse_loss(self.model(noisy, timesteps, labels).to(precise), noise.to(precise))

    @torch.no_grad()
    def sample(self, labels: Tensor | Sequence[int] | None = None, *, seed: int = 0, **options: Any) -> Tensor:
        """A new latent for each label, divided by `vae.scaling_factor` as the autoencoder's decoder takes it.

        Args:
            labels: Classes. `num_classes` is the null class. By default `custom_labels` of `reverse_process`.
            seed: Decides all the noise. Torch's own generator is left alone.
            options: Go over `reverse_process`: `name` (`ddpm` or `ddim`), `num_inference_steps`, `variance_type`,
                `eta`, `clip_sample`, `clip_sample_range`, `guidance_scale` and `num_cfg_channels`.
        """
        sampler = Sampler.of(self.config, options)
        chosen = sampler.custom_labels if labels is None else labels
        if chosen is None or (classes := torch.as_tensor(chosen)).dim() != 1 or not len(classes):
            raise ValueError(f"labels is {chosen!r:.80}. Give a list with a class for each latent.")
        self._check_labels("labels", classes)
        modes = {module: module.training for module in self.modules()}
        self.eval()
        try:
            latents = sampler.run(self.model, classes.to(next(self.parameters()).device), seed)
        finally:
            for module, mode in modes.items():
                module.training = mode
        return latents / self.config.latents["scaling_factor"]

    def _check_labels(self, name: str, labels: Tensor) -> None:
        limit = "num_classes, with the null class," if self.config.label_dropout_rate else "num_classes"
        check_indices(name, labels, limit, self.config.num_labels)

    @classmethod
    def _from_file(cls, keys: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
        keys = dict(keys)
        # Model Zoo's blocks take `nonlinearity` whatever this says.
        idle = ["encoder_nonlinearity"] if keys.pop("encoder_nonlinearity", None) else []
        if isinstance(vae := keys.get("vae"), Mapping):
            keys["vae"] = {key: value for key, value in vae.items() if key not in _AUTOENCODER}
            idle += [f"vae.{key}" for key in vae if key in _AUTOENCODER]
        return keys, idle
