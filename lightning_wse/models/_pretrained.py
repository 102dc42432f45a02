"""The modules that start from a Hugging Face model."""

import functools
import inspect
import os
from collections.abc import Callable, Mapping
from typing import Any, Literal

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from lightning_wse.models import _exchange
from lightning_wse.models._family_keys import Keys, overridden
from lightning_wse.models._hf import _hub
from lightning_wse.models._language_model import LanguageModel, OptimizerChoice
from lightning_wse.models._loading import load_pretrained
from lightning_wse.models._zoo_models import DecoderModel

_ARGUMENTS = {"pretrained", "implementation", "overrides", "architecture"}


class PretrainedLanguageModel(LanguageModel):
    """A `LanguageModel` with the config and the weights of a Hugging Face model.

    Args:
        pretrained: A name on the hub, or a folder.
        implementation: `native` runs our decoder, and `transformers` any `AutoModelForCausalLM`.
        overrides: Changes to the config, in the keys of that implementation.
        optimizer: Makes the optimizer from the parameters. By default torch's AdamW.
        lr_scheduler: Makes a scheduler from the optimizer. It advances after every optimizer step.
    """

    def __init__(
        self,
        *,
        pretrained: str,
        implementation: Literal["native", "transformers"] = "native",
        overrides: dict[str, Any] | None = None,
        optimizer: OptimizerChoice = None,
        lr_scheduler: Callable[[Optimizer], LRScheduler] | None = None,
    ) -> None:
        super(LanguageModel, self).__init__()
        pretrained = str(pretrained)  # A path among the hyperparameters would be pickled.
        self.save_hyperparameters(ignore=["optimizer", "lr_scheduler"])
        self.model = load_pretrained(pretrained, implementation, overrides)
        self._train_with(optimizer, lr_scheduler)


class _ByFamily(type):
    """A model of another family is built as its own class, so that it has that class's methods and weights' names."""

    def __call__(cls, *args: Any, **keys: Any) -> Any:
        if cls is PretrainedModel and not args and (family := family_of(keys)):
            return _exchange.load_family(keys["pretrained"], family[0], keys.get("overrides") or {})
        return super().__call__(*args, **keys)

    @property
    def __signature__(cls) -> inspect.Signature:
        """The constructor's, which `__call__` would hide."""
        return inspect.signature(functools.partial(cls.__init__, None))  # type: ignore[misc]


def family_of(keys: Mapping[str, Any]) -> tuple[str, Keys] | None:
    """The name and keys of what `PretrainedModel` builds. None for a decoder, and for arguments that it will refuse."""
    pretrained, overrides = keys.get("pretrained"), keys.get("overrides")
    is_sound = isinstance(pretrained, str | os.PathLike) and isinstance(overrides, Mapping | None)
    if not is_sound or keys.keys() - _ARGUMENTS or keys.get("implementation", "native") != "native":
        return None
    found = _exchange.read(_hub.read_origin(str(pretrained)).config, keys.get("architecture"))
    return found and (found[0], overridden(found[1], overrides or {}))


class PretrainedModel(DecoderModel, metaclass=_ByFamily):
    """The same for `lightning_wse.Trainer` and Model Zoo files. Called with a batch, it returns the loss.

    From a BERT, RoBERTa, ESM-2, DPR, T5, ViT or LLaVA model, the result is an instance of that family's class.

    Args:
        pretrained: A name on the hub, or a folder.
        implementation: `native` runs our decoder, and `transformers` any `AutoModelForCausalLM`.
        overrides: Changes to the config, in the keys of that implementation.
        architecture: Another head for an encoder, by the name of its model, such as `bert/classifier`.
    """

    def __init__(
        self,
        *,
        pretrained: str,
        implementation: Literal["native", "transformers"] = "native",
        overrides: dict[str, Any] | None = None,
        architecture: str | None = None,
    ) -> None:
        if architecture is not None:
            raise ValueError("architecture: only the native encoders have a choice of heads. Leave it out.")
        super().__init__(load_pretrained(pretrained, implementation, overrides))
