"""DiT's network: patches, and blocks whose norms and gates follow the timestep and the label."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_wse.models._blocks import attention_of, feed_forward_of
from lightning_wse.models._diffusion._config import DiTConfig
from lightning_wse.models._feed_forward import FeedForwardNetwork
from lightning_wse.models._initializers import Initializer
from lightning_wse.models._vision._patches import PatchEmbedding
from lightning_wse.models._weights import linear, table

_XAVIER = nn.init.xavier_uniform_


def _modulation(config: DiTConfig) -> nn.Sequential:
    """It starts at zero, so that every block starts as the identity."""
    width = config.hidden_size
    return nn.Sequential(nn.SiLU(), linear(width, width, bias=True, initializer=nn.init.zeros_))


class _AdaptiveNorm(nn.Module):
    def __init__(self, config: DiTConfig) -> None:
        super().__init__()
        self.epsilon = config.layer_norm_epsilon
        self.scale_linear, self.shift_linear = _modulation(config), _modulation(config)

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        normed = F.layer_norm(x, x.shape[-1:], eps=self.epsilon)
        # Not times (1 + scale), which in 16 bits would lose a small scale.
        return normed + normed * self.scale_linear(condition) + self.shift_linear(condition)


class _Block(nn.Module):
    def __init__(self, config: DiTConfig) -> None:
        super().__init__()
        self.norm1 = _AdaptiveNorm(config)
        self.self_attn = attention_of(config, _XAVIER)
        self.attention_gate = _modulation(config)
        self.norm2 = _AdaptiveNorm(config)
        self.ffn = feed_forward_of(config, config.nonlinearity, _XAVIER)
        self.ffn_gate = _modulation(config)
        self.dropout = nn.Dropout(config.dropout_rate)

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        x = x + self.dropout(self.self_attn(self.norm1(x, condition))) * self.attention_gate(condition)
        return x + self.dropout(self.ffn(self.norm2(x, condition))) * self.ffn_gate(condition)


class _TimestepEmbedding(FeedForwardNetwork):
    def __init__(self, config: DiTConfig, fill: Initializer) -> None:
        widths, activations = [config.hidden_size] * 2, [config.embedding_nonlinearity, None]
        super().__init__(config.frequency_embedding_size, widths, activations, None, True, kernel_initializer=fill)
        self.waves = config.frequency_embedding_size

    def forward(self, x: Tensor) -> Tensor:
        """From timesteps, by way of their cosines and then their sines."""
        pairs = self.waves // 2
        angles = x[:, None] * 10000.0 ** (-torch.arange(pairs, dtype=torch.float32, device=x.device) / pairs)
        waves = F.pad(torch.cat([angles.cos(), angles.sin()], 1), (0, self.waves % 2))
        return super().forward(waves.to(next(self.parameters()).dtype))


class Denoiser(nn.Module):
    """Maps noisy latents, `[batch, channels, height, width]`, to the noise in them."""

    def __init__(self, config: DiTConfig) -> None:
        super().__init__()
        (channels, *size), width = config.latent_shape, config.hidden_size
        normal = partial(nn.init.normal_, std=config.initializer_range)
        self.patch_embedding_layer = PatchEmbedding(
            size,
            config.patch_size,
            channels,
            width,
            position_embedding_type=config.position_embedding_type,
            use_conv_patchified_embedding=config.use_conv_patchified_embedding,
            embedding_dropout_rate=config.embedding_dropout_rate,
            initializer=_XAVIER,
        )
        self.timestep_embedding_layer = _TimestepEmbedding(config, normal)
        self.label_embedding_layer = table(config.num_labels, width, initializer=normal)
        self.layers = nn.ModuleList(_Block(config) for _ in range(config.num_hidden_layers))
        self.norm = _AdaptiveNorm(config)
        patch = self.patch_embedding_layer.patch_size
        self.noise_head = nn.ConvTranspose2d(width, channels, patch, patch)
        for weight in self.noise_head.parameters():
            nn.init.zeros_(weight)

    def forward(self, latents: Tensor, timesteps: Tensor, labels: Tensor) -> Tensor:
        x = self.patch_embedding_layer(latents)
        condition = (self.timestep_embedding_layer(timesteps) + self.label_embedding_layer(labels))[:, None]
        for layer in self.layers:
            x = layer(x, condition)
        return self.noise_head(self.norm(x, condition).mT.unflatten(2, self.patch_embedding_layer.grid))
