"""A user's token generator."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from lightning_wse._attempt import attempt
from lightning_wse._schema import imported
from lightning_wse.data._preprocess._config import Config
from lightning_wse.data._preprocess._errors import BadRecord, Unusable
from lightning_wse.data._preprocess._mode import Example, Mode, Row
from lightning_wse.data._preprocess._tokenizer import Tokenizer

_CONTRACT = "the token generator must return {dataset: integer samples}, with as many samples in each dataset"


class Custom(Mode):
    """`Class(params, tokenizer, eos_id, pad_id).encode(turns)` gives `{"data": samples}`, alone or with counts."""

    takes_ids, needs_eos = True, False

    def __init__(self, config: Config, tokenizer: Tokenizer) -> None:
        super().__init__(config, tokenizer)
        kind = imported(str(config.setup.token_generator), "setup.token_generator")
        params = config.given | {"processing": vars(config.processing)}
        self.generator = attempt("setup.token_generator", kind, params, tokenizer.inner, tokenizer.eos, tokenizer.pad)
        names = getattr(self.generator, "features", None)
        self.features = {"features": list(names)} if names else {}

    def encode(self, example: Example) -> list[Any]:
        result = self.generator.encode(example.returned)
        made = result[0] if isinstance(result, tuple) else result
        if made and not isinstance(made, Mapping):
            raise BadRecord(f"{_CONTRACT}, and returned {made!r:.80}.")
        arrays = {str(name): np.asarray(samples) for name, samples in (made or {}).items()}
        if not any(array.size for array in arrays.values()):
            raise Unusable("the token generator gave no sample")
        fits = all(array.ndim > 1 and (array.astype(np.int32) == array).all() for array in arrays.values())
        if not fits or len({len(array) for array in arrays.values()}) > 1:
            found = {name: (str(array.dtype), array.shape) for name, array in arrays.items()}
            raise BadRecord(f"{_CONTRACT}, and returned {found}.")
        return [dict(zip(arrays, each, strict=True)) for each in zip(*arrays.values(), strict=True)]

    def rows(self, items: list[Any], rng: np.random.Generator) -> Iterator[Row]:
        return iter(items)
