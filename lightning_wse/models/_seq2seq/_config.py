"""The keys of the encoder-decoder, their checks, and the factors that follow from them."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from lightning_wse._checks import check_choice, check_limit, check_positive, check_rates, check_sizes, given
from lightning_wse.models._feed_forward import NONLINEARITIES
from lightning_wse.models._norms import NORMS

_MOST_LAYERS = 10_000


class Side(NamedTuple):
    """What the encoder and the decoder may differ in."""

    prefix: Literal["src", "tgt"]
    vocab_size: int
    positions: int
    layers: int
    nonlinearity: str
    # The whole factor on attention scores.
    attention_scale: float


@dataclass(kw_only=True)
class T5Config:
    """Model Zoo's keys and defaults for `t5` and `transformer`.

    Args:
        src_vocab_size: Token ids of the encoder, without `extra_ids`.
        tgt_vocab_size: Those of the decoder. By default `src_vocab_size`.
        extra_ids: Ids that are added to both, for sentinels.
        d_model: Width of the residual stream.
        d_kv: Width of one attention head.
        d_ff: Width of the feed-forward network.
        num_heads: Attention heads.
        encoder_num_hidden_layers: Blocks of the encoder.
        decoder_num_hidden_layers: Blocks of the decoder. By default as many.
        position_embedding_type: T5's bias by distance, sinusoids, or a trained table.
        src_max_position_embeddings: The longest input, unless positions are `relative`.
        tgt_max_position_embeddings: The longest target, unless positions are `relative`.
        relative_attention_num_buckets: Rows of each stack's table of biases.
        relative_attention_max_distance: Distances from here on share the last row.
        norm_type: The kind of every norm.
        layer_norm_epsilon: Epsilon of every norm.
        use_pre_encoder_decoder_layer_norm: Whether a norm comes before each branch, and not after each sum.
        encoder_nonlinearity: Of the encoder's feed-forward networks.
        decoder_nonlinearity: Of the decoder's. By default the encoder's.
        use_ffn_bias: Whether the feed-forward layers have biases. With `gelu` they have none.
        use_projection_bias_in_attention: Whether queries, keys and values have a bias.
        attention_softmax_fp32: Torch's fused kernels always normalise in fp32.
        dropout_rate: Dropout on embeddings, attention weights and residual branches.
        relu_dropout_rate: Dropout inside the feed-forward networks. By default `dropout_rate`.
        use_dropout_outside_residual_path: Whether dropout follows each stack.
        use_pre_encoder_decoder_dropout: Whether the embeddings pass through dropout twice.
        share_embedding_weights: Whether the head is the decoder's token table.
        share_encoder_decoder_embedding: Whether both stacks have one token table.
        use_transformer_initialization: The original Transformer's weights and scaled attention, in place of T5's.
        initializer_factor: A factor on every random weight.
        mlm_loss_scaling: Divides the summed loss by the samples or by the target tokens. `precomputed_num_masked`
            is `batch_size` with the batch's `loss_weight`, if it has one, in place of `lm_loss_weight`.
        lm_loss_weight: A factor on a loss that is divided by the samples.
        label_smoothing: The share of each label that is spread over all ids, in training.
        compute_eval_metrics: Whether validation gives accuracy and perplexity.
        mup_base_d_model: With `mup_base_d_ff`, it turns muP on: `d_model` of the model that was tuned.
        mup_base_d_ff: `d_ff` of that model.
        mup_base_d_kv: Not supported.
        embeddings_alpha: Under muP, a factor on the embeddings.
        output_logits_alpha: Under muP, a factor on the logits.
        scale_output_logits_by_d: Whether muP divides logits by the growth in width, and not by its square root.
        scale_encoder_qk_dot_by_d: Whether scaled attention divides by `d_kv` itself. By default only under muP.
        scale_decoder_qk_dot_by_d: The same for the decoder.
        encoder_attention_logits_alpha: A factor on the encoder's attention scores.
        decoder_attention_logits_alpha: The same for the decoder.
        decoder_start_token_id: Goes into a Hugging Face export, for generation. Batches bring their own.
        eos_token_id: The same.
        pad_token_id: The same.
    """

    src_vocab_size: int = 32128
    tgt_vocab_size: int | None = None
    extra_ids: int = 0
    d_model: int = 512
    d_kv: int = 64
    d_ff: int = 2048
    num_heads: int = 8
    encoder_num_hidden_layers: int = 6
    decoder_num_hidden_layers: int | None = None
    position_embedding_type: Literal["relative", "fixed", "learned_absolute"] = "relative"
    src_max_position_embeddings: int = 512
    tgt_max_position_embeddings: int = 512
    relative_attention_num_buckets: int = 32
    relative_attention_max_distance: int = 128
    norm_type: str = "rmsnorm"
    layer_norm_epsilon: float = 1e-5
    use_pre_encoder_decoder_layer_norm: bool = True
    encoder_nonlinearity: str = "relu"
    decoder_nonlinearity: str | None = None
    use_ffn_bias: bool = False
    use_projection_bias_in_attention: bool = False
    attention_softmax_fp32: bool = True
    dropout_rate: float = 0.1
    relu_dropout_rate: float | None = None
    use_dropout_outside_residual_path: bool = True
    use_pre_encoder_decoder_dropout: bool = False
    share_embedding_weights: bool = True
    share_encoder_decoder_embedding: bool = True
    use_transformer_initialization: bool = False
    initializer_factor: float = 1.0
    mlm_loss_scaling: Literal["batch_size", "num_masked", "precomputed_num_masked"] = "batch_size"
    lm_loss_weight: float = 1.0
    label_smoothing: float = 0.0
    compute_eval_metrics: bool = True
    mup_base_d_model: float | None = None
    mup_base_d_ff: float | None = None
    mup_base_d_kv: float | None = None
    embeddings_alpha: float = 1.0
    output_logits_alpha: float = 1.0
    scale_output_logits_by_d: bool = False
    scale_encoder_qk_dot_by_d: bool | None = None
    scale_decoder_qk_dot_by_d: bool | None = None
    encoder_attention_logits_alpha: float = 1.0
    decoder_attention_logits_alpha: float = 1.0
    decoder_start_token_id: int | None = 0
    eos_token_id: int | list[int] | None = 1
    pad_token_id: int | None = 0

    def __post_init__(self) -> None:
        values = given(**vars(self))
        sizes = ("_size", "_layers", "_heads", "_position_embeddings", "_buckets", "_distance")
        check_sizes(d_model=self.d_model, d_kv=self.d_kv, d_ff=self.d_ff)
        for key, value in values.items():
            if key.endswith(sizes):
                check_sizes(**{key: value})
            if key.endswith("_layers"):
                check_limit(key, value, _MOST_LAYERS)
            if key.endswith(("_alpha", "_epsilon", "_factor", "_weight")) or key.startswith("mup_"):
                check_positive(**{key: value})
            if key.endswith(("_rate", "_smoothing")):
                check_rates(**{key: value})
            if key.endswith("_nonlinearity"):
                check_choice(key, value, NONLINEARITIES)
        check_choice("norm_type", self.norm_type, NORMS)
        check_choice("position_embedding_type", self.position_embedding_type, ("relative", "fixed", "learned_absolute"))
        check_choice("mlm_loss_scaling", self.mlm_loss_scaling, ("batch_size", "num_masked", "precomputed_num_masked"))
        self._check_together()

    def _check_together(self) -> None:
        if type(self.extra_ids) is not int or self.extra_ids < 0:
            raise ValueError(f"extra_ids must be an integer of at least 0, not {self.extra_ids!r}.")
        if not 4 <= self.relative_attention_num_buckets < 2 * self.relative_attention_max_distance:
            raise ValueError(
                f"relative_attention_num_buckets is {self.relative_attention_num_buckets}. It must be at least 4, "
                f"and below twice the relative_attention_max_distance of {self.relative_attention_max_distance}."
            )
        if (self.mup_base_d_model is None) != (self.mup_base_d_ff is None):
            raise ValueError("muP needs both mup_base_d_model and mup_base_d_ff. Give the other too, or neither.")
        if self.mup_base_d_kv is not None:
            raise ValueError("mup_base_d_kv is not supported. Leave it out, and keep the d_kv of the base model.")
        if self.share_encoder_decoder_embedding and self.encoder.vocab_size != self.decoder.vocab_size:
            raise ValueError(
                f"src_vocab_size is {self.src_vocab_size} and tgt_vocab_size is {self.tgt_vocab_size}, so they cannot "
                "share a table. Set share_encoder_decoder_embedding to false."
            )

    def without_effect(self) -> dict[str, str]:
        """For each key that was changed in vain, where that is so."""
        idle: dict[str, str] = {}
        if not self.mup:
            idle |= dict.fromkeys(
                ("embeddings_alpha", "output_logits_alpha", "scale_output_logits_by_d"), "without muP"
            )
        if not self._scales_attention:
            keys = ("scale_encoder_qk_dot_by_d", "scale_decoder_qk_dot_by_d")
            idle |= dict.fromkeys(keys, "without muP or use_transformer_initialization")
        if self.mlm_loss_scaling == "num_masked":
            idle["lm_loss_weight"] = "with mlm_loss_scaling=num_masked"
        if not self.has_ffn_bias:
            idle["use_ffn_bias"] = "with the nonlinearity gelu"
        return {key: where for key, where in idle.items() if getattr(self, key) not in (getattr(T5Config, key), False)}

    @property
    def encoder(self) -> Side:
        return Side(
            "src",
            self.src_vocab_size + self.extra_ids,
            self.src_max_position_embeddings,
            self.encoder_num_hidden_layers,
            self.encoder_nonlinearity,
            self._attention_scale(self.encoder_attention_logits_alpha, self.scale_encoder_qk_dot_by_d),
        )

    @property
    def decoder(self) -> Side:
        return Side(
            "tgt",
            (self.tgt_vocab_size or self.src_vocab_size) + self.extra_ids,
            self.tgt_max_position_embeddings,
            self.decoder_num_hidden_layers or self.encoder_num_hidden_layers,
            self.decoder_nonlinearity or self.encoder_nonlinearity,
            self._attention_scale(self.decoder_attention_logits_alpha, self.scale_decoder_qk_dot_by_d),
        )

    @property
    def has_ffn_bias(self) -> bool:
        return self.use_ffn_bias and "gelu" not in (self.encoder_nonlinearity, self.decoder_nonlinearity)

    @property
    def mup(self) -> bool:
        return self.mup_base_d_model is not None

    @property
    def growth(self) -> float:
        return self.d_model / (self.mup_base_d_model or self.d_model)

    @property
    def embeddings_scale(self) -> float:
        return self.embeddings_alpha * self.d_model**0.5 if self.mup else 1.0

    @property
    def logits_scale(self) -> float:
        if self.mup:
            return self.output_logits_alpha * self.growth ** (-1.0 if self.scale_output_logits_by_d else -0.5)
        return self.d_model**-0.5 if self.share_embedding_weights else 1.0

    @property
    def _scales_attention(self) -> bool:
        return self.mup or self.use_transformer_initialization

    def _attention_scale(self, alpha: float, by_d: bool | None) -> float:
        # muP divides queries, keys and values by the root of the growth, and multiplies the output by it.
        # The last two cancel, since the output has no bias.
        power = -1.0 if (self.mup if by_d is None else by_d) else -0.5
        return alpha / self.growth * (self.d_kv**power if self._scales_attention else 1.0)
