"""Keeps a decoder's logits from drifting."""

from torch.nn import Module

from lightning_wse.callbacks._base import Callback
from lightning_wse.models._decoder import Decoder
from lightning_wse.models._transformers_decoder import TransformersDecoder
from lightning_wse.optim._checks import check_number


class ZLoss(Callback):
    """In training, adds `weight * logsumexp(logits) ** 2` to each token's loss, in the decoders of this package.

    Args:
        weight: The factor, commonly 1e-4.
    """

    def __init__(self, weight: float) -> None:
        check_number("weight", weight)
        self.weight = weight

    def _prepare_model(self, model: Module) -> None:
        decoders = [each for each in model.modules() if isinstance(each, (Decoder, TransformersDecoder))]
        if not decoders:
            raise ValueError(
                f"z_loss_weight: a {type(model).__name__} holds no decoder of lightning_wse.models, so its logits are "
                "out of reach. Add the penalty in its own loss, and leave the option out."
            )
        for decoder in decoders:
            decoder._z_loss_weight = self.weight
