"""`lightning-wse checkpoint`: convert, info and diff."""

import argparse
import collections
from typing import Any

import torch

from lightning_wse.formats._model import from_hugging_face
from lightning_wse.formats._model_params import from_params
from lightning_wse.models._deferred import Weights, held_weights
from lightning_wse.models._description import Description
from lightning_wse.models._family_keys import skeleton
from lightning_wse.plugin._comparison import compare
from lightning_wse.plugin._conversion import convert
from lightning_wse.plugin._saved_model import format_of, opened
from lightning_wse.recipe import _yaml
from lightning_wse.recipe._errors import UsageError, placed
from lightning_wse.recipe._phase import notify
from lightning_wse.sparsity._configuration import configure

_ANY = "A .ckpt or .mdl file, a Hugging Face folder, or a name on the hub."


def add_checkpoint_commands(commands: Any) -> None:
    summary = "Checkpoints and Hugging Face models: `checkpoint convert`, `checkpoint info` and `checkpoint diff`."
    parser = commands.add_parser("checkpoint", help=summary, description=summary)
    actions = parser.add_subparsers(title="actions", metavar="ACTION", required=True)

    def add(name: str, summary: str, run: Any) -> argparse.ArgumentParser:
        action: argparse.ArgumentParser = actions.add_parser(
            name, help=summary, description=summary, allow_abbrev=False
        )
        action.set_defaults(run=run)
        return action

    action = add("convert", "Convert between Hugging Face, .mdl and .ckpt. The names give the formats.", _convert)
    action.add_argument("source", metavar="SOURCE", help=_ANY)
    action.add_argument(
        "target", metavar="TARGET", help="A .ckpt or .mdl file. Any other name is a Hugging Face folder."
    )
    action.add_argument("--config", metavar="FILE", help="A recipe or Model Zoo file, in place of the source's config.")
    action.add_argument("--tokenizer", metavar="NAME", help="A folder or hub name, in place of the model's tokenizer.")
    action.add_argument("--architecture", metavar="NAME", help="Another head for an encoder, such as bert/classifier.")
    action.add_argument("--dtype", choices=("float32", "bfloat16", "float16"), help="By default, that of the source.")
    action.add_argument(
        "--sparsity", metavar="SHARE", help="Prune the smallest entries. Or a `sparsity` section, inline."
    )
    action.add_argument("--force", action="store_true", help="Replace TARGET if it exists.")

    action = add("info", "Show what a checkpoint holds, as YAML.", _info)
    action.add_argument("source", metavar="SOURCE", help=_ANY)
    action.add_argument("--tensors", action="store_true", help="List every weight too.")

    action = add("diff", "Compare the weights and configs of two models. The exit status is 1 if they differ.", _diff)
    action.add_argument("first", metavar="FIRST", help=_ANY)
    action.add_argument("second", metavar="SECOND", help="The same.")
    action.add_argument("--atol", type=float, default=0.0, help="The largest difference that does not count.")


def _convert(options: argparse.Namespace) -> None:
    config = None
    if options.config is not None:
        with placed(f"--config {options.config}"):
            config = from_params(_yaml.read(options.config))
    dtype = options.dtype and getattr(torch, options.dtype)
    given = {"config": config, "tokenizer": options.tokenizer, "dtype": dtype, "force": options.force}
    if options.sparsity is not None:
        items = section if isinstance(section := _yaml.load_value(options.sparsity), list) else [section]
        keys = (each if isinstance(each, dict) else {"sparsity": each} for each in items)
        given["sparsity"] = configure([{"init_method": "topk"} | each for each in keys])
    for notice in convert(options.source, options.target, architecture=options.architecture, **given):
        notify(notice)
    print(f"Wrote {options.target}")


def _info(options: argparse.Namespace) -> None:
    if format_of(options.source) == "hf":
        model = from_hugging_face(options.source)
        report = {"format": "Hugging Face", **_about(model.description, model.weights, options.tensors)}
    else:
        with opened(options.source) as saved:
            report = {"format": format_of(options.source), "entries": list(map(str, saved.stored))}
            if "global_step" in saved.stored:
                report["global_step"] = int(saved.stored["global_step"])
            if saved.left_out:
                report["frozen_weights_left_out"] = len(saved.left_out)
            try:
                description = saved.description
            except ValueError as error:
                description = None
                notify(str(error))
            report |= _about(description, held_weights(saved.state), options.tensors)
    print(_yaml.dump(report), end="")


def _about(description: Description | None, weights: Weights, listed: bool) -> dict[str, Any]:
    counted = dict(weights)
    # A .mdl file has a copy of a shared weight under each name.
    if description is not None and description.family:
        model = skeleton(description.family, description.config)
        others = model.state_dict().keys() - dict(model.named_parameters()).keys()
        counted = {name: each for name, each in weights.items() if name not in others and not name.endswith("_mask")}
    elif description is not None and description.native:
        tied = ("lm_head.weight",) * description.config.get("share_embedding_weights", True)
        copies = ("_mask", "transformer_decoder.norm.weight", "transformer_decoder.norm.bias", *tied)
        counted = {name: each for name, each in weights.items() if not name.endswith(copies)}
    by_type: collections.Counter[str] = collections.Counter()
    for each in dict.fromkeys(counted.values()):
        by_type[str(each.dtype).removeprefix("torch.")] += each.like.numel()
    report: dict[str, Any] = {"tensors": len(weights), "parameters": by_type.total(), "dtypes": dict(by_type)}
    if description is not None:
        report["implementation"] = "native" if description.native else "transformers"
        if description.origin is not None:
            report["origin"] = description.origin.source
        if description.adapters:
            report["layers_with_lora"] = len(description.adapters)
        report["config"] = ({"name": description.family} if description.family else {}) | description.config
    if listed:
        report["weights"] = {
            name: f"{str(each.dtype).removeprefix('torch.')} {list(each.shape)}" for name, each in weights.items()
        }
    return report


def _diff(options: argparse.Namespace) -> int:
    if not options.atol >= 0:
        raise UsageError(f"--atol is {options.atol}. Give a number that is 0 or more.")
    compared, found = compare(options.first, options.second, options.atol)
    count = f"{len(found)} difference{'s' * (len(found) != 1)}" if found else "No difference"
    print(*found, f"{count}, with {compared} tensors in both.", sep="\n")
    return int(bool(found))
