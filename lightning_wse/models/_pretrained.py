"""The modules that start from a Hugging Face model."""

from collections.abc import Callable, Iterable
from typing import Any, Literal

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from lightning_wse.models._language_model import LanguageModel
from lightning_wse.models._loading import load_pretrained
from lightning_wse.models._zoo_models import DecoderModel


class PretrainedLanguageModel(LanguageModel):
    """A `LanguageModel` with the config and the weights of a Hugging Face model.

    Args:
        pretrained: A name on the hub, or a folder.
        implementation: `native` runs our decoder, and `transformers` any `AutoModelForCausalLM`.
        overrides: Changes to the config, in the keys of that implementation.
        optimizer: Makes the optimizer from the parameters.
        lr_scheduler: Makes a scheduler from the optimizer. It advances after every optimizer step.
    """

    def __init__(
        self,
        *,
        pretrained: str,
        implementation: Literal["native", "transformers"] = "native",
        overrides: dict[str, Any] | None = None,
        optimizer: Callable[[Iterable], Optimizer] = torch.optim.AdamW,
        lr_scheduler: Callable[[Optimizer], LRScheduler] | None = None,
    ) -> None:
        super(LanguageModel, self).__init__()
        pretrained = str(pretrained)  # A path among the hyperparameters would be pickled.
        self.save_hyperparameters(ignore=["optimizer", "lr_scheduler"])
        self.model = load_pretrained(pretrained, implementation, overrides)
        self._train_with(optimizer, lr_scheduler)


class PretrainedModel(DecoderModel):
    """The same for `lightning_wse.Trainer` and Model Zoo files. Called with a batch, it returns the loss.

    Args:
        pretrained: A name on the hub, or a folder.
        implementation: `native` runs our decoder, and `transformers` any `AutoModelForCausalLM`.
        overrides: Changes to the config, in the keys of that implementation.
    """

    def __init__(
        self,
        *,
        pretrained: str,
        implementation: Literal["native", "transformers"] = "native",
        overrides: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(load_pretrained(pretrained, implementation, overrides))
