"""The decoder of the GPT-2 and Llama families."""

import math
import warnings
from collections.abc import Mapping
from functools import partial
from typing import Literal

from torch import Tensor, nn

from lightning_wse.models._attention import SelfAttention
from lightning_wse.models._checks import check_choice, check_positive, check_rates, check_sizes
from lightning_wse.models._embedding import EmbeddingLayer
from lightning_wse.models._feed_forward import NONLINEARITIES, FeedForwardNetwork
from lightning_wse.models._initializers import InitializerSpec, normal, parse_initializer, truncated_normal
from lightning_wse.models._loss import LanguageModelLoss, check_batch
from lightning_wse.models._norms import NORMS
from lightning_wse.models._rotary import rotation
from lightning_wse.models._transformer import TransformerDecoder, TransformerDecoderLayer
from lightning_wse.models._weights import linear, tied_linear


class SequentialDecoder(nn.Module):
    """A causal transformer that takes a batch and returns its loss.

    Arguments, defaults and state-dict names are Model Zoo 2.4's. The defaults give GPT-2 small.

    Args:
        vocab_size: Number of token ids.
        hidden_size: Width of the residual stream.
        num_hidden_layers: Number of blocks.
        num_heads: Query heads in each block.
        filter_size: Width of the feed-forward network; of each branch, if it is gated.
        max_position_embeddings: Longest sequence that learned or rotary positions accept.
        position_embedding_type: How positions are encoded, if at all.
        rotary_dim: Channels of each head that rotary positions turn. By default a quarter of the head.
        rope_theta: Base of the rotary frequencies.
        share_embedding_weights: Whether the head uses the token table as its weight.
        use_bias_in_output: Whether the head has a bias.
        embedding_layer_norm: Whether a norm follows the embeddings.
        embeddings_scale: Factor on the embeddings, after that norm.
        dropout_rate: Dropout on both residual branches.
        embedding_dropout_rate: Dropout on the embeddings. None follows `dropout_rate`.
        attention_dropout_rate: Dropout on the attention weights. None follows `dropout_rate`.
        norm_type: `layernorm`, `rmsnorm`, `biasless-layernorm` or `nonparametric-layernorm`.
        layer_norm_epsilon: Epsilon of every norm.
        nonlinearity: The feed-forward activation, such as `gelu`, `relu` or the gated `swiglu`.
        use_projection_bias_in_attention: Whether queries, keys and values have a bias.
        use_ffn_bias_in_attention: Whether the attention output has a bias.
        use_ffn_bias: Whether the feed-forward layers have biases.
        attention_module: `multiquery_attention` shares key and value heads among query heads.
        extra_attention_params: `num_kv_groups`, the key and value heads of `multiquery_attention` (default 1).
        attention_inner_dim: Total width of the query heads. By default `hidden_size`.
        attention_type: `dot_product` leaves out the division by the square root of the head size.
        loss_scaling: Whether the summed loss is divided by the sum of the mask or by the batch size.
        loss_weight: Factor on the loss, with `loss_scaling="batch_size"`.
        initializer_range: Standard deviation of the default initializers.
        embedding_initializer: For the token and position tables.
        initializer: For every weight in the blocks that has no more specific initializer.
        output_layer_initializer: For the attention output and the feed-forward output.
        ffn_initializer: For the feed-forward input.
        ffn_output_layer_initializer: For the feed-forward output.
    """

    def __init__(
        self,
        *,
        vocab_size: int = 50257,
        hidden_size: int = 768,
        num_hidden_layers: int = 12,
        num_heads: int = 12,
        filter_size: int = 3072,
        max_position_embeddings: int = 1024,
        position_embedding_type: Literal["learned", "rotary"] | None = "learned",
        rotary_dim: int | None = None,
        rope_theta: float = 10000.0,
        share_embedding_weights: bool = True,
        use_bias_in_output: bool = False,
        embedding_layer_norm: bool = False,
        embeddings_scale: float = 1.0,
        dropout_rate: float = 0.1,
        embedding_dropout_rate: float | None = None,
        attention_dropout_rate: float | None = 0.1,
        norm_type: str = "layernorm",
        layer_norm_epsilon: float = 1e-5,
        nonlinearity: str = "gelu",
        use_projection_bias_in_attention: bool = True,
        use_ffn_bias_in_attention: bool = True,
        use_ffn_bias: bool = True,
        attention_module: Literal["aiayn_attention", "multiquery_attention"] = "aiayn_attention",
        extra_attention_params: dict[str, int] | None = None,
        attention_inner_dim: int | None = None,
        attention_type: Literal["scaled_dot_product", "dot_product"] = "scaled_dot_product",
        loss_scaling: Literal["num_tokens", "batch_size"] = "num_tokens",
        loss_weight: float = 1.0,
        initializer_range: float = 0.02,
        embedding_initializer: InitializerSpec | None = None,
        initializer: InitializerSpec | None = None,
        output_layer_initializer: InitializerSpec | None = None,
        ffn_initializer: InitializerSpec | None = None,
        ffn_output_layer_initializer: InitializerSpec | None = None,
    ) -> None:
        super().__init__()
        # Every argument is checked before the first weight is made, which can take minutes.
        embedding_dropout_rate = dropout_rate if embedding_dropout_rate is None else embedding_dropout_rate
        attention_dropout_rate = dropout_rate if attention_dropout_rate is None else attention_dropout_rate
        check_sizes(
            vocab_size=vocab_size,
            hidden_size=hidden_size,
            num_hidden_layers=num_hidden_layers,
            num_heads=num_heads,
            filter_size=filter_size,
            max_position_embeddings=max_position_embeddings,
        )
        check_rates(
            dropout_rate=dropout_rate,
            embedding_dropout_rate=embedding_dropout_rate,
            attention_dropout_rate=attention_dropout_rate,
        )
        check_positive(
            rope_theta=rope_theta,
            embeddings_scale=embeddings_scale,
            layer_norm_epsilon=layer_norm_epsilon,
            initializer_range=initializer_range,
        )
        check_choice("position_embedding_type", position_embedding_type, ("learned", "rotary", None))
        check_choice("norm_type", norm_type, NORMS)
        check_choice("nonlinearity", nonlinearity, NONLINEARITIES)
        check_choice("attention_type", attention_type, ("scaled_dot_product", "dot_product"))
        head_size = _head_size(hidden_size, attention_inner_dim, num_heads)
        num_kv_groups = _num_kv_groups(attention_module, extra_attention_params or {}, num_heads)
        self._rotation = None
        if position_embedding_type == "rotary":
            rotary_dim = _rotary_dim(rotary_dim, hidden_size // num_heads, head_size)
            self._rotation = partial(rotation, rotary_dim=rotary_dim, theta=rope_theta)
        elif rotary_dim is not None or rope_theta != 10000.0:
            warnings.warn(
                "rotary_dim and rope_theta have no effect without position_embedding_type='rotary'.", stacklevel=2
            )
        self._max_length = max_position_embeddings if position_embedding_type else math.inf
        self._embeddings_scale = embeddings_scale
        self._loss = LanguageModelLoss(scaling=loss_scaling, weight=loss_weight)

        default = truncated_normal(std=initializer_range)
        depth_scaled = truncated_normal(std=initializer_range / math.sqrt(2 * num_hidden_layers))
        general = parse_initializer("initializer", initializer)
        output = parse_initializer("output_layer_initializer", output_layer_initializer)
        tables = parse_initializer("embedding_initializer", embedding_initializer) or default
        ffn_input = parse_initializer("ffn_initializer", ffn_initializer) or general or default
        ffn_output = parse_initializer("ffn_output_layer_initializer", ffn_output_layer_initializer) or output

        norm = partial(NORMS[norm_type], hidden_size, eps=layer_norm_epsilon)

        def block() -> TransformerDecoderLayer:
            attention = SelfAttention(
                hidden_size=hidden_size,
                num_heads=num_heads,
                num_kv_groups=num_kv_groups,
                head_size=head_size,
                scale=head_size**-0.5 if attention_type == "scaled_dot_product" else 1.0,
                dropout_rate=attention_dropout_rate,
                projection_bias=use_projection_bias_in_attention,
                output_bias=use_ffn_bias_in_attention,
                initializer=general or default,
                output_initializer=output or general or depth_scaled,
            )
            ffn = FeedForwardNetwork(
                hidden_size=hidden_size,
                filter_size=filter_size,
                nonlinearity=nonlinearity,
                bias=use_ffn_bias,
                initializer=ffn_input,
                output_initializer=ffn_output or (ffn_input if general else depth_scaled),
            )
            return TransformerDecoderLayer(self_attn=attention, ffn=ffn, norm=norm, dropout_rate=dropout_rate)

        # Model Zoo's order of registration, by which its checkpoints number optimizer state.
        self.embedding_layer = EmbeddingLayer(
            vocab_size=vocab_size,
            hidden_size=hidden_size,
            learned_positions=max_position_embeddings if position_embedding_type == "learned" else None,
            initializer=tables,
        )
        self.embedding_ln_f = norm() if embedding_layer_norm else nn.Identity()
        self.drop_embd = nn.Dropout(embedding_dropout_rate)
        self.ln_f = norm()
        self.transformer_decoder = TransformerDecoder((block() for _ in range(num_hidden_layers)), norm=self.ln_f)
        self.lm_head = (
            tied_linear(self.embedding_layer.word_embeddings, bias=use_bias_in_output)
            if share_embedding_weights
            else linear(hidden_size, vocab_size, bias=use_bias_in_output, initializer=normal(std=initializer_range))
        )

    def forward(
        self, batch: Mapping[str, Tensor], *, output_token_losses: bool = False
    ) -> Tensor | tuple[Tensor, Tensor]:
        """The loss of a batch.

        Args:
            batch: `input_ids`, `labels` (already shifted) and `attention_mask`, each `[batch, sequence]`.
                The mask weights the loss, and never hides a token from attention.
            output_token_losses: Also return each token's cross-entropy times its mask.
        """
        check_batch(batch)
        loss, token_losses = self._loss(self.logits(batch["input_ids"]), batch["labels"], batch["attention_mask"])
        return (loss, token_losses) if output_token_losses else loss

    def logits(self, input_ids: Tensor) -> Tensor:
        """Next-token scores, `[batch, sequence, vocab_size]`, for ids of shape `[batch, sequence]`."""
        if input_ids.ndim != 2:
            raise ValueError(f"input_ids must have the shape [batch, sequence], not {list(input_ids.shape)}.")
        length = input_ids.shape[1]
        if length > self._max_length:
            raise ValueError(
                f"The sequences have {length} tokens, but max_position_embeddings is {self._max_length}. "
                "Raise it, or use shorter sequences."
            )
        x = self.embedding_ln_f(self.embedding_layer(input_ids))
        if self._embeddings_scale != 1:
            x = x * self._embeddings_scale
        turns = self._rotation(length, device=x.device) if self._rotation else None
        return self.lm_head(self.transformer_decoder(self.drop_embd(x), turns))


def _head_size(hidden_size: int, inner_dim: int | None, num_heads: int) -> int:
    name, width = ("hidden_size", hidden_size) if inner_dim is None else ("attention_inner_dim", inner_dim)
    check_sizes(**{name: width})
    if width % num_heads:
        raise ValueError(f"{name}={width} must be a multiple of num_heads={num_heads}.")
    return width // num_heads


def _num_kv_groups(module: str, params: Mapping[str, int], num_heads: int) -> int:
    check_choice("attention_module", module, ("aiayn_attention", "multiquery_attention"))
    for key in params:
        check_choice("A key of extra_attention_params", key, ("num_kv_groups",))
    if module == "aiayn_attention":
        if params:
            raise ValueError("extra_attention_params.num_kv_groups needs attention_module='multiquery_attention'.")
        return num_heads
    groups = params.get("num_kv_groups", 1)
    check_sizes(num_kv_groups=groups)
    if num_heads % groups:
        raise ValueError(f"num_heads={num_heads} must be a multiple of num_kv_groups={groups}.")
    return groups


def _rotary_dim(given: int | None, hidden_per_head: int, head_size: int) -> int:
    rotary_dim = hidden_per_head // 4 if given is None else given
    if rotary_dim % 2 or not 0 < rotary_dim <= head_size:
        origin = " (by default a quarter of the head)" if given is None else ""
        raise ValueError(f"rotary_dim is {rotary_dim}{origin}; give an even number from 2 to {head_size}.")
    return rotary_dim
