"""The decoder's arguments, with Model Zoo 2.4's names and defaults.

jsonargparse reads these fields as the arguments of every class that passes its `**keys` on to one of them.
"""

from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from lightning_wse.models._initializers import InitializerSpec
from lightning_wse.models._moe import MoEConfig


@dataclass(kw_only=True)
class DecoderConfig:
    """The sequential decoder's arguments. The defaults give GPT-2 small.

    Args:
        vocab_size: Number of token ids.
        hidden_size: Width of the residual stream.
        num_hidden_layers: Number of blocks.
        num_heads: Query heads in each block.
        filter_size: Width of the feed-forward network; of each branch if it is gated, and of each expert.
        max_position_embeddings: Longest sequence that learned, fixed or rotary positions accept.
        position_embedding_type: How positions are encoded, if at all.
        rotary_dim: Channels of each head that rotary positions turn. By default a quarter of the head.
        rope_theta: Base of the rotary frequencies.
        pos_scaling_factor: By how much rotary or ALiBi positions are stretched.
        pos_scaling_type: How rotary positions are stretched: `linear`, `llama3`, `yarn`, `longrope`, `dynamic` or
            `dynamic_longrope`.
        pos_scaling_extra_args: The options of that type.
        alibi_trainable_slopes: Whether ALiBi's slopes start at random and are trained.
        num_relative_attention_buckets: Buckets of distances, for relative positions.
        share_embedding_weights: Whether the head uses the token table as its weight.
        use_bias_in_output: Whether the head has a bias.
        embedding_layer_norm: Whether a norm follows the embeddings.
        embeddings_scale: Factor on the embeddings, after that norm.
        dropout_rate: Dropout on both residual branches.
        embedding_dropout_rate: Dropout on the embeddings. None follows `dropout_rate`.
        attention_dropout_rate: Dropout on the attention weights. None follows `dropout_rate`.
        norm_type: `layernorm`, `rmsnorm`, `biasless-layernorm` or `nonparametric-layernorm`.
        layer_norm_epsilon: Epsilon of every norm.
        norm_first_sandwich: Whether each branch also has a norm after its dropout.
        nonlinearity: The feed-forward activation, such as `gelu`, `relu` or the gated `swiglu`.
        use_projection_bias_in_attention: Whether queries, keys and values have a bias.
        use_ffn_bias_in_attention: Whether the attention output has a bias.
        use_ffn_bias: Whether the feed-forward layers have biases.
        moe: A mixture of experts in place of each feed-forward network, if it has more than one.
        attention_module: `multiquery_attention` shares key and value heads among query heads.
        extra_attention_params: `num_kv_groups`, the key and value heads of `multiquery_attention` (default 1).
        attention_inner_dim: Total width of the query heads. By default `hidden_size`.
        attention_type: `dot_product` leaves out the division by the square root of the head size.
        scale_qk_dot_by_d: Whether to divide by the head size itself. None does so under muP.
        attention_logits_alpha: A further factor on the attention scores.
        scale_qk_dot_by_layer_idx: Whether the scores are also divided by the block's number, from 1.
        attention_logit_softcapping: Bounds the attention scores by `c * tanh(score / c)`.
        final_logit_softcapping: Bounds the head's logits in the same way.
        attention_softmax_fp32: Whether softcapped scores are normalised in fp32. The fused kernels always do so.
        clip_qkv: Bounds the magnitude of queries, keys and values.
        attention_sliding_window_length: How many keys a query sees, its own included.
        sliding_window_every_other_decoder_layer: Whether only blocks 1, 3, 5, ... have that window.
        sliding_window_layers: The blocks that have that window, counted from 0. By default all.
        attention_sink_tokens: So many keys at the start stay visible outside the window.
        mup_base_hidden_size: The `hidden_size` at which hyperparameters were tuned. Turns muP on.
        mup_base_filter_size: The `filter_size` at which they were tuned.
        output_logits_alpha: Factor on the logits, under muP.
        scale_output_logits_by_d: Whether muP divides the logits by the growth in width, and not by its square root.
        output_logits_scale: Factor on the logits, without muP.
        loss_scaling: Whether the summed loss is divided by the sum of the mask or by the batch size.
        loss_weight: Factor on the loss, with `loss_scaling="batch_size"`.
        compute_eval_metrics: Whether evaluation also gives perplexity and accuracy.
        token_bytes: Adds bits per byte to those. The path of a `tokenizer.json`, each token's length in bytes, or
            their mean over the data.
        recompute_activations: Whether backward computes each block's activations again, which changes no result.
            None does so under `WSEStrategy` where they are too many to keep.
        compile_blocks: Whether each block runs under `torch.compile`.
        initializer_range: Standard deviation of the default initializers.
        embedding_initializer: For the token and position tables.
        initializer: For the weights in the blocks that have no more specific initializer.
        output_layer_initializer: For the attention output and the feed-forward output.
        ffn_initializer: For the feed-forward input.
        ffn_output_layer_initializer: For the feed-forward output.
        start_token: Kept for generation, like the next six.
        stop_sequences: Token sequences that end generation.
        max_tokens: Most tokens to generate.
        temperature: Of sampling.
        top_k: Sample among so many tokens.
        top_p: Sample within this probability.
        loop_dim: The axis of the sequence.
        position_embedding_offset: Only the default is supported, as for all that follow.
    """

    parallel: ClassVar[bool] = False

    vocab_size: int = 50257
    hidden_size: int = 768
    num_hidden_layers: int = 12
    num_heads: int = 12
    filter_size: int = 3072
    max_position_embeddings: int = 1024
    position_embedding_type: Literal["learned", "fixed", "rotary", "alibi", "relative"] | None = "learned"
    rotary_dim: int | None = None
    rope_theta: float = 10000.0
    pos_scaling_factor: float = 1.0
    pos_scaling_type: str = "linear"
    pos_scaling_extra_args: dict[str, int | float | list[float] | None] | None = None
    alibi_trainable_slopes: bool = False
    num_relative_attention_buckets: int = 32
    share_embedding_weights: bool = True
    use_bias_in_output: bool = False
    embedding_layer_norm: bool = False
    embeddings_scale: float = 1.0
    dropout_rate: float = 0.1
    embedding_dropout_rate: float | None = None
    attention_dropout_rate: float | None = 0.1
    norm_type: str = "layernorm"
    layer_norm_epsilon: float = 1e-5
    norm_first_sandwich: bool = False
    use_untied_layer_norm: bool = field(default=True, init=False)
    nonlinearity: str = "gelu"
    use_projection_bias_in_attention: bool = True
    use_ffn_bias_in_attention: bool = True
    use_ffn_bias: bool = True
    moe: MoEConfig | None = None
    attention_module: Literal["aiayn_attention", "multiquery_attention"] = "aiayn_attention"
    extra_attention_params: dict[str, int] | None = None
    attention_inner_dim: int | None = None
    attention_type: Literal["scaled_dot_product", "dot_product"] = "scaled_dot_product"
    scale_qk_dot_by_d: bool | None = None
    attention_logits_alpha: float = 1.0
    scale_qk_dot_by_layer_idx: bool = False
    attention_logit_softcapping: float | None = None
    final_logit_softcapping: float | None = None
    attention_softmax_fp32: bool = True
    clip_qkv: float | None = None
    attention_sliding_window_length: int | None = None
    sliding_window_every_other_decoder_layer: bool = False
    sliding_window_layers: list[int] | None = None
    attention_sink_tokens: int | None = None
    mup_base_hidden_size: float | None = None
    mup_base_filter_size: float | None = None
    output_logits_alpha: float | None = 1.0
    scale_output_logits_by_d: bool = True
    output_logits_scale: float | None = None
    loss_scaling: Literal["num_tokens", "batch_size"] = "num_tokens"
    loss_weight: float = 1.0
    compute_eval_metrics: bool = True
    token_bytes: float | list[int] | str | None = None
    recompute_activations: bool | None = None
    compile_blocks: bool = False
    initializer_range: float = 0.02
    embedding_initializer: InitializerSpec | None = None
    initializer: InitializerSpec | None = None
    output_layer_initializer: InitializerSpec | None = None
    ffn_initializer: InitializerSpec | None = None
    ffn_output_layer_initializer: InitializerSpec | None = None
    start_token: int | list[int] | None = None
    stop_sequences: int | list[int] | list[list[int]] | list[str] | None = None
    max_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    loop_dim: int = 1
    position_embedding_offset: int = 0
    constant_pos_embedding: int | None = None
    fixed_sparse_attention: dict[str, Any] | None = None
    attention_chunk_size: int | None = None
    attention_vertical_column_spacing: int | None = None
    attention_vertical_column_width: int | None = None
    num_memory_tokens_per_chunk: int | None = None
    attn_memory_chunk_size: int | None = None
    rel_distance_mode: str | None = None
    rel_distance_extra_args: dict[str, Any] | None = None
    lr_adjustment_groups: dict[str, Any] | None = None
    extra_ffn_params: dict[str, bool] | None = None

    @property
    def mup(self) -> bool:
        return self.mup_base_hidden_size is not None

    @property
    def hidden_growth(self) -> float:
        return self.hidden_size / (self.mup_base_hidden_size or self.hidden_size)

    @property
    def filter_growth(self) -> float:
        return self.filter_size / (self.mup_base_filter_size or self.filter_size)

    @property
    def head_size(self) -> int:
        return (self.attention_inner_dim or self.hidden_size) // self.num_heads

    @property
    def num_kv_groups(self) -> int:
        """Of a resolved config."""
        return (self.extra_attention_params or {})["num_kv_groups"]

    @property
    def windowed_layers(self) -> list[int]:
        if self.attention_sliding_window_length is None:
            return []
        if self.sliding_window_layers is not None:
            return sorted(set(self.sliding_window_layers))
        layers = list(range(self.num_hidden_layers))
        return layers[1::2] if self.sliding_window_every_other_decoder_layer else layers

    @property
    def logits_scale(self) -> float:
        if not self.mup:
            return self.output_logits_scale or 1.0
        return (self.output_logits_alpha or 1.0) / self.hidden_growth ** (1 if self.scale_output_logits_by_d else 0.5)


