"""The keys of a DiT."""

from dataclasses import dataclass, field
from typing import Any, Literal

from lightning_wse._checks import check_choice, check_limit, check_positive, check_rates, check_sizes, given
from lightning_wse.models._blocks import BlockConfig
from lightning_wse.models._checks import divide
from lightning_wse.models._feed_forward import NONLINEARITIES

VAE_DEFAULTS: dict[str, Any] = {"latent_channels": 4, "latent_size": [32, 32], "scaling_factor": 0.18215}
_MOST_STEPS = 10**6


@dataclass(kw_only=True)
class DiTConfig(BlockConfig):
    """A diffusion transformer over latents (Peebles and Xie, 2023).

    Args:
        patch_size: Height and width of a patch, in the latent's pixels.
        num_classes: Of the labels.
        label_dropout_rate: Above 0 it adds the null class, which the data processor puts in at this rate.
        frequency_embedding_size: The number of waves that describe a timestep.
        embedding_nonlinearity: In the timestep's embedding.
        nonlinearity: In the blocks.
        position_embedding_type: `fixed` is sines and cosines of a patch's column and row.
        use_conv_patchified_embedding: Whether a convolution projects the patches, and not a linear layer.
        embedding_dropout_rate: Dropout on the embedded patches.
        num_diffusion_steps: The number of noise levels.
        schedule_name: How the noise's variance grows from step to step.
        beta_start: The first step's variance, if there were 1000 steps.
        beta_end: The last step's.
        vae: `latent_channels`, `latent_size` and `scaling_factor` of the autoencoder that made the data.
        reverse_process: The mappings `sampler` and `pipeline`, which hold defaults for `sample`.
        initializer_range: Standard deviation of the labels' and the timestep's embeddings.
    """

    norm_first: bool = True
    dropout_rate: float = 0.0
    attention_dropout_rate: float | None = 0.0
    patch_size: list[int] = field(default_factory=lambda: [16, 16])
    num_classes: int = 1000
    label_dropout_rate: float = 0.1
    frequency_embedding_size: int = 256
    embedding_nonlinearity: str = "silu"
    nonlinearity: str = "gelu"
    position_embedding_type: Literal["learned", "fixed"] | None = "learned"
    use_conv_patchified_embedding: bool = False
    embedding_dropout_rate: float = 0.1
    num_diffusion_steps: int = 1000
    schedule_name: Literal["linear"] = "linear"
    beta_start: float = 1e-4
    beta_end: float = 0.02
    vae: dict[str, Any] | None = None
    reverse_process: dict[str, Any] | None = None

    @property
    def latents(self) -> dict[str, Any]:
        return VAE_DEFAULTS | (self.vae or {})

    @property
    def latent_shape(self) -> tuple[int, ...]:
        return self.latents["latent_channels"], *self.latents["latent_size"]

    @property
    def num_labels(self) -> int:
        return self.num_classes + (self.label_dropout_rate > 0)

    def check(self) -> None:
        """Before the first weight is made."""
        sizes = ("num_hidden_layers", "filter_size", "num_classes", "frequency_embedding_size", "num_diffusion_steps")
        check_sizes(**{name: getattr(self, name) for name in ("hidden_size", *sizes)})
        check_limit("num_diffusion_steps", self.num_diffusion_steps, _MOST_STEPS)
        rates = ("dropout_rate", "attention_dropout_rate", "embedding_dropout_rate", "label_dropout_rate")
        check_rates(**given(**{name: getattr(self, name) for name in rates}))
        positive = ("layer_norm_epsilon", "initializer_range", "beta_start", "beta_end")
        check_positive(**{name: getattr(self, name) for name in positive})
        check_choice("nonlinearity", self.nonlinearity, NONLINEARITIES)
        check_choice("embedding_nonlinearity", self.embedding_nonlinearity, NONLINEARITIES)
        check_choice("position_embedding_type", self.position_embedding_type, ("learned", "fixed", None))
        check_choice("schedule_name", self.schedule_name, ("linear",))
        width = "attention_inner_dim" if self.attention_inner_dim else "hidden_size"
        divide(width, getattr(self, width), "num_heads", self.num_heads)
        if self.position_embedding_type == "fixed" and self.hidden_size % 4:
            raise ValueError(f"hidden_size is {self.hidden_size}, and fixed positions need a multiple of 4.")
        if not self.norm_first:
            raise ValueError("norm_first must be true, since adaLN-Zero has its norms before the branches.")
        if (largest := max(self.beta_start, self.beta_end) * 1000 / self.num_diffusion_steps) > 1:
            raise ValueError(
                f"The betas are multiplied by 1000 / num_diffusion_steps, which gives {largest:g}, and a variance "
                "above 1 is impossible. Raise num_diffusion_steps, or lower beta_end."
            )
        for key in self.reverse_process or ():
            check_choice("A key of reverse_process", key, ("sampler", "pipeline"))
        self._check_latents()

    def _check_latents(self) -> None:
        latents = self.latents
        for key in latents:
            check_choice("A key of vae", key, VAE_DEFAULTS)
        check_sizes(**{"vae.latent_channels": latents["latent_channels"]})
        check_positive(**{"vae.scaling_factor": latents["scaling_factor"]})
        for name, pair in (("vae.latent_size", latents["latent_size"]), ("patch_size", self.patch_size)):
            if not isinstance(pair, (list, tuple)) or len(pair) != 2:
                raise ValueError(f"{name} is {pair!r}. Give a height and a width.")
        for length, patch in zip(latents["latent_size"], self.patch_size, strict=True):
            divide("vae.latent_size", length, "patch_size", patch)
