"""Writes the token files, and puts them in their folder once all are whole."""

import functools
import itertools
import json
import math
import os
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from lightning_wse._atomic import atomic_write
from lightning_wse.data._files import FORMAT_VERSION, PARAMS, PUBLISHING, VERSION_ATTRIBUTE, is_whole
from lightning_wse.data._preprocess._job import Job
from lightning_wse.data._preprocess._mode import VOCABULARIES, Mode
from lightning_wse.data._preprocess._permutation import permuted
from lightning_wse.data._preprocess._spool import SKIPPED, Spool, State

_META = "meta.dat"
_SUFFIXES = ("h5", "csv", "src", "tgt")
_SECRETS = ("token", "use_auth_token", "storage_options")
_COUNTS = (
    "n_examples",
    "successful_files",
    "discarded_files",
    "raw_docs_skipped",
    "raw_chars_count",
    "raw_bytes_count",
    "normalized_chars_count",
    "normalized_bytes_count",
    "num_tokens",
    "non_pad_tokens",
    "loss_valid_tokens",
)


def existing(folder: Path) -> list[Path]:
    """What a new dataset in ``folder`` would replace."""
    chunks = sorted(path for suffix in _SUFFIXES for path in folder.glob(f"output_chunk_*.{suffix}"))
    others = [folder / name for name in (PARAMS, SKIPPED, *VOCABULARIES)]
    return [path for path in (folder / _META, *chunks, *others) if path.exists()]


def is_complete(folder: Path) -> bool:
    if not (folder / _META).exists():
        return is_whole(folder)
    return all((folder / name).exists() for name in (folder / _META).read_text().split() if not name.isdecimal())


def write_files(spool: Spool, job: Job, advance: Callable[[int], Any]) -> None:
    rows, settings, header = spool.state.counts["n_examples"], job.settings, job.mode.header
    per_file = max(1, settings.write_chunk_size * 1024 * rows // spool.state.counts["stored_bytes"])
    digits, meta = max(5, len(str(rows // per_file))), []
    for start in range(0, rows, per_file):
        numbers = np.arange(start, min(start + per_file, rows))
        numbers = permuted(numbers, rows, settings.shuffle_seed) if settings.shuffle else numbers
        suffixes = ["h5"] if header is None else spool.state.shapes or ()
        names = [f"output_chunk_{start // per_file:0{digits}}.{suffix}" for suffix in suffixes]
        for at, name in enumerate(names):
            if header is None:
                _stage(spool, name, functools.partial(_write_hdf5, spool, job.mode, numbers))
            else:
                lines = (json.loads([*spool.row(number)][at]) for number in numbers.tolist())
                _stage(spool, name, functools.partial(_write_lines, itertools.chain([header] * bool(header), lines)))
        meta.append(f"{' '.join(names)} {len(numbers)}")
        advance(len(numbers))
    for name, listed in (job.mode.vocabularies() | ({} if header is None else {_META: meta})).items():
        _stage(spool, name, functools.partial(_write_lines, listed))


def _stage(spool: Spool, name: str, write: Callable[[Path], None]) -> None:
    path, partial = spool.folder / f"{name}.staged", spool.folder / f"{name}.partial"
    if not path.exists():
        write(partial)
        with partial.open("rb") as written:
            os.fsync(written.fileno())
        partial.replace(path)


def _write_lines(lines: Iterable[str], path: Path) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        file.writelines(f"{line}\n" for line in lines)


def _write_hdf5(spool: Spool, mode: Mode, numbers: np.ndarray, path: Path) -> None:
    shapes = spool.state.shapes or {}
    texts: dict[str, list[Any]] = {name: [] for name in shapes if mode.is_text(name)}
    with h5py.File(path, "w") as file:
        file.attrs.update({"n_examples": len(numbers), VERSION_ATTRIBUTE: FORMAT_VERSION})
        targets = {
            name: file.create_dataset(
                name, (len(numbers), *shape), "<i4", chunks=(1, *shape), compression=1, shuffle=True
            ).id
            for name, shape in shapes.items()
            if name not in texts
        }
        for slot, number in enumerate(numbers.tolist()):
            for (name, shape), chunk in zip(shapes.items(), spool.row(number), strict=True):
                if name in texts:
                    texts[name].append(json.loads(chunk))
                else:
                    targets[name].write_direct_chunk((slot, *[0] * len(shape)), chunk)
        for name, values in texts.items():
            file.create_dataset(name, data=np.array(values, object), dtype=h5py.string_dtype())


def publish(staging: Path, folder: Path, job: Job, state: State) -> None:
    """Loaders refuse the folder while the marker is there, and a run that is killed here finishes it."""
    marker = staging / PUBLISHING
    if not marker.exists() or not marker.read_bytes():
        marker.touch()
        for path in existing(folder):
            path.unlink()
        marker.write_bytes(b"The earlier dataset is gone.")
    # Text files are found only through their list, so that comes last.
    for path in sorted(staging.glob("*.staged"), key=lambda each: (each.stem == _META, each)):
        path.replace(folder / path.stem)
    if state.reasons:
        shutil.copyfile(staging / SKIPPED, folder / SKIPPED)
    with atomic_write(folder / PARAMS) as file:
        file.write(json.dumps(_params(job, state), indent=4, sort_keys=True, default=str).encode())
    # In one step, or a kill could leave the record of the work without the marker.
    shutil.rmtree(staging.replace(staging.with_name(f"{staging.name}-done")))


def _params(job: Job, state: State) -> dict[str, Any]:
    config, tokenizer = job.config, job.tokenizer
    counts: dict[str, Any] = {name: state.counts.get(name, 0) for name in _COUNTS}
    counts["processed_files"] = counts["successful_files"] + counts["discarded_files"]
    counts["total_raw_docs"] = counts["processed_files"] + counts["raw_docs_skipped"]
    counts["num_pad_tokens"] = counts["num_tokens"] - counts["non_pad_tokens"]
    counts["num_masked_tokens"] = counts["num_tokens"] - counts["loss_valid_tokens"]
    for unit in ("chars", "bytes"):
        counts[f"average_{unit}_per_sequence"] = math.ceil(counts[f"raw_{unit}_count"] / counts["n_examples"])
    ids = {"eos_id": tokenizer.eos, "pad_id": tokenizer.pad}
    params: dict[str, Any] = _without_secrets(config.given) | job.mode.features
    params["setup"]["mode"] = config.mode
    params["processing"] |= ids | {"max_seq_length": job.settings.max_seq_length}
    params["post-process"] = counts | ids | {"vocab_size": tokenizer.size, "skipped": state.reasons}
    return params | {"lightning_wse": {"version": FORMAT_VERSION, "fingerprint": state.fingerprint}}


def _without_secrets(section: dict[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in section.items() if key not in _SECRETS}
    return {key: _without_secrets(value) if isinstance(value, dict) else value for key, value in kept.items()}