@dataclass(kw_only=True)
class ParallelConfig(DecoderConfig):
    """The parallel decoder's arguments. It takes none of the fields with `init=False`.

    Args:
        use_untied_layer_norm: Whether the feed-forward network of a parallel block has a norm of its own.
    """

    parallel: ClassVar[bool] = True

    use_untied_layer_norm: bool = False
    position_embedding_type: Literal["learned", "fixed", "rotary", "relative"] | None = "rotary"
    use_ffn_bias: bool = False
    embedding_dropout_rate: float | None = 0.1
    scale_qk_dot_by_d: bool | None = False
    attention_logit_softcapping: float | None = field(default=None, init=False)
    final_logit_softcapping: float | None = field(default=None, init=False)
    norm_first_sandwich: bool = field(default=False, init=False)
    embedding_layer_norm: bool = field(default=False, init=False)
    attention_inner_dim: int | None = field(default=None, init=False)
    output_logits_scale: float | None = field(default=None, init=False)
    sliding_window_every_other_decoder_layer: bool = field(default=False, init=False)
    sliding_window_layers: list[int] | None = field(default=None, init=False)


@dataclass(kw_only=True)
class MptConfig(DecoderConfig):
    """The sequential decoder's arguments, with the defaults of transformers' MPT."""

    vocab_size: int = 50368
    hidden_size: int = 2048
    num_hidden_layers: int = 24
    num_heads: int = 16
    filter_size: int | None = None  # type: ignore[assignment]
    max_position_embeddings: int = 2048
    position_embedding_type: Literal["learned", "fixed", "rotary", "alibi", "relative"] | None = "alibi"
    norm_type: str = "biasless-layernorm"
    dropout_rate: float = 0.0
    attention_dropout_rate: float | None = 0.0
    use_projection_bias_in_attention: bool = False
    use_ffn_bias_in_attention: bool = False
    use_ffn_bias: bool = False

    def __post_init__(self) -> None:
        if self.filter_size is None:
            self.filter_size = 4 * self.hidden_size
