"""An autoencoder's view of labelled images, with the noise and timesteps that train a DiT."""

import dataclasses
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_wse._checks import check_at_least
from lightning_wse.data._arrays import read_npz
from lightning_wse.data._base import DataProcessor, Samples
from lightning_wse.data._folders import digest, names_in, subfolders
from lightning_wse.data._lists import resolved
from lightning_wse.data._settings import Folders
from lightning_wse.data._trial import tried
from lightning_wse.models._diffusion._config import VAE_DEFAULTS, DiTConfig

_LAYOUT = "<data_dir>/<split>/<class>/*.npz"
# The bounds of the autoencoder's own sampling.
_LOG_VARIANCES = (-30.0, 20.0)


class DiffusionLatentImageNet1KProcessor(DataProcessor):
    """Describes batches of `input`, `label`, `diffusion_noise` and `timestep`.

    In a Model Zoo file, the model's keys decide all of these but the first two.

    Args:
        data_dir: Holds `<split>/<class>/*.npz`, each with `vae_output` and `label`. Several folders are versions of
            the same images, such as mirrored ones, and each sample comes from one at random.
        split: The subfolder to read.
        num_classes: Labels are below this, which is itself the null class.
        label_dropout_rate: The share of labels that the null class replaces.
        num_diffusion_steps: Timesteps are below this.
        scaling_factor: Multiplies the latents.
        latent_channels: `vae_output` has twice as many: the means, and then the logarithms of the variances.
        latent_size: Height and width of `vae_output`.
    """

    # These describe the images, which are not read.
    _idle_keys = frozenset({"image_channels", "image_size"})

    def __init__(
        self,
        *,
        data_dir: Folders,
        split: str = "train",
        num_classes: int = DiTConfig.num_classes,
        label_dropout_rate: float = DiTConfig.label_dropout_rate,
        num_diffusion_steps: int = DiTConfig.num_diffusion_steps,
        scaling_factor: float = VAE_DEFAULTS["scaling_factor"],
        latent_channels: int = VAE_DEFAULTS["latent_channels"],
        latent_size: tuple[int, int] = tuple(VAE_DEFAULTS["latent_size"]),
        **options: Any,
    ) -> None:
        super().__init__(**options)
        check_at_least(1, num_classes=num_classes, num_diffusion_steps=num_diffusion_steps)
        check_at_least(1, latent_channels=latent_channels, latent_size=min(latent_size))
        if not 0 <= label_dropout_rate < 1:
            raise ValueError(f"label_dropout_rate must be at least 0 and below 1, not {label_dropout_rate!r}.")
        if not 0 < scaling_factor < math.inf:
            raise ValueError(f"scaling_factor must be positive, not {scaling_factor!r}.")
        self._folders = list(data_dir) if isinstance(data_dir, (list, tuple)) else [data_dir]
        if not self._folders:
            raise ValueError(f"data_dir is empty. Name at least one folder of {_LAYOUT}.")
        self._split = split
        self._noising = _Noising(
            (latent_channels, *latent_size), scaling_factor, num_classes, label_dropout_rate, num_diffusion_steps
        )

    def open(self) -> Samples:
        folders = [resolved(each, "data_dir") / self._split for each in self._folders]
        versions = [(folder, _names(folder)) for folder in folders]
        for folder, names in versions:
            if len(names) != len(versions[0][1]):
                raise ValueError(
                    f"data_dir: {folder} has {len(names):,} files, and {folders[0]} has {len(versions[0][1]):,}. "
                    "Several folders must be versions of the same images."
                )
        for version in versions:
            tried(_Latents([version], self._noising))
        return _Latents(versions, self._noising)

    @classmethod
    def _implied_by(cls, name: str, model: Mapping[str, Any]) -> dict[str, Any]:
        if name != "dit":
            return {}
        # The model's defaults too, or the two would disagree on the null class without any error.
        keys = ("num_classes", "label_dropout_rate", "num_diffusion_steps")
        vae = model["vae"] if isinstance(model.get("vae"), Mapping) else {}
        own = {key: model.get(key, getattr(DiTConfig, key)) for key in keys}
        return own | {key: vae.get(key, default) for key, default in VAE_DEFAULTS.items()}

    def _example(self, model: Any) -> dict[str, Tensor]:
        latent, number = torch.zeros(1, *self._noising.shape), torch.zeros(1, dtype=torch.long)
        return {"input": latent, "label": number, "diffusion_noise": latent, "timestep": number}


def _names(folder: Path) -> list[str]:
    classes = subfolders(folder, _LAYOUT)
    names = [f"{each}/{name}" for each in classes for name in names_in(folder / each, (".npz",), _LAYOUT)]
    if not names:
        raise FileNotFoundError(f"data_dir: {folder} has no folder with .npz files. The layout is {_LAYOUT}.")
    return names


@dataclasses.dataclass(frozen=True)
class _Noising:
    shape: tuple[int, ...]
    scaling_factor: float
    num_classes: int
    label_dropout_rate: float
    num_diffusion_steps: int

    def read(self, path: Path) -> tuple[np.ndarray, int]:
        moments, label = read_npz(path, "vae_output", "label")
        wanted = [2 * self.shape[0], *self.shape[1:]]
        if list(moments.shape) not in (wanted, [1, *wanted]):
            raise ValueError(
                f"{path}: vae_output has the shape {list(moments.shape)}, and needs {wanted}: twice latent_channels, "
                "then latent_size. Correct these keys, which a Model Zoo file has under model.vae."
            )
        if not np.isfinite(moments).all():
            raise ValueError(f"{path}: vae_output holds NaN or infinity. Encode the image again.")
        if label.size != 1 or not 0 <= label.item() < self.num_classes or label.item() % 1:
            raise ValueError(
                f"{path}: label is {label!s:.40}, but num_classes is {self.num_classes}. "
                f"It must be one whole number from 0 to {self.num_classes - 1}."
            )
        return moments.astype(np.float32).reshape(2, *self.shape), int(label.item())

    def sample(self, path: Path, rng: np.random.Generator) -> dict[str, Any]:
        (mean, log_variance), label = self.read(path)
        spread, noise = rng.standard_normal((2, *self.shape), dtype=np.float32)
        return {
            "input": (mean + np.exp(log_variance.clip(*_LOG_VARIANCES) / 2) * spread) * self.scaling_factor,
            "label": self.num_classes if rng.random() < self.label_dropout_rate else label,
            "diffusion_noise": noise,
            "timestep": int(rng.integers(self.num_diffusion_steps)),
        }


class _Latents(Samples):
    def __init__(self, versions: list[tuple[Path, list[str]]], noising: _Noising) -> None:
        self._versions, self._noising = versions, noising

    def __len__(self) -> int:
        return len(self._versions[0][1])

    def sample(self, index: int, rng: np.random.Generator) -> dict[str, Any]:
        folder, names = self._versions[rng.integers(len(self._versions))]
        return self._noising.sample(folder / names[index], rng)

    def fingerprint(self) -> str:
        return digest(name for _, names in self._versions for name in names)
