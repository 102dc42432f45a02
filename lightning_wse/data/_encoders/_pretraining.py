"""BERT's pretraining data in CSV files, masked beforehand or as it is read."""

import itertools
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from lightning_wse._checks import check_counts, check_switches
from lightning_wse.data._encoders._batches import INPUTS, Sample, example, inputs, longest, masked_example, ones, padded
from lightning_wse.data._encoders._corpus import Corpus
from lightning_wse.data._encoders._tabular import (
    RowSamples,
    TableProcessor,
    check_fits,
    check_lengths,
    index,
    indices,
    numbers,
)
from lightning_wse.data._encoders._vocabulary import Vocabulary
from lightning_wse.data._tables import Row


class _Pretraining(TableProcessor):
    """The keys of both kinds of masking.

    Args:
        disable_nsp: Whether `token_type_ids` and `next_sentence_label` are left out. A Model Zoo file's model decides.
        dynamic_mlm_scale: Whether batches hold `mlm_loss_scale`, which makes the loss a mean over their masked tokens.
    """

    _idle_keys = TableProcessor._idle_keys | {"max_position_embeddings", "whole_word_masking"}
    _from_model: ClassVar[dict[str, type]] = {"disable_nsp": bool}

    def __init__(self, *, disable_nsp: bool = False, dynamic_mlm_scale: bool = False, **keys: Any) -> None:
        super().__init__(**keys)
        check_switches(disable_nsp=disable_nsp, dynamic_mlm_scale=dynamic_mlm_scale)
        self._has_pairs, self._scales = not disable_nsp, dynamic_mlm_scale
        self._inputs = INPUTS if self._has_pairs else INPUTS[:2]
        self._pair_label: dict[str, Any] = {"next_sentence_label": ()} if self._has_pairs else {}


class BertCSVDataProcessor(_Pretraining):
    """Rows that are already masked and padded, with a list in each cell.

    The columns are `input_ids`, `attention_mask`, `labels`, `masked_lm_positions` and `masked_lm_weights`, and without
    `disable_nsp` also `token_type_ids` and `next_sentence_label`.

    Args:
        max_sequence_length: If given, longer rows are an error, and `plan` takes it when the files are not there.
        max_predictions_per_seq: The same for the lists of masked tokens.
    """

    _idle_keys = _Pretraining._idle_keys | {"do_lower", "mask_whole_word", "masked_lm_prob", "vocab_file"}

    def __init__(
        self, *, max_sequence_length: int | None = None, max_predictions_per_seq: int | None = None, **keys: Any
    ) -> None:
        super().__init__(**keys)
        check_counts(1, max_sequence_length=max_sequence_length, max_predictions_per_seq=max_predictions_per_seq)
        self._length, self._predictions = max_sequence_length, max_predictions_per_seq

    def _samples(self) -> RowSamples:
        columns = [*self._inputs, "labels", "masked_lm_positions", "masked_lm_weights|masked_lm_mask"]
        corpus = Corpus(self._files(), [*columns, *self._pair_label])
        first = corpus[0]
        length, predictions = (len(numbers(first, name)) for name in ("input_ids", "labels"))
        check_fits(first, length, self._length or length)
        check_fits(first, predictions, self._predictions or predictions, "labels", "max_predictions_per_seq")
        return _Masked(corpus, self._scales, self._vocab_size, (length, predictions))

    def _example(self, model: Any) -> Any:
        length = self._length or longest(getattr(model, "config", None))
        return masked_example(length, self._inputs, self._predictions, **self._pair_label)


