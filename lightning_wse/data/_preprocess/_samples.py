"""Reads samples back as a person would look at them."""

import bisect
import itertools
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np

from lightning_wse._attempt import attempt
from lightning_wse.data._dataset import ROWS
from lightning_wse.data._files import list_files, read_params, unreadable
from lightning_wse.data._preprocess import _tokenizer
from lightning_wse.data._preprocess._config import Processing

MAX_SAMPLES = 1000
_DATASETS = ("data", "labels", "img_path", "data_0", "data_1")


class Token(NamedTuple):
    position: int
    id: int
    text: str
    label_id: int  # Negative where there is none.
    label: str
    weight: int


class Document(NamedTuple):
    # Runs of text, each with whether it is predicted with loss.
    runs: list[tuple[str, bool]]
    tokens: list[Token]


class Sample(NamedTuple):
    title: str
    documents: list[Document]
    padding: int

    @property
    def summary(self) -> str:
        tokens = [token for each in self.documents for token in each.tokens]
        count = len(self.documents)
        counts = f"{len(tokens)} tokens, {sum(token.weight != 0 for token in tokens)} with loss"
        return f"{counts}, {count} document{'s' * (count != 1)}, {self.padding} of padding"


class View(NamedTuple):
    title: str
    notes: list[str]
    samples: list[Sample]


def visible(text: str) -> str:
    """Control characters would act on a terminal, and reorder or hide text on a page."""
    return "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in text)


def read(folder: Path, wanted: str | None, default_count: int, tokenizer: str | None) -> View:
    if (folder / "meta.dat").exists():
        raise ValueError(f"{folder} holds text files, which meta.dat lists. Any editor shows them.")
    paths, params = sorted(list_files(folder, "The folder")), read_params(folder)
    main = "data_0" if "data_0_features" in params else "data"
    processing = params["processing"] if isinstance(params.get("processing"), dict) else {}
    starts = [0, *itertools.accumulate(_stored(path, main, lambda file: len(file[main])) for path in paths)]
    numbers = _numbers(wanted, starts[-1]) if wanted else range(min(default_count, starts[-1]))
    notes = [f"{starts[-1]:,} samples in {len(paths)} file{'s' * (len(paths) > 1)}."]
    decode = _decoder(processing, tokenizer, notes)
    samples = []
    for number in numbers:
        index = bisect.bisect_right(starts, number) - 1
        path, row = paths[index], number - starts[index]
        arrays = _stored(path, main, lambda file: {name: file[name][row] for name in _DATASETS if name in file})  # noqa: B023
        for side, rows in _sides(arrays, params, path):
            samples.append(_sample(f"Sample {number}{side} ({path.name}, row {row})", rows, processing, decode))
    return View(str(folder), notes, samples)


def _stored(path: Path, main: str, take: Callable[[h5py.File], Any]) -> Any:
    try:
        with h5py.File(path, "r") as file:
            data = file.get(main)
            if not isinstance(data, h5py.Dataset) or data.ndim != 3 or data.dtype.kind not in "iu":
                raise ValueError(f"{path} holds no samples: it needs integers `data` of shape [samples, rows, length].")
            return take(file)
    except OSError as error:
        raise unreadable(path, error) from None


def _numbers(wanted: str, total: int) -> list[int]:
    ranges = []
    for part in wanted.split(","):
        if not (match := re.fullmatch(r"\s*(\d{1,18})\s*(?:-\s*(\d{1,18})\s*)?", part)) or int(
            match[2] or match[1]
        ) < int(match[1]):
            raise ValueError(f"--samples: {part!r} is not a number or a rising range. Write it as in 0-4,100.")
        ranges.append(range(int(match[1]), int(match[2] or match[1]) + 1))
    if (last := max(each.stop for each in ranges) - 1) >= total:
        raise ValueError(f"--samples: there is no sample {last}. The {total:,} samples count from 0.")
    if sum(map(len, ranges)) > MAX_SAMPLES:
        raise ValueError(f"--samples: at most {MAX_SAMPLES} can be shown at once.")
    return [number for each in ranges for number in each]


