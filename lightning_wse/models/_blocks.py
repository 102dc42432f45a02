"""The keys of a transformer block that encoders of text and of images share, and the layers that they describe."""

from dataclasses import dataclass
from typing import Any, Literal

from lightning_wse.models._attention import MultiheadAttention
from lightning_wse.models._feed_forward import FeedForwardNetwork
from lightning_wse.models._initializers import InitializerLike
from lightning_wse.models._transformer import TransformerEncoderLayer


@dataclass(kw_only=True)
class BlockConfig:
    """A family's config adds its own keys, and changes defaults.

    Args:
        hidden_size: Width of the residual stream.
        num_hidden_layers: Number of blocks.
        num_heads: Attention heads in each block.
        filter_size: Width of the feed-forward network.
        norm_first: Whether a norm comes before each branch, and not after each sum.
        layer_norm_epsilon: Epsilon of every norm.
        dropout_rate: Dropout on both residual branches.
        attention_dropout_rate: Dropout on the attention weights. None follows `dropout_rate`.
        attention_type: `dot_product` leaves out the division by the square root of the head size.
        attention_inner_dim: Total width of the heads. By default `hidden_size`.
        attention_softmax_fp32: Torch's fused kernels always normalise in fp32.
        use_projection_bias_in_attention: Whether queries, keys and values have a bias.
        use_ffn_bias_in_attention: Whether the attention output has a bias.
        use_ffn_bias: Whether the feed-forward layers have biases.
        initializer_range: Standard deviation of the default initializer.
    """

    hidden_size: int = 768
    num_hidden_layers: int = 12
    num_heads: int = 12
    filter_size: int = 3072
    norm_first: bool = False
    layer_norm_epsilon: float = 1e-5
    dropout_rate: float = 0.1
    attention_dropout_rate: float | None = None
    attention_type: Literal["scaled_dot_product", "dot_product"] = "scaled_dot_product"
    attention_inner_dim: int | None = None
    attention_softmax_fp32: bool = True
    use_projection_bias_in_attention: bool = True
    use_ffn_bias_in_attention: bool = True
    use_ffn_bias: bool = True
    initializer_range: float = 0.02

    @property
    def default_initializer(self) -> Any:
        return {"name": "truncated_normal", "std": self.initializer_range}


def attention_of(config: BlockConfig, fill: InitializerLike, **others: Any) -> MultiheadAttention:
    return MultiheadAttention(
        config.hidden_size,
        config.num_heads,
        config.attention_inner_dim,
        config.dropout_rate if config.attention_dropout_rate is None else config.attention_dropout_rate,
        use_projection_bias=config.use_projection_bias_in_attention,
        use_ffn_bias=config.use_ffn_bias_in_attention,
        attention_type=config.attention_type,
        softmax_dtype_fp32=config.attention_softmax_fp32,
        attention_initializer=fill,
        **others,
    )


def feed_forward_of(config: BlockConfig, nonlinearity: str, fill: InitializerLike) -> FeedForwardNetwork:
    widths, activations = [config.filter_size, config.hidden_size], [nonlinearity, None]
    return FeedForwardNetwork(
        config.hidden_size, widths, activations, None, config.use_ffn_bias, kernel_initializer=fill
    )


def encoder_block(
    config: BlockConfig, nonlinearity: str, fill: InitializerLike, **attention: Any
) -> TransformerEncoderLayer:
    """``attention`` is further arguments of `MultiheadAttention`."""
    return TransformerEncoderLayer(
        config.hidden_size,
        config.num_heads,
        dropout=config.dropout_rate,
        layer_norm_eps=config.layer_norm_epsilon,
        norm_first=config.norm_first,
        self_attn=attention_of(config, fill, **attention),
        ffn=feed_forward_of(config, nonlinearity, fill),
    )
