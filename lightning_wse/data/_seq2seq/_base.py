"""What the processors of an encoder-decoder share: their settings, and the form of a batch."""

import hashlib
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor

from lightning_wse._checks import check_at_least, check_switches
from lightning_wse.data._base import DataProcessor, Samples
from lightning_wse.data._lists import is_little, read_meta, read_vocabulary, resolved
from lightning_wse.data._seq2seq._line_index import IndexCache
from lightning_wse.data._seq2seq._lines import TokenLines, Vocabulary
from lightning_wse.data._settings import Folders

_LONGEST_SEQUENCE = 2**20


class Seq2SeqProcessor(DataProcessor):
    """A subclass says how the lines of its files become inputs and targets.

    Args:
        src_data_dir: A folder with `meta.dat`, or several.
        src_vocab_file: One token a line, whose number from 0 is its id.
        src_max_sequence_length: Length of `input_ids`.
        tgt_max_sequence_length: Length of `labels`.
        extra_ids: Ids that follow the vocabulary's, for sentinels.
        pack_sequences: Whether documents are joined before they are cut into samples.
        dynamic_loss_weight: Whether a batch has `loss_weight`: its samples over its target tokens.
        do_lower: Whether tokens are lower-cased before they are looked up.
        oov_token: Stands for every token that the vocabulary lacks.
        sos_token: Starts the decoder's input.
        eos_token: Ends the input and the labels.
        pad_token: Fills the rows.
    """

    _idle_keys = frozenset({"buckets", "num_documents_to_concatenate"})
    _files_a_line = 1

    def __init__(
        self,
        *,
        src_data_dir: Folders,
        src_vocab_file: str | os.PathLike,
        src_max_sequence_length: int,
        tgt_max_sequence_length: int,
        extra_ids: int = 0,
        pack_sequences: bool = False,
        dynamic_loss_weight: bool = False,
        do_lower: bool = False,
        oov_token: str = "<unk>",
        sos_token: str = "<s>",
        eos_token: str = "</s>",
        pad_token: str = "<pad>",
        **options: Any,
    ) -> None:
        super().__init__(**options)
        lengths = {
            "src_max_sequence_length": src_max_sequence_length,
            "tgt_max_sequence_length": tgt_max_sequence_length,
        }
        check_at_least(3, **lengths)
        for key in (key for key, length in lengths.items() if length > _LONGEST_SEQUENCE):
            raise ValueError(f"{key} is {lengths[key]}, and the limit is {_LONGEST_SEQUENCE}.")
        check_at_least(0, extra_ids=extra_ids)
        check_switches(pack_sequences=pack_sequences, dynamic_loss_weight=dynamic_loss_weight, do_lower=do_lower)
        self._folders = list(src_data_dir) if isinstance(src_data_dir, (list, tuple)) else [src_data_dir]
        if not self._folders:
            raise ValueError("src_data_dir is empty. Name at least one folder with a meta.dat.")
        self._vocab_file = src_vocab_file
        self._lengths = src_max_sequence_length, tgt_max_sequence_length
        self._extra_ids, self._pack_sequences = extra_ids, pack_sequences
        self._dynamic_loss_weight, self._do_lower = dynamic_loss_weight, do_lower
        self._special = {"oov_token": oov_token, "sos_token": sos_token, "eos_token": eos_token, "pad_token": pad_token}

    def _vocabulary(self, path: str | os.PathLike, key: str) -> Vocabulary:
        return Vocabulary(read_vocabulary(path, key), f"{key}: {resolved(path, key)}", self._special, self._do_lower)

    def _listed(self) -> list[tuple[Path, int]]:
        """The files of each line of each `meta.dat` in turn, with its count."""
        key = "src_data_dir"
        lines = (line for folder in self._folders for line in read_meta(resolved(folder, key), key, self._files_a_line))
        return [(path, count) for paths, count in lines for path in paths]

    @property
    def _opens_quickly(self) -> bool:  # type: ignore[override]
        return is_little(path for path, _ in self._listed())

    def _files(self, *vocabularies: Vocabulary) -> list[list[TokenLines]]:
        """For each line of each `meta.dat`, a file for each vocabulary."""
        listed = self._listed()
        paths = [path for path, _ in listed]
        cache = None if is_little(paths) else IndexCache(paths)
        known = cache.load() if cache else None
        if cache and not known:
            rank_zero_info(f"Counting the tokens in {self._folders[0]}. Later runs on these files need not.")
        files = [
            TokenLines(path, count, vocabularies[at % len(vocabularies)], known[at] if known else None)
            for at, (path, count) in enumerate(listed)
        ]
        if cache and not known:
            cache.save([each.index for each in files])
        lines = [files[at : at + len(vocabularies)] for at in range(0, len(files), len(vocabularies))]
        for each in lines[0]:
            _check_known(each)
        return lines

    def _example(self, model: Any) -> dict[str, Tensor]:
        source, target = (torch.ones(1, length, dtype=torch.int32) for length in self._lengths)
        batch = dict.fromkeys(("input_ids", "attention_mask"), source)
        batch |= dict.fromkeys(("decoder_input_ids", "decoder_attention_mask", "labels"), target)
        return batch | ({"loss_weight": torch.ones(1, 1)} if self._dynamic_loss_weight else {})


