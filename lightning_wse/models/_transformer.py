"""Decoder blocks and their stack."""

from collections.abc import Callable, Iterable

from torch import Tensor, nn

from lightning_wse.models._rotary import Rotation


class TransformerDecoderLayer(nn.Module):
    """Attention, then feed-forward, each on a normalised residual branch."""

    def __init__(
        self, *, self_attn: nn.Module, ffn: nn.Module, norm: Callable[[], nn.Module], dropout_rate: float
    ) -> None:
        super().__init__()
        self.self_attn = self_attn
        self.norm1 = norm()
        self.norm3 = norm()  # Model Zoo keeps norm2 for cross-attention.
        self.ffn = ffn
        self.dropout = nn.Dropout(dropout_rate)

    def forward(self, x: Tensor, rotation: Rotation | None) -> Tensor:
        x = x + self.dropout(self.self_attn(self.norm1(x), rotation))
        return x + self.dropout(self.ffn(self.norm3(x)))


class TransformerDecoder(nn.Module):
    def __init__(self, layers: Iterable[nn.Module], *, norm: nn.Module) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layers)
        self.norm = norm

    def forward(self, x: Tensor, rotation: Rotation | None) -> Tensor:
        for layer in self.layers:
            x = layer(x, rotation)
        return self.norm(x)