class BertCSVDynamicMaskDataProcessor(_Pretraining):
    """Rows of `tokens`, masked anew each time. Without `disable_nsp`, also of `segment_ids` and `is_random_next`.

    Args:
        vocab_file: One token a line.
        max_sequence_length: Rows are padded to this length. A longer one is an error.
        max_predictions_per_seq: The most tokens of a row that are chosen.
        masked_lm_prob: The share that is chosen. Of those, 80% are masked, 10% replaced at random and 10% kept.
        do_lower: Whether tokens are looked up in lower case.
        mask_whole_word: Whether the pieces of a word are chosen together.
        gather_mlm_labels: Whether `labels` are those of `masked_lm_positions`. If not, there is one for every token.
        mask_token: What replaces a masked token.
        oov_token: What replaces a token that the vocabulary lacks.
        document_separator_token: The token between documents, which is never chosen.
        exclude_from_masking: Tokens that are never chosen or put in. By default [CLS], [SEP], [PAD] and [MASK].
    """

    def __init__(
        self,
        *,
        vocab_file: str | os.PathLike,
        max_sequence_length: int,
        max_predictions_per_seq: int,
        masked_lm_prob: float = 0.15,
        do_lower: bool = False,
        mask_whole_word: bool = False,
        gather_mlm_labels: bool = True,
        mask_token: str = "[MASK]",
        oov_token: str = "[UNK]",
        document_separator_token: str = "[SEP]",
        exclude_from_masking: list[str] | None = None,
        **keys: Any,
    ) -> None:
        super().__init__(**keys)
        check_counts(1, max_sequence_length=max_sequence_length, max_predictions_per_seq=max_predictions_per_seq)
        check_switches(do_lower=do_lower, mask_whole_word=mask_whole_word, gather_mlm_labels=gather_mlm_labels)
        if not 0 < masked_lm_prob <= 1:
            raise ValueError(f"masked_lm_prob must be above 0 and at most 1, not {masked_lm_prob!r}.")
        self._vocab_file, self._do_lower, self._oov_token = vocab_file, do_lower, oov_token
        spared = ["[CLS]", "[SEP]"] if exclude_from_masking is None else exclude_from_masking
        self._rules = _Rules(
            length=max_sequence_length,
            most=max_predictions_per_seq,
            share=masked_lm_prob,
            whole_words=mask_whole_word,
            gathers=gather_mlm_labels,
            mask=mask_token,
            spared=[*spared, "[PAD]", mask_token, document_separator_token],
        )

    def _samples(self) -> RowSamples:
        vocabulary = Vocabulary(self._vocab_file, self._do_lower, self._vocab_size, self._oov_token)
        corpus = Corpus(self._files(), ["tokens", *["segment_ids", "is_random_next"] * self._has_pairs])
        return _Masking(corpus, self._scales, vocabulary, self._rules)

    def _example(self, model: Any) -> Any:
        if self._rules.gathers:
            return masked_example(self._rules.length, self._inputs, self._rules.most, **self._pair_label)
        return example(self._rules.length, [*self._inputs, "labels", "masked_lm_mask"], **self._pair_label)


class _Scaled(RowSamples):
    def __init__(self, corpus: Corpus, scales: bool) -> None:
        super().__init__(corpus)
        self.needs_whole_batch = scales

    def collate(self, samples: Sequence[Any]) -> Any:
        batch = super().collate(samples)
        if self.needs_whole_batch:
            mask = batch["masked_lm_mask"]
            batch["mlm_loss_scale"] = mask.new_full((len(mask), 1), len(mask) / (mask.sum().item() or 1))
        return batch