def _check_known(file: TokenLines) -> None:
    """Text that was never tokenized would otherwise train, on nothing."""
    lines = [file.ids(index) for index in np.flatnonzero(file.lengths)[:20]]
    if lines and (share := np.mean(np.concatenate(lines) == file.vocabulary.unknown)) > 0.5:
        warnings.warn(
            f"{file.vocabulary.where} lacks {share:.0%} of the tokens at the start of {file.path}. "
            "Use the vocabulary that the text was tokenized with.",
            stacklevel=2,
        )


class Seq2SeqSamples(Samples):
    """``files`` start with those of one line of `meta.dat`: the inputs', and the targets' if that is another."""

    def __init__(self, processor: Seq2SeqProcessor, files: list[list[TokenLines]]) -> None:
        self._source, self._target = files[0][0].vocabulary, files[0][-1].vocabulary
        self._lengths = processor._lengths
        self.needs_whole_batch = processor._dynamic_loss_weight
        checksums = [each.index.checksum for line in files for each in line]
        self._content = repr((checksums, self._lengths, processor._pack_sequences))

    def pair(self, index: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """The ids of the input and of the target, each with room for one more."""
        raise NotImplementedError

    def sample(self, index: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
        inputs, targets = self.pair(index, rng)
        source, target = self._source, self._target
        src_length, tgt_length = self._lengths
        return {
            "input_ids": _padded(np.append(inputs, source.end), src_length, source.padding),
            "attention_mask": _padded(np.ones(len(inputs) + 1), src_length, 0),
            "decoder_input_ids": _padded(np.append(target.start, targets), tgt_length, target.padding),
            "decoder_attention_mask": _padded(np.ones(len(targets) + 1), tgt_length, 0),
            "labels": _padded(np.append(targets, target.end), tgt_length, target.padding),
        }

    def collate(self, samples: Sequence[Any]) -> Any:
        batch = super().collate(samples)
        if self.needs_whole_batch:
            # In every row, so that ranks and micro-batches take it with them.
            weight = len(samples) / int(batch["decoder_attention_mask"].sum())
            batch["loss_weight"] = torch.full((len(samples), 1), weight, dtype=torch.float32)
        return batch

    def fingerprint(self) -> str:
        return hashlib.sha256(self._content.encode()).hexdigest()[:16]


def _padded(values: np.ndarray, length: int, filler: int) -> np.ndarray:
    row = np.full(length, filler, np.int32)
    row[: len(values)] = values
    return row


def located(ends: np.ndarray, index: int) -> tuple[int, int]:
    """The run that holds an item, and its place there, from the running total of the runs' lengths."""
    run = int(np.searchsorted(ends, index, side="right"))
    return run, index - (int(ends[run - 1]) if run else 0)
