"""The vision transformer, bare and with a classifier."""

from dataclasses import dataclass, field
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchmetrics import Metric

from lightning_wse._checks import check_choice, check_positive, check_rates, check_sizes, given
from lightning_wse.models._blocks import BlockConfig, encoder_block
from lightning_wse.models._checks import check_indices
from lightning_wse.models._feed_forward import NONLINEARITIES, FeedForwardNetwork
from lightning_wse.models._metrics import AccuracyMetric
from lightning_wse.models._transformer import TransformerEncoder
from lightning_wse.models._vision._patches import PatchEmbedding
from lightning_wse.models._zoo_model import ZooModel


@dataclass(kw_only=True)
class _Config(BlockConfig):
    """The keys of the body. The defaults give ViT-B/16.

    Args:
        image_size: Height and width of an image.
        patch_size: Height and width of a patch.
        num_channels: Channels of an image.
        nonlinearity: Of the feed-forward networks.
        position_embedding_type: `fixed` is sinusoids of a patch's column and row.
        prepend_cls_token: Whether a trained token goes before the patches.
        use_conv_patchified_embedding: Whether a convolution projects the patches, and not a linear layer.
        use_embed_proj_bias: Whether that projection has a bias.
        use_post_embed_layer_norm: Whether a norm follows the embeddings, as in CLIP.
        use_final_layer_norm: Whether a norm follows the last block.
        use_encoder_pooler_layer: Whether the first token's result goes through a further linear layer.
        pooler_nonlinearity: Of that layer. None follows `nonlinearity`.
        embedding_dropout_rate: Dropout on the embeddings.
    """

    norm_first: bool = True
    image_size: int | list[int] = field(default_factory=lambda: [224, 224])
    patch_size: int | list[int] = field(default_factory=lambda: [16, 16])
    num_channels: int = 3
    nonlinearity: str = "gelu"
    position_embedding_type: Literal["learned", "fixed"] | None = "learned"
    prepend_cls_token: bool = True
    use_conv_patchified_embedding: bool = False
    use_embed_proj_bias: bool = True
    use_post_embed_layer_norm: bool = False
    use_final_layer_norm: bool = True
    use_encoder_pooler_layer: bool = False
    pooler_nonlinearity: str | None = None
    embedding_dropout_rate: float = 0.0


@dataclass(kw_only=True)
class ViTConfig(_Config):
    """The keys of an image encoder.

    Args:
        image_layer_idx: The block whose output is the result, without the final norm. -1 is the last.
    """

    attention_dropout_rate: float | None = 0.0
    image_layer_idx: int | None = None


@dataclass(kw_only=True)
class ViTClassifierConfig(_Config):
    """The keys of a classifier.

    Args:
        num_classes: Number of labels.
        use_bias_in_output: Whether the classifier has a bias.
        compute_eval_metrics: Whether validation measures the accuracy.
    """

    attention_dropout_rate: float | None = 0.1
    num_classes: int = 2
    use_bias_in_output: bool = True
    compute_eval_metrics: bool = True


def _dense(config: _Config, name: str, width: int, nonlinearity: str | None, bias: bool) -> nn.ModuleDict:
    """Nested as Model Zoo's parameter names have it."""
    fill = config.default_initializer
    layer = FeedForwardNetwork(config.hidden_size, [width], [nonlinearity], None, bias, kernel_initializer=fill)
    return nn.ModuleDict({name: layer})


class _Encoder(nn.Module):
    def __init__(self, config: _Config) -> None:
        super().__init__()
        self.transformer_encoder = TransformerEncoder(
            lambda _: encoder_block(config, config.nonlinearity, config.default_initializer),
            config.num_hidden_layers,
            nn.LayerNorm(config.hidden_size, config.layer_norm_epsilon) if config.use_final_layer_norm else None,
        )
        self.pooler = None
        if config.use_encoder_pooler_layer:
            nonlinearity = config.pooler_nonlinearity or config.nonlinearity
            self.pooler = _dense(config, "pooler", config.hidden_size, nonlinearity, config.use_ffn_bias)


