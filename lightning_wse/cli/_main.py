"""Chooses the subcommand, and turns a user's mistake into a message and an exit status."""

import argparse
import gc
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lightning_wse.cli import _preprocess
from lightning_wse.cli._catalog import list_recipes, pull_recipe
from lightning_wse.cli._checkpoint import add_checkpoint_commands
from lightning_wse.cli._registry import add_registry_commands
from lightning_wse.recipe import _commands
from lightning_wse.recipe._builder import TRAINER_COMMANDS
from lightning_wse.recipe._errors import describe_mistake

_RECIPE = "RECIPE is a native recipe or a Model Zoo trainer file. Options that `fit` takes may follow it."


def main(args: Sequence[str] | None = None) -> int:
    """Run ``lightning-wse`` with ``args`` (by default the process's own) and return its exit status."""
    if args is None:
        gc.freeze()  # Collecting among torch's and Lightning's own objects takes a second, at exit too.
    try:
        return _dispatch(list(sys.argv[1:] if args is None else args))
    except Exception as error:
        message = describe_mistake(error)
        if message is None or sys.flags.dev_mode:
            raise
        print(f"lightning-wse: error: {message}", file=sys.stderr)
        return 2


def _dispatch(args: list[str]) -> int:
    # `python -m` puts the working directory on the path, but a console script does not.
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    if args and args[0] in TRAINER_COMMANDS:
        _commands.run(args[0], args[1:])
        return 0
    if args[:1] == ["preprocess"]:
        _preprocess.run(args[1:])
        return 0
    parser = _parser()
    options, rest = parser.parse_known_args(args)
    if "with_recipe" in options:
        options.with_recipe(options, rest)
        return 0
    return options.run(parser.parse_args(args)) or 0


def _add_recipe_command(commands: Any, name: str, summary: str, run: Any, *aliases: str) -> argparse.ArgumentParser:
    """What it does not know is the recipe and its options."""
    parser: argparse.ArgumentParser = commands.add_parser(
        name, aliases=aliases, help=summary, description=f"{summary} {_RECIPE}", allow_abbrev=False
    )
    parser.usage = "%(prog)s RECIPE [options]"
    parser.set_defaults(with_recipe=run)
    return parser


def _add_plan(commands: Any, name: str) -> None:
    def run(own: argparse.Namespace, rest: list[str]) -> None:
        _commands.plan(rest, as_json=own.json, system=own.system, num_csx=own.num_csx, html=own.html)

    summary = "Show each phase's size, and its likely speed on Cerebras systems and on this machine."
    plan = _add_recipe_command(commands, name, summary, run)
    plan.add_argument("--system", metavar="CS-2|CS-3", help="What to project on. By default the recipe's, or CS-3.")
    plan.add_argument("--num_csx", type=int, metavar="N", help="How many systems. By default the recipe's.")
    plan.add_argument("--html", type=Path, metavar="FILE", help="Also write a report, with a timeline and a plot.")
    plan.add_argument("--json", action="store_true", help="Print JSON in place of the table.")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="lightning-wse",
        description="Run any LightningModule with weight streaming.",
        epilog="To start: lightning-wse config pull quickstart && lightning-wse fit quickstart.yaml",
    )
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    # Listed here for the help only: their options come from the classes that the recipe names.
    for name, summary in TRAINER_COMMANDS.items():
        commands.add_parser(name, help=summary)
    validate_all = _add_recipe_command(
        commands,
        "validate_all",
        "Evaluate several checkpoints in turn.",
        lambda own, rest: _commands.run("validate_all", rest, own.ckpt_paths),
    )
    validate_all.add_argument(
        "--ckpt_paths", nargs="+", action="extend", default=[], metavar="PATH", help="Checkpoints, or globs of them."
    )
    _add_plan(commands, "plan")
    commands.add_parser("preprocess", help=_preprocess.SUMMARY)
    add_checkpoint_commands(commands)
    add_registry_commands(commands)

    summary = "Recipes: `config list` and `config pull` for bundled ones, `config validate` and `config convert`."
    config = commands.add_parser("config", help=summary, description=summary)
    actions = config.add_subparsers(title="actions", metavar="ACTION", required=True)
    actions.add_parser("list", help="Show the bundled recipes.").set_defaults(run=lambda _: list_recipes())
    pull = actions.add_parser("pull", help="Write a bundled recipe to NAME.yaml.")
    pull.add_argument("name", metavar="NAME", help="A name that `config list` shows.")
    pull.add_argument("--force", action="store_true", help="Replace NAME.yaml even if it differs.")
    pull.set_defaults(run=lambda options: pull_recipe(options.name, Path(), force=options.force))
    summary = "Check every phase of a recipe, without its data."
    _add_recipe_command(actions, "validate", summary, lambda _, rest: _commands.check(rest))
    summary = "Print a recipe in the native form."
    convert = _add_recipe_command(
        actions, "convert", summary, lambda own, rest: _commands.convert(rest, own.output), "convert_legacy"
    )
    convert.add_argument("-o", "--output", type=Path, metavar="FILE", help="Write it to FILE instead.")
    _add_plan(actions, "stats")
    return parser
