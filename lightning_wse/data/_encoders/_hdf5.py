"""Masked tokens in HDF5 files, as `preprocess` writes them with `training_objective: mlm`."""

from collections.abc import Mapping
from typing import Any, cast

import numpy as np

from lightning_wse._checks import check_switches
from lightning_wse.data._dataset import Mixture
from lightning_wse.data._encoders._batches import INPUTS, Sample, longest, masked_example, taken_from
from lightning_wse.data._encoders._paired import CHECKED_FIRST, PairedSource, Record
from lightning_wse.data._files import TokenFile, check_alike, read_params
from lightning_wse.data._order import PADDING
from lightning_wse.data._rows import Rows, RowsProcessor
from lightning_wse.data._source import Source
from lightning_wse.models._loss import NO_LABEL

_PACKING = ("attention_span", "position_ids")


class BertHDF5DataProcessor(RowsProcessor):
    """Batches of `input_ids`, `attention_mask`, `labels` and `masked_lm_mask`, for BERT without pairs and for ESM-2.

    They also hold `masked_lm_positions` if the files do. If not, there is a label for every token.

    Args:
        use_vsl: Whether batches also hold `attention_span` and `position_ids`, which keep packed documents apart.
        pad_last: Whether a short batch is filled up with samples that have no masked token.
        vocab_size: If given, a token id or a label outside it is an error. A Model Zoo file's model decides it.
    """

    _row_counts = (2, 4)

    def __init__(
        self, *, use_vsl: bool = False, pad_last: bool = False, vocab_size: int | None = None, **keys: Any
    ) -> None:
        super().__init__(**keys)
        check_switches(use_vsl=use_vsl, pad_last=pad_last)
        self._limit_ids(vocab_size)
        self._inputs, self._pad_last = (*INPUTS[:2], *_PACKING * use_vsl), pad_last

    @classmethod
    def _implied_by(cls, name: str, model: Mapping[str, Any]) -> dict[str, Any]:
        return taken_from(model, {"vocab_size": int})

    def open(self) -> Rows:
        samples = _Masked(mixture := self._mixture(), self._inputs, self._vocab_size)
        check_alike([cast(PairedSource, source).second_file for source in mixture.sources])
        for index in range(len(samples))[:CHECKED_FIRST]:
            samples.read(index)
        return samples

    def _source(self, files: list[TokenFile], *arguments: Any) -> Source:
        (path, (_, rows, length)), (subset, wanted_length, _) = files[0], arguments
        if rows < len(self._inputs):
            raise ValueError(f"use_vsl needs four rows, and {path} has {rows}. Turn it off, or prepare packed data.")
        source = _MaskedSource(files, subset, wanted_length, ("data", "labels"))
        shape = source.second_file.shape[1:]
        if shape not in ((length,), (1, length)) and shape[:-1] != (3,):
            raise ValueError(
                f"A sample's labels in {path} have the shape {list(shape)}. They must be [1, {length}], or three rows: "
                "labels, positions and their mask."
            )
        source.ignored = [_ignore_index(read_params(folder)) for folder in {each.path.parent for each in files}]
        return source

    def _example(self, model: Any) -> Any:
        return masked_example(self._max_sequence_length or longest(getattr(model, "config", None)), self._inputs)


def _ignore_index(params: dict[str, Any]) -> int:
    found = params["dataset"].get("ignore_index") if isinstance(params.get("dataset"), dict) else None
    return found if isinstance(found, int) else NO_LABEL


class _MaskedSource(PairedSource):
    """Its records have the rows of labels, perhaps of positions, and of their mask."""

    ignored: list[int]

    def sample(self, index: int) -> Any:
        record = super().sample(index)
        if len(rows := np.atleast_2d(record.second)) == 1:
            rows = np.concatenate((rows, ~np.isin(rows, self.ignored)))
        return record._replace(second=rows)


class _Masked(Rows):
    def __init__(self, mixture: Mixture, inputs: tuple[str, ...], vocab_size: int | None) -> None:
        super().__init__(mixture)
        self._inputs, self._vocab_size = inputs, vocab_size

    def sample(self, index: int, rng: np.random.Generator) -> Sample:
        sample = self.read(max(index, 0))
        return sample | {"masked_lm_mask": sample["masked_lm_mask"] * (index != PADDING)}

    def read(self, index: int) -> Sample:
        record, names, vocab_size = cast(Record, self.mixture.sample(index)), self._inputs, self._vocab_size
        length = record.first.shape[1]
        limits = vocab_size, 2, length, None
        sample = {each[0]: record.checked(*each) for each in zip(names, record.first, limits, strict=False)}
        *rows, mask = record.second
        mask = record.checked("masked_lm_mask", mask, 2)
        for name, row, below in zip(("labels", "masked_lm_positions"), rows, (vocab_size, length), strict=False):
            sample[name] = record.checked(name, row * mask, below)
        return sample | {"masked_lm_mask": mask.astype(np.float32)}
