"""Writes the token files, and puts them in their folder once all are whole."""

import json
import math
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from lightning_wse._atomic import atomic_write
from lightning_wse.data._files import FORMAT_VERSION, PARAMS, PUBLISHING, VERSION_ATTRIBUTE
from lightning_wse.data._preprocess._job import Job
from lightning_wse.data._preprocess._permutation import permuted
from lightning_wse.data._preprocess._spool import SKIPPED, Spool, State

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
    return [*sorted(folder.glob("output_chunk_*.h5")), *filter(Path.exists, (folder / PARAMS, folder / SKIPPED))]


def write_files(spool: Spool, job: Job, advance: Callable[[int], Any]) -> None:
    shapes, rows, settings = spool.state.shapes or {}, spool.state.counts["n_examples"], job.settings
    per_file = max(1, settings.write_chunk_size * 1024 // sum(4 * math.prod(shape) for shape in shapes.values()))
    digits = max(5, len(str(rows // per_file)))
    for start in range(0, rows, per_file):
        numbers = np.arange(start, min(start + per_file, rows))
        path = spool.folder / f"output_chunk_{start // per_file:0{digits}}.staged"
        if not path.exists():
            _write_file(path, spool, permuted(numbers, rows, settings.shuffle_seed) if settings.shuffle else numbers)
        advance(len(numbers))


def _write_file(path: Path, spool: Spool, numbers: np.ndarray) -> None:
    partial = path.with_suffix(".partial")
    with h5py.File(partial, "w") as file:
        file.attrs.update({"n_examples": len(numbers), VERSION_ATTRIBUTE: FORMAT_VERSION})
        datasets = [
            file.create_dataset(name, (len(numbers), *shape), "<i4", chunks=(1, *shape), compression=1, shuffle=True)
            for name, shape in (spool.state.shapes or {}).items()
        ]
        targets = [(each.id, (0,) * (each.ndim - 1)) for each in datasets]
        for slot, number in enumerate(numbers.tolist()):
            for (target, origin), chunk in zip(targets, spool.row(number), strict=True):
                target.write_direct_chunk((slot, *origin), chunk)
    with partial.open("rb") as written:
        os.fsync(written.fileno())
    partial.replace(path)


def publish(staging: Path, folder: Path, job: Job, state: State) -> None:
    """Loaders refuse the folder while the marker is there, and a run that is killed here finishes it."""
    marker = staging / PUBLISHING
    if not marker.exists() or not marker.read_bytes():
        marker.touch()
        for path in existing(folder):
            path.unlink()
        marker.write_bytes(b"The earlier dataset is gone.")
    for path in sorted(staging.glob("*.staged")):
        path.replace(folder / f"{path.stem}.h5")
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
