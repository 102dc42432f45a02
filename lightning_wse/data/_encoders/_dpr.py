"""Questions with their contexts, in HDF5 files."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lightning_wse._checks import check_counts
from lightning_wse.data._base import DataProcessor, Samples
from lightning_wse.data._encoders._batches import INPUTS, Sample, example, longest, taken_from
from lightning_wse.data._encoders._paired import CHECKED_FIRST, PairedSource, described
from lightning_wse.data._files import PARAMS, read_params, scan
from lightning_wse.data._settings import Folders, sources_of

_DATASETS = ("data_0", "data_1")
_SIDES = ("questions", "ctx")


class DPRHDF5DataProcessor(DataProcessor):
    """Batches of `input_ids`, `attention_mask` and `token_type_ids`, after `questions_` and after `ctx_`.

    A question's first context is the right one. `labels` gives its place among all the contexts of the batch.

    Args:
        data_dir: A folder, or several. Every `*.h5` directly inside is read, with `data_0` of `[samples, 3, length]`
            and `data_1` of `[samples, 3, contexts, length]`. The folder's `data_params.json` may name the three rows.
        vocab_size: If given, a token id outside it is an error. A Model Zoo file's model decides it.
    """

    def __init__(self, *, data_dir: Folders, vocab_size: int | None = None, **keys: Any) -> None:
        super().__init__(**keys)
        check_counts(1, vocab_size=vocab_size)
        [self._source], self._vocab_size = sources_of(data_dir, None, None), vocab_size

    @classmethod
    def _implied_by(cls, name: str, model: Mapping[str, Any]) -> dict[str, Any]:
        towers = [model[key] for key in ("encoder", "q_encoder", "ctx_encoder") if isinstance(model.get(key), Mapping)]
        sizes = [taken_from(tower, {"vocab_size": int}) for tower in towers]
        return max(sizes, key=lambda each: each["vocab_size"]) if sizes and all(sizes) else {}

    def open(self) -> Samples:
        folders = self._source.folders
        files = scan(folders, True, "data_dir", (len(INPUTS),), _DATASETS[0])
        if len(INPUTS) not in (shape := described(files[0].path, _DATASETS[1]).shape)[1:-1] or len(shape) > 4:
            raise ValueError(
                f"'data_1' in {files[0].path} has the shape {list(shape)}. It must be [samples, 3, contexts, length]."
            )
        rows, *others = ([_row_order(folder, name) for name in _DATASETS] for folder in folders)
        if any(each != rows for each in others):
            raise ValueError(f"data_dir: the folders' {PARAMS} name the rows in different orders. Keep one kind.")
        samples = _Questions(PairedSource(files, self._source.subset, None, _DATASETS), rows, self._vocab_size)
        for index in range(len(samples))[:CHECKED_FIRST]:
            samples.read(index)
        return samples

    def _example(self, model: Any) -> Any:
        """With one negative context for each question, as DPR was trained."""
        if not hasattr(config := getattr(model, "config", None), "towers"):
            return None
        asked, offered = (longest(each) or 0 for each in config.towers())  # type: ignore[union-attr]
        contexts = {f"ctx_{name}": (2, offered) for name in INPUTS}
        return example(asked, [f"questions_{name}" for name in INPUTS], **contexts, labels=())


def _row_order(folder: Path, dataset: str) -> list[int]:
    names = read_params(folder).get(key := f"{dataset}_features", list(INPUTS))
    plain = (
        [str(each).removeprefix("questions_").removeprefix("ctx_") for each in names] if isinstance(names, list) else []
    )
    if sorted(plain) != sorted(INPUTS):
        raise ValueError(
            f"{key} in {folder / PARAMS} is {names!s:.200}, but the rows must be {', '.join(INPUTS)}, in any order."
        )
    return [plain.index(name) for name in INPUTS]


class _Questions(Samples):
    def __init__(self, source: PairedSource, rows: list[list[int]], vocab_size: int | None) -> None:
        self._source, self._rows, self._limits = source, rows, (vocab_size, 2, None)

    def __len__(self) -> int:
        return len(self._source)

    def sample(self, index: int, rng: np.random.Generator) -> Sample:
        return self.read(index)

    def read(self, index: int) -> Sample:
        record = self._source.sample(index)
        # The contexts may also come before the rows, where the shape tells the two apart.
        contexts = np.moveaxis(record.second, record.second.shape.index(len(INPUTS)), 0)
        contexts = contexts.reshape(len(INPUTS), -1, contexts.shape[-1])
        return {
            f"{side}_{name}": record.checked(f"{side}_{name}", values[row], below)
            for side, values, rows in zip(_SIDES, (record.first, contexts), self._rows, strict=True)
            for name, row, below in zip(INPUTS, rows, self._limits, strict=True)
        }

    def collate(self, samples: Sequence[Any]) -> Any:
        batch = super().collate(samples)
        return batch | {"labels": torch.arange(len(samples), device="cpu") * batch["ctx_input_ids"].shape[1]}

    def fingerprint(self) -> str:
        return f"{self._source.survey():08x}"
