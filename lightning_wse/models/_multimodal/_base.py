"""A decoder that reads the features of images in the place of some tokens."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from lightning_wse.models._decoder import Decoder
from lightning_wse.models._keys import keys_of
from lightning_wse.models._loss import NUM_TOKENS
from lightning_wse.models._nested import OF_THE_LOSS, decoder_model, without_idle
from lightning_wse.models._parametrization import lr_adjustment_groups
from lightning_wse.models._zoo_model import ZooModel, entries

Insert = Callable[[Tensor], Tensor]


@dataclass(kw_only=True)
class MultimodalConfig:
    """The keys that both models have.

    Args:
        text_model: A decoder's `name` and keys, or `pretrained` and `overrides` as for `PretrainedModel`.
        freeze: Regular expressions. A module or parameter in whose name one is found is not trained.
        loss_scaling: Whether the summed loss is divided by the sum of the mask or by the batch size.
        loss_weight: Factor on the loss, with `loss_scaling="batch_size"`.
    """

    text_model: dict[str, Any]
    freeze: list[str] | str | None = None
    loss_scaling: Literal["num_tokens", "batch_size"] = "num_tokens"
    loss_weight: float = 1.0


class MultimodalModel(ZooModel):
    """A subclass sets `model`, which holds `text_model`, and defines `_insertion`."""

    model: nn.ModuleDict

    def _new_decoder(self) -> Decoder:
        config = self.config
        if isinstance(config.text_model, Mapping) and config.text_model.get("implementation", "native") != "native":
            raise ValueError("text_model.implementation: only the native decoder takes images. Leave the key out.")
        loss = {"loss_scaling": config.loss_scaling, "loss_weight": config.loss_weight}
        decoder = decoder_model(config.text_model, "text_model", **loss).model
        assert isinstance(decoder, Decoder)
        return decoder

    @property
    def _decoder(self) -> Decoder:
        decoder = self.model["text_model"]
        assert isinstance(decoder, Decoder)
        return decoder

    def _complete(self, width: int, projector: str, **parts: nn.Module | None) -> None:
        self.model = nn.ModuleDict({name: part for name, part in parts.items() if part is not None})
        if width != (wanted := self._decoder.config.hidden_size):
            raise ValueError(
                f"The image features have the width {width}, and text_model has the hidden_size {wanted}. "
                f"Give a {projector} whose layers_units end in {wanted}."
            )
        _freeze(self.model, self.config.freeze)

    def _insertion(self, batch: Mapping[str, Tensor]) -> Insert:
        """What puts the batch's images among its embedded tokens."""
        raise NotImplementedError

    def forward(self, batch: Mapping[str, Tensor], *, num_tokens: Tensor | None = None) -> Tensor:
        """The loss of a batch.

        Args:
            batch: `text_input_ids`, `loss_mask`, `labels` (already shifted), `key_padding_mask` (1 hides a token from
                attention; optional) and the images.
            num_tokens: Replaces the sum of the mask as the divisor, under `loss_scaling="num_tokens"`.
        """
        ids, mask, labels = entries(batch, "text_input_ids", "loss_mask", "labels")
        tokens = {"input_ids": ids, "attention_mask": mask, "labels": labels}
        if (span := _span(batch, mask)) is not None:
            tokens["attention_span"] = span
        return self._decoder(tokens, num_tokens=batch.get(NUM_TOKENS, num_tokens), _insert=self._insertion(batch))

    def logits(self, batch: Mapping[str, Tensor]) -> Tensor:
        """Next-token scores, `[batch, sequence, vocab_size]`. The batch needs no labels and no loss mask."""
        [ids], decoder = entries(batch, "text_input_ids"), self._decoder
        return decoder._head(
            decoder._states(ids, _span(batch, torch.ones_like(ids)), None, None, self._insertion(batch))
        )

    def lr_adjustment_groups(self) -> dict[str, tuple[list[str], float]]:
        """The decoder's: for each group, globs on parameter names and a factor on the learning rate."""
        return lr_adjustment_groups(self._decoder.config)

    def _count_of(self, batch: Any) -> Tensor | None:
        return entries(batch, "loss_mask")[0].sum() if self.config.loss_scaling == "num_tokens" else None

    def _keys(self) -> dict[str, Any]:
        """Complete, so that no pretrained model is needed again."""
        text = {key: value for key, value in keys_of(self._decoder.config).items() if key not in OF_THE_LOSS}
        name = "gptj" if text.pop("parallel_blocks", False) else "llama"
        return super()._keys() | {"text_model": {"name": name, **text}}

    @classmethod
    def _from_file(cls, keys: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
        keys, idle = without_idle(keys, "", ("compute_eval_metrics",))
        text, more = without_idle(keys.get("text_model"), "text_model", OF_THE_LOSS)
        return (keys if text is None else keys | {"text_model": text}), [each.lstrip(".") for each in idle] + more


def _span(batch: Mapping[str, Tensor], scored: Tensor) -> Tensor | None:
    """Padding as the decoder's `attention_span`: how many later tokens see each one, and -1 if not even itself.

    None if no scored token comes after any padding, which leaves attention plainly causal and so faster.
    """
    if "key_padding_mask" not in batch:
        return None
    padding = entries(batch, "key_padding_mask")[0] != 0
    if padding.shape != scored.shape:
        raise ValueError(f"key_padding_mask has the shape {list(padding.shape)}, and the text {list(scored.shape)}.")
    if padding.is_meta or not (padding.cumsum(-1) * scored).any():
        return None
    return torch.where(padding, -1, padding.shape[-1])


def _freeze(model: nn.Module, patterns: list[str] | str | None) -> None:
    parameters = dict(model.named_parameters(remove_duplicate=False))
    modules = dict(model.named_modules(remove_duplicate=False))
    for pattern in [patterns] if isinstance(patterns, str) else patterns or ():
        try:
            search = re.compile(pattern).search
        except (re.error, TypeError) as error:
            raise ValueError(
                f"freeze: {pattern!r} is not a regular expression ({error}). Write .* for any text."
            ) from None
        found: list[Tensor | nn.Module] = [each for name, each in parameters.items() if search(name)]
        # An empty match, as of `^(?!spared)`, would take in the modules around what it spares.
        found += [each for name, each in modules.items() if (match := search(name)) and match[0]]
        if not found:
            first, *_, last = parameters
            raise ValueError(f"freeze: {pattern!r} matches nothing. The names are like {first!r} and {last!r}.")
        for each in found:
            each.requires_grad_(False)
