"""The keys that every encoder of text takes, with Model Zoo 2.4's names and defaults."""

import dataclasses
from dataclasses import dataclass
from typing import Literal

from lightning_wse._checks import check_choice, check_positive, given
from lightning_wse.models._blocks import BlockConfig
from lightning_wse.models._config import DecoderConfig
from lightning_wse.models._feed_forward import NONLINEARITIES
from lightning_wse.models._resolution import resolve


@dataclass(kw_only=True)
class EncoderConfig(BlockConfig):
    """The body of BERT and of its relatives.

    Args:
        vocab_size: Number of token ids.
        max_position_embeddings: Longest sequence that learned, fixed or rotary positions accept.
        num_segments: Rows of the table for `token_type_ids`; 0 leaves it out. By default 2, where pairs are read.
        pad_token_id: The id of padding.
        mask_padding_in_positional_embed: Whether learned positions start after `pad_token_id`, which is the position
            of padding, as in RoBERTa.
        position_embedding_type: How positions are encoded, if at all.
        rotary_dim: Channels of each head that rotary positions turn. By default a quarter of the head.
        rope_theta: Base of the rotary frequencies.
        rope_frequency_factors: One for each of them. Published ESM-2 models need these, since theirs are rounded.
        pos_scaling_factor: By how much rotary or ALiBi positions are stretched.
        pos_scaling_type: How rotary positions are stretched.
        pos_scaling_extra_args: The options of that type.
        alibi_trainable_slopes: Whether ALiBi's slopes start at random and are trained.
        num_relative_attention_buckets: Buckets of distances, for relative positions.
        embeddings_scale: Factor on the embeddings, before their norm.
        embedding_layer_norm: Whether a norm follows the embeddings.
        embedding_dropout_rate: Dropout on the embeddings. None follows `dropout_rate`.
        use_final_layer_norm: Whether a norm follows the last block.
        encoder_nonlinearity: The feed-forward activation, such as `gelu` or the gated `swiglu`.
        pooler_nonlinearity: That of the layer on the first token, in a model that has one. By default the encoder's.
        attention_module: `multiquery_attention` shares key and value heads among query heads.
        extra_attention_params: `num_kv_groups`, the key and value heads of `multiquery_attention` (default 1).
        scale_qk_dot_by_d: Whether the scores are divided by the head size itself. None does so under muP.
        attention_logits_alpha: A further factor on the attention scores.
        scale_qk_dot_by_layer_idx: Whether the scores are also divided by the block's number, from 1.
        attention_logit_softcapping: Bounds the attention scores by `c * tanh(score / c)`.
        mup_base_hidden_size: The `hidden_size` at which hyperparameters were tuned. Turns muP on.
        mup_base_filter_size: The `filter_size` at which they were tuned.
        output_logits_alpha: Factor on the logits, under muP.
        scale_output_logits_by_d: Whether muP divides the logits by the growth in width, and not by its square root.
    """

    vocab_size: int = 50257
    max_position_embeddings: int
    num_segments: int | None = None
    pad_token_id: int = 0
    mask_padding_in_positional_embed: bool = False
    position_embedding_type: Literal["learned", "fixed", "rotary", "alibi", "relative"] | None = "learned"
    rotary_dim: int | None = None
    rope_theta: float = 10000.0
    rope_frequency_factors: list[float] | None = None
    pos_scaling_factor: float = 1.0
    pos_scaling_type: str = "linear"
    pos_scaling_extra_args: dict[str, int | float | list[float] | None] | None = None
    alibi_trainable_slopes: bool = False
    num_relative_attention_buckets: int = 32
    embeddings_scale: float = 1.0
    embedding_layer_norm: bool = True
    embedding_dropout_rate: float | None = None
    use_final_layer_norm: bool = False
    encoder_nonlinearity: str = "gelu"
    pooler_nonlinearity: str | None = None
    attention_module: Literal["aiayn_attention", "multiquery_attention"] = "aiayn_attention"
    extra_attention_params: dict[str, int] | None = None
    scale_qk_dot_by_d: bool | None = None
    attention_logits_alpha: float = 1.0
    scale_qk_dot_by_layer_idx: bool = False
    attention_logit_softcapping: float | None = None
    mup_base_hidden_size: float | None = None
    mup_base_filter_size: float | None = None
    output_logits_alpha: float | None = 1.0
    scale_output_logits_by_d: bool = True

    @property
    def segments(self) -> int:
        return 2 if self.num_segments is None else self.num_segments

    @property
    def first_position(self) -> int:
        return self.pad_token_id + 1 if self.mask_padding_in_positional_embed else 0

    @property
    def pooler_activation(self) -> str:
        return self.pooler_nonlinearity or self.encoder_nonlinearity

    @property
    def dropped_token(self) -> int | None:
        """The id whose embedding is replaced by zeros."""
        return None

    def resolved(self) -> DecoderConfig:
        """Checks the keys. Most mean what they do in a decoder, whose checks and derived values therefore serve."""
        activations = given(
            encoder_nonlinearity=self.encoder_nonlinearity, pooler_nonlinearity=self.pooler_nonlinearity
        )
        for name, activation in activations.items():
            check_choice(name, activation, NONLINEARITIES)
        common = {each.name for each in dataclasses.fields(EncoderConfig)} & DecoderConfig.__dataclass_fields__.keys()
        resolved = resolve(DecoderConfig(**{name: getattr(self, name) for name in common}))
        if self.segments < 0:
            raise ValueError(f"num_segments must be at least 0, not {self.num_segments}.")
        for name, token in given(pad_token_id=self.pad_token_id, mask_token_id=self.dropped_token).items():
            if token not in range(self.vocab_size):
                raise ValueError(f"{name} is {token!r}; give an id from 0 to {self.vocab_size - 1}.")
        if self.mask_padding_in_positional_embed and self.position_embedding_type != "learned":
            raise ValueError("mask_padding_in_positional_embed needs position_embedding_type='learned'.")
        if (factors := self.rope_frequency_factors) is not None:
            if self.position_embedding_type != "rotary" or self.pos_scaling_type != "linear":
                raise ValueError("rope_frequency_factors needs rotary positions with pos_scaling_type='linear'.")
            if 2 * len(factors) != resolved.rotary_dim:
                raise ValueError(
                    f"rope_frequency_factors needs a number for each two of {resolved.rotary_dim} channels."
                )
            check_positive(**{f"rope_frequency_factors[{index}]": each for index, each in enumerate(factors)})
        return resolved