class _Masked(_Scaled):
    def __init__(self, corpus: Corpus, scales: bool, vocab_size: int | None, shape: tuple[int, int]) -> None:
        super().__init__(corpus, scales)
        self._vocab_size, self._shape = vocab_size, shape

    def read(self, row: Row) -> Sample:
        limits = {"input_ids": self._vocab_size, "attention_mask": 2, "token_type_ids": None}
        sample = {name: indices(row, name, below) for name, below in limits.items() if name in row.cells}
        check_lengths(row, **sample)
        weights = numbers(row, "masked_lm_weights")
        if (shape := (len(sample["input_ids"]), len(weights))) != self._shape:
            raise row.error(
                f"it has {shape[0]} input_ids and {shape[1]} masked_lm_weights, but the first row has {self._shape[0]} "
                f"and {self._shape[1]} labels. Pad all rows alike."
            )
        if weights.min() < 0:
            raise row.error(f"masked_lm_weights holds {weights.min():g}, and none may be below 0.")
        sample["labels"] = indices(row, "labels", self._vocab_size, weights)
        sample["masked_lm_positions"] = indices(row, "masked_lm_positions", shape[0], weights)
        sample["masked_lm_mask"] = weights.astype(np.float32)
        if "next_sentence_label" in row.cells:
            sample["next_sentence_label"] = np.array(index(row, "next_sentence_label", 2))
        return sample


@dataclass(frozen=True, kw_only=True)
class _Rules:
    length: int
    most: int
    share: float
    whole_words: bool
    gathers: bool
    mask: str
    spared: Sequence[str]


class _Masking(_Scaled):
    def __init__(self, corpus: Corpus, scales: bool, vocabulary: Vocabulary, rules: _Rules) -> None:
        super().__init__(corpus, scales)
        self._vocabulary, self._rules = vocabulary, rules
        self._pad, self._mask = vocabulary.special("[PAD]"), vocabulary.special(rules.mask)
        self._is_ordinary = np.ones(len(vocabulary.tokens), bool)
        self._is_ordinary[[each for each in map(vocabulary.find, rules.spared) if each is not None]] = False
        self._ordinary = np.flatnonzero(self._is_ordinary)
        self._continues = np.array([token.startswith("##") for token in vocabulary.tokens])

    def read(self, row: Row) -> Sample:
        ids = self._vocabulary.ids(row.items("tokens", str))
        check_fits(row, len(ids), self._rules.length)
        if "segment_ids" not in row.cells:
            sample = inputs(ids, [], self._rules.length, self._pad)
            return {name: sample[name] for name in INPUTS[:2]}
        check_lengths(row, tokens=ids, segment_ids=(segments := indices(row, "segment_ids", None)))
        label = np.array(index(row, "is_random_next", 2))
        return inputs(ids, segments, self._rules.length, self._pad) | {"next_sentence_label": label}

    def sample(self, index: int, rng: np.random.Generator) -> Sample:
        sample, rules = super().sample(index, rng), self._rules
        ids = sample["input_ids"]
        chosen = self._chosen(ids[: sample["attention_mask"].sum()], rng)
        labels, draws = ids[chosen], rng.random(len(chosen))
        ids[chosen[draws < 0.9]] = rng.choice(self._ordinary, (draws < 0.9).sum())
        ids[chosen[draws < 0.8]] = self._mask
        if rules.gathers:
            positions = {"masked_lm_positions": padded(chosen, rules.most)}
            weights = ones(len(chosen), rules.most)
            return sample | positions | {"labels": padded(labels, rules.most), "masked_lm_mask": weights}
        sample |= {"labels": np.zeros_like(ids), "masked_lm_mask": np.zeros(len(ids), np.float32)}
        sample["labels"][chosen], sample["masked_lm_mask"][chosen] = labels, 1
        return sample

    def _chosen(self, ids: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        count = min(self._rules.most, max(1, round(len(ids) * self._rules.share)))
        candidates = np.flatnonzero(self._is_ordinary[ids])
        if not self._rules.whole_words:
            return np.sort(rng.permutation(candidates)[:count])
        begins = ~self._continues[ids[candidates]] | (np.diff(candidates, prepend=-2) > 1)
        words = list(itertools.pairwise([*np.flatnonzero(begins).tolist(), len(candidates)]))
        chosen: list[int] = []
        for start, stop in (words[each] for each in rng.permutation(len(words))):
            if len(chosen) + stop - start <= count:
                chosen += range(start, stop)
        return candidates[sorted(chosen)]
