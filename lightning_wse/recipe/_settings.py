"""Tells which differences between two configs of a phase matter."""

import hashlib
import json
import math
import re
from collections.abc import Iterator
from typing import Any

from lightning_wse.recipe._phase import Phase

Flat = dict[str, Any]

_LIMITS = ("max_steps", "max_epochs", "max_time", "min_steps", "min_epochs")
_WORKERS = {"num_workers", "persistent_workers", "pin_memory", "prefetch_factor"}
# Where and how a phase runs, and what it reports. A restart often has reason to change these.
_CIRCUMSTANCES = _WORKERS | {
    "accelerator",
    "callbacks",
    "default_root_dir",
    "devices",
    "enable_checkpointing",
    "enable_model_summary",
    "enable_progress_bar",
    "env_vars",
    "log_every_n_steps",
    "logger",
    "loggers",
    "logging",
    "num_nodes",
    "num_sanity_val_steps",
    "profiler",
    "strategy",
    "verbose",
    "weights_only",
}
_BATCHING = _WORKERS | {"batch_size", "micro_batch_size", "drop_last"}
# A size or share of another split also decides what is left for training.
_OTHER_SPLIT = re.compile(
    r"(^|\.)((val|test|predict)(\.|$)|(val|test|predict|eval)_(batch_size|num_workers|files?|path|dir)\b)"
)


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(sorted(_leaves(value, ""))).encode()).hexdigest()[:16]


def _leaves(value: Any, path: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, (dict, list)) and value:
        for key, each in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(each, f"{path}.{key}" if path else str(key))
    else:
        yield path, json.dumps(value, default=str)


def flat_settings(phase: Phase, ckpt_path: str | None) -> Flat:
    """By dotted path, with each value as JSON text."""
    own = {"command": phase.command, "freeze": sorted(phase.own.get("freeze", [])), "carry": sorted(phase.carry)}
    return dict(_leaves(phase.builder.settings | own | {"ckpt_path": ckpt_path}, ""))


def data_digests(settings: dict[str, Any]) -> list[str]:
    """Of the training samples, however they are batched, and of the training batches."""
    section = settings.get("data") or settings["model"]
    # An argument that a later release adds is unset, and must not make this other data.
    leaves = [pair for pair in _leaves(section, "") if pair[1] != "null" and not _OTHER_SPLIT.search(pair[0])]
    samples = [pair for pair in leaves if not _BATCHING & set(pair[0].split("."))]
    return [digest(samples), digest(leaves)]


def changed_keys(before: Flat, now: Flat) -> list[str]:
    """Every argument of a class is listed, so one that only one side has comes from another release of that class."""
    if now["ckpt_path"] == "null":  # A rerun need not repeat where the run started from.
        before = before | {"ckpt_path": "null"}
    one_sided = [key for key in before.keys() ^ now.keys() if not _is_new_argument(key, before, now)]
    return sorted([*one_sided, *(key for key in before.keys() & now.keys() if before[key] != now[key])])


def _is_new_argument(key: str, before: Flat, now: Flat) -> bool:
    owner = key.rpartition(".")[0]
    same_class = f"{owner.removesuffix('init_args')}class_path" in before.keys() & now.keys()
    became_section = any(other.startswith(f"{key}.") for other in (*before, *now))
    return owner.endswith("init_args") and same_class and not became_section


def is_circumstance(key: str) -> bool:
    names = [name for name in key.split(".") if name != "init_args"]
    if names[0] == "data":
        return names[-1] in _WORKERS
    if names[0] == "model":
        return bool({"callbacks", "loggers", "logging"} & set(names[1:2]))
    return names[names[0] == "trainer"] in _CIRCUMSTANCES


def is_limit(key: str) -> bool:
    return key.startswith(tuple(f"trainer.{name}" for name in _LIMITS))


def is_raised(key: str, before: Flat, now: Flat) -> bool:
    def value(settings: Flat) -> float:
        limit = json.loads(settings.get(key, "null"))
        return math.inf if limit in (None, -1) else limit

    return key.startswith("trainer.max_time") or (key.startswith("trainer.max_") and value(now) > value(before))
