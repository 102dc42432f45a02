"""`lightning-wse model` and `lightning-wse data_processor`."""

import argparse
import functools
import json
import shutil
import textwrap
from collections.abc import Sequence
from typing import Any

from lightning_wse import registry
from lightning_wse.cli import _benchmark
from lightning_wse.cli._signature import keys_of, summary_of
from lightning_wse.models._registry import DECODERS
from lightning_wse.recipe._modelzoo._components import public_path

_OF_MASKING = ("BertCSVDataProcessor", "BertCSVDynamicMaskDataProcessor", "BertHDF5DataProcessor")
# Whose batches each model takes.
_PROCESSORS = {
    **dict.fromkeys(DECODERS, ("GptHDF5DataProcessor", "GptHDF5MapDataProcessor", "RawDatasetProcessor")),
    "bert": _OF_MASKING,
    "bert/classifier": ("MNLIDataProcessor", "SST2DataProcessor", "SequenceClassificationDataProcessor"),
    "bert/extractive_summarization": ("BertSumCSVDataProcessor",),
    "bert/question_answering": ("BertQADataProcessor",),
    "bert/token_classifier": ("BertTokenClassifierDataProcessor",),
    "dit": ("DiffusionLatentImageNet1KProcessor",),
    "dpo": ("DpoHDF5DataProcessor",),
    "dpr": ("DPRHDF5DataProcessor",),
    "esm2": _OF_MASKING,
    "esm2/classification": ("SequenceClassificationDataProcessor",),
    "llava": ("LlavaHDF5MapDataProcessor",),
    "multimodal_simple": ("MultimodalSimpleHDF5MapDataProcessor",),
    "t5": ("T5DynamicDataProcessor",),
    "transformer": ("TransformerDynamicDataProcessor",),
    "unet": ("SegmentationDataProcessor",),
    "vision_transformer": ("ImageNet1KProcessor",),
}


def add_registry_commands(commands: Any) -> None:
    _add(commands, "model", registry._MODELS, "Models: `model list` and `model info`.")
    summary = "Data processors: `data_processor list`, `data_processor info` and `data_processor benchmark`."
    _benchmark.add_action(_add(commands, "data_processor", registry._PROCESSORS, summary))


def _add(commands: Any, name: str, known: registry._Registry, summary: str) -> Any:
    parser = commands.add_parser(name, help=summary, description=summary)
    actions = parser.add_subparsers(title="actions", metavar="ACTION", required=True)
    listing = actions.add_parser("list", help=f"Show the names that a file may give a {known.what}.")
    info = actions.add_parser("info", aliases=["describe"], help="Show its keys, with types, defaults and meanings.")
    info.add_argument("name", metavar="NAME", help="A name that `list` shows, or an import path.")
    for action, run in ((listing, _list), (info, _info)):
        action.add_argument("--json", action="store_true", help="Print JSON.")
        action.add_argument("-P", "--no-pager", action="store_true", help="For cszoo's scripts. No pager is ever used.")
        action.set_defaults(run=functools.partial(run, known))
    return actions


def _list(known: registry._Registry, options: argparse.Namespace) -> None:
    entries = sorted(set(known.entries()), key=lambda each: (each.name, each.package or ""))
    found = [
        {
            "name": name,
            "class": path.replace(":", ".") if package else f"{path.partition('._')[0]}.{path.partition(':')[2]}",
            "package": package or "lightning-wse",
            "clashes": any(other.name == name and other.path != path for other in entries),
        }
        for name, path, package in entries
    ]
    if options.json:
        return print(json.dumps(found, indent=2))
    rows = [[each["name"], each["class"], f"{each['package']}{' (name clash)' * each['clashes']}"] for each in found]  # type: ignore[operator]
    _print_table([["Name", "Class", "Package"], *rows])


def _info(known: registry._Registry, options: argparse.Namespace) -> None:
    name, kind = options.name, known.get(options.name)
    report: dict[str, Any] = {"name": name, "class": public_path(kind), "description": summary_of(kind)}
    if known is registry._MODELS:
        label, partners = "data_processors", [*_PROCESSORS.get(name, ())]
    else:
        label, partners = "models", sorted(model for model, names in _PROCESSORS.items() if name in names)
    report |= {label: partners, "keys": keys_of(kind)}
    if options.json:
        return print(json.dumps(report, indent=2))
    print(f"{name} ({report['class']})", *_wrapped(report["description"]), sep="\n")
    if partners:
        print(*_wrapped(f"{label.replace('_', ' ').capitalize()}: {', '.join(partners)}"), sep="\n")
    print()
    for key in report["keys"]:
        default = " (required)" if key["required"] else f" = {json.dumps(key['default'])}"
        print(f"{key['name']}: {key['type']}{default}", *_wrapped(key["description"], "    "), sep="\n")


def _wrapped(text: str, indent: str = "") -> list[str]:
    width = min(shutil.get_terminal_size((120, 0)).columns, 120)
    return textwrap.wrap(text, width, initial_indent=indent, subsequent_indent=indent)


def _print_table(rows: Sequence[Sequence[Any]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
