"""What scoring and generation need of a language model."""

from collections.abc import Callable
from typing import Any, Protocol

from torch import Tensor, nn

from lightning_wse.models._decoder import Decoder

# From the next token's logits, for the rows with these numbers, to their tokens.
Choose = Callable[[Tensor, list[int]], Tensor]
# From a row's number and its tokens so far, to whether it has ended.
Ended = Callable[[int, list[int]], bool]


class Subject(Protocol):
    model: Any
    vocab_size: int
    max_length: int | None
    # Where the model came from, and so where its tokenizer is.
    source: str | None
    # The tokens with which its generation config ends a text.
    ends: list[int]
    # In float32: what one token takes inside a block, and in the cache of all blocks.
    token_bytes: int
    cache_bytes: int

    def shares_up_to(self, device: Any) -> float:
        """The longest sequence for which `states` takes positions and a mask."""

    def states(self, ids: Tensor, positions: Tensor | None, visible: Tensor | None) -> Tensor:
        """What `logits` takes, for each token. ``visible`` is `[batch, queries, keys]`; without it, rows are causal."""

    def logits(self, states: Tensor) -> Tensor: ...

    def generate(self, ids: Tensor, real: Tensor, most: int, choose: Choose, ended: Ended) -> list[list[int]]:
        """The new tokens of each row. The rows are padded on the left, where ``real`` is false."""


def as_list(ids: int | list[int] | None) -> list[int]:
    return [] if ids is None else ids if isinstance(ids, list) else [ids]


def find(root: nn.Module, where: str | nn.Module | None, is_sharded: bool) -> Subject:
    from lightning_wse.evals._native import Native
    from lightning_wse.evals._transformers import Transformers

    if isinstance(where, str):
        try:
            root = root.get_submodule(where)
        except AttributeError as error:
            raise ValueError(f"model: there is no module at {where!r}: {error}.") from None
    if isinstance(where, nn.Module) and not any(each is where for each in root.modules()):
        raise ValueError("model: it must be a part of the module that is being trained.")
    found = _outermost(where if isinstance(where, nn.Module) else root, "")
    if len({id(each) for each in found.values()}) != 1:
        advice = f"it has {' and '.join(found)}. Name one with `model`" if found else "it has neither"
        raise ValueError(
            f"model: a {type(root).__name__} must hold one decoder of lightning_wse.models or one of transformers' "
            f"causal language models, and {advice}."
        )
    model = next(iter(found.values()))
    return Native(model) if isinstance(model, Decoder) else Transformers(model, is_sharded)


def _outermost(module: nn.Module, path: str) -> dict[str, nn.Module]:
    if getattr(getattr(module, "active_peft_config", None), "is_prompt_learning", False):
        raise ValueError("model: peft's prompt and prefix tuning act outside the model, which is all that is scored.")
    # By name, so that transformers is not imported for a model that does not use it.
    generates = any(each.__name__ == "GenerationMixin" for each in type(module).__mro__)
    if isinstance(module, Decoder) or (generates and not module.config.is_encoder_decoder):  # type: ignore[union-attr]
        return {path: module}
    children = (_outermost(child, f"{path}.{name}".lstrip(".")) for name, child in module.named_children())
    return {name: each for found in children for name, each in found.items()}