class ViTModel(nn.Module):
    """Maps images, `[batch, channels, height, width]`, to features, `[batch, tokens, hidden_size]`."""

    def __init__(self, **keys: Any) -> None:
        super().__init__()
        self.config = config = ViTConfig(**keys)
        check_sizes(num_hidden_layers=config.num_hidden_layers, filter_size=config.filter_size)
        check_positive(initializer_range=config.initializer_range, layer_norm_epsilon=config.layer_norm_epsilon)
        check_rates(**given(dropout_rate=config.dropout_rate, attention_dropout_rate=config.attention_dropout_rate))
        check_choice("nonlinearity", config.nonlinearity, NONLINEARITIES)
        check_choice("pooler_nonlinearity", config.pooler_nonlinearity, [*NONLINEARITIES, None])
        self.embedding_layer = PatchEmbedding(
            config.image_size,
            config.patch_size,
            config.num_channels,
            config.hidden_size,
            position_embedding_type=config.position_embedding_type,
            prepend_cls_token=config.prepend_cls_token,
            use_conv_patchified_embedding=config.use_conv_patchified_embedding,
            use_embed_proj_bias=config.use_embed_proj_bias,
            use_post_embed_layer_norm=config.use_post_embed_layer_norm,
            layer_norm_epsilon=config.layer_norm_epsilon,
            embedding_dropout_rate=config.embedding_dropout_rate,
            initializer=config.default_initializer,
        )
        self.encoder = _Encoder(config)

    def forward(self, images: Tensor, layer: int | None = None) -> Tensor:
        """With a ``layer``, or else an `image_layer_idx`, that block's output. It counts modulo the depth."""
        x, stack = self.embedding_layer(images), self.encoder.transformer_encoder
        layer = self.config.image_layer_idx if layer is None else layer
        if layer is None:
            return stack(x)
        for block in stack.layers[: layer % len(stack.layers) + 1]:
            x = block(x)
        return x

    def pool(self, features: Tensor) -> Tensor:
        """One vector for each image, from its first token."""
        return features[:, 0] if self.encoder.pooler is None else self.encoder.pooler["pooler"](features[:, 0])


class ViTForClassification(ZooModel):
    """A vision transformer. Called with a pair of images and labels, it returns the mean cross-entropy.

    A label is the number of a class, or a probability for each class.
    """

    def __init__(self, **keys: Any) -> None:
        super().__init__(ViTClassifierConfig(**keys))
        config = self.config
        check_sizes(num_classes=config.num_classes)
        body = ViTModel(**{name: getattr(config, name) for name in _Config.__dataclass_fields__})
        head = _dense(config, "classifier", config.num_classes, None, config.use_bias_in_output)
        vars(head)["_stays_trainable"] = True
        self.model: Any = nn.ModuleDict({"vit_model": body, "classifier": head})

    def logits(self, images: Tensor) -> Tensor:
        """`[batch, num_classes]`."""
        body = self.model.vit_model
        return self.model.classifier.classifier(body.pool(body(images)))

    def forward(self, batch: Any) -> Tensor:
        if not isinstance(batch, list | tuple) or [isinstance(each, Tensor) for each in batch] != [True, True]:
            raise ValueError(
                f"A batch must be a pair of tensors, the images and their labels; found a {type(batch).__name__}. "
                "Use this model's data processor."
            )
        (images, labels), classes = batch, self.config.num_classes
        is_soft = labels.is_floating_point()
        if labels.shape != (shape := (len(images), classes) if is_soft else (len(images),)):
            raise ValueError(f"Labels in {labels.dtype} must have the shape {list(shape)}, not {list(labels.shape)}.")
        if not is_soft:
            check_indices("labels", labels := labels.long(), "num_classes", classes)
        logits = self.logits(images)
        best = labels.argmax(-1) if is_soft else labels
        self._update("eval/accuracy_cls", logits.argmax(-1), best, torch.ones_like(best))
        return F.cross_entropy(logits.to(torch.promote_types(logits.dtype, torch.float32)), labels)

    def _new_metrics(self) -> dict[str, Metric]:
        return {"eval/accuracy_cls": AccuracyMetric()} if self.config.compute_eval_metrics else {}

    @classmethod
    def _from_file(cls, keys: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
        is_idle = keys.get("pooler_nonlinearity") and not keys.get("use_encoder_pooler_layer")
        return keys, ["pooler_nonlinearity"] if is_idle else []