def _decoder(processing: dict[str, Any], name: str | None, notes: list[str]) -> Callable[[list[int]], str]:
    """A class or an option that only the data's own file names is not used, since that would run its choice of code."""
    settings = Processing(huggingface_tokenizer=name or processing.get("huggingface_tokenizer"))
    if name and ":" in name:
        settings = Processing(custom_tokenizer=name)
    elif not name and str(processing.get("custom_tokenizer")).lower() in (
        *_tokenizer.FROM_FILES,
        _tokenizer.WORD_PIECES,
    ):
        settings = Processing(None, processing["custom_tokenizer"], processing.get("tokenizer_params") or {})
    try:
        inner = attempt("--tokenizer", _tokenizer.load, settings)
    except ValueError:
        if name:
            raise
        inner = None
    if not hasattr(inner, "decode"):
        notes.append("The data's tokenizer is not at hand, so tokens are shown as ids. Name it with --tokenizer.")
        return lambda ids: "".join(f"[{each}]" for each in ids)
    options = {"clean_up_tokenization_spaces": False} if hasattr(inner, "all_special_ids") else {}
    return lambda ids: str(inner.decode([each for each in ids if each >= 0], **options))


def _sides(arrays: dict[str, np.ndarray], params: dict[str, Any], path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    if "data" not in arrays:
        passages = arrays.get("data_1", np.empty((1, 0, 0))).swapaxes(0, 1)
        titles = [", question", ", positive", *[", negative"] * len(passages)]
        for title, (ids, *_) in zip(titles, [arrays["data_0"], *passages], strict=False):
            yield title, {"input_ids": ids, "attention_mask": 0 * ids, "labels": 0 * ids - 1, "is_masked": True}
        return
    data, names = arrays["data"], params.get("features")
    names = [*map(str, names)] if isinstance(names, list) and len(names) == len(data) else ROWS[: len(data)]
    rows = dict(zip(names, data, strict=False))
    if "labels" in arrays:
        yield "", rows | _masked(rows, arrays["labels"], params)
    elif "img_path" in arrays:
        images = [name for name in map(os.fsdecode, np.ravel(arrays["img_path"])) if name != "None"]
        yield f", with {visible(', '.join(images)) or 'no image'}", dict(zip(ROWS[:3], data, strict=False))
    elif "chosen_input_ids" in rows:
        for side in ("chosen", "rejected"):
            yield f", {side}", {name.removeprefix(f"{side}_"): row for name, row in rows.items()}
    elif rows.keys() >= {*ROWS[:3]}:
        yield "", rows
    else:
        raise ValueError(f"{path} has the rows {', '.join(names)}, and only {', '.join(ROWS[:3])} can be shown.")


def _masked(rows: dict[str, np.ndarray], stored: np.ndarray, params: dict[str, Any]) -> dict[str, Any]:
    labels = np.full(len(rows["input_ids"]), -1)
    if len(stored) == 3:
        labels[stored[1][stored[2] > 0]] = stored[0][stored[2] > 0]
    else:
        labels = np.where(stored[0] == (params.get("dataset") or {}).get("ignore_index", -100), -1, stored[0])
    return {"labels": labels, "attention_mask": labels >= 0, "is_masked": True}


def _sample(title: str, rows: dict[str, Any], processing: dict[str, Any], decode: Callable[[list[int]], str]) -> Sample:
    ids, mask, labels = (np.asarray(rows[name]).astype(int) for name in ROWS[:3])
    is_masked, pad = "is_masked" in rows, processing.get("pad_id")
    mask = 1 - mask if processing.get("inverted_mask") and not is_masked else mask
    used = np.flatnonzero((mask != 0) | (ids != pad)).max(initial=-1) + 1
    if "position_ids" in rows:
        starts = np.flatnonzero(rows["position_ids"][:used] == 0)
    else:
        # In a conversation EOS ends a turn, and what follows has no loss.
        starts = np.flatnonzero((ids[:used] == processing.get("eos_id")) & (mask[:used] != 0)) + 1
    # A label lies one place before its token, unless it stands in for a masked one.
    predicted = mask != 0 if is_masked else np.concatenate([[False], mask != 0])
    shown = ids if is_masked or not used else np.concatenate([ids[:used], labels[used - 1 : used]])
    documents = []
    for start, end in itertools.pairwise(sorted({0, *starts.tolist(), int(used)})):
        span = range(start, end + (end == used and not is_masked))
        groups = itertools.groupby(span, lambda at: bool(predicted[at]))
        runs = [(decode([int(shown[at]) for at in places]), has_loss) for has_loss, places in groups]
        tokens = [
            Token(at, token, decode([token]), label, decode([label]) if label >= 0 else "", int(mask[at]))
            for at, token, label in zip(span, ids[start:end].tolist(), labels[start:end].tolist(), strict=False)
        ]
        documents.append(Document(runs, tokens))
    return Sample(title, documents, len(ids) - int(used))
