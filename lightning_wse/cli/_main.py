"""Chooses the subcommand, and turns a user's mistake into a message and an exit status."""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from lightning_wse.cli._catalog import list_recipes, pull_recipe
from lightning_wse.cli._errors import describe_mistake
from lightning_wse.cli._run import RecipeCLI

_TRAINER_COMMANDS = {
    "fit": "Train a model.",
    "validate": "Evaluate a model on its validation data.",
    "test": "Evaluate a model on its test data.",
    "predict": "Run a model on its prediction data.",
}


def main(args: Sequence[str] | None = None) -> int:
    """Run ``lightning-wse`` with ``args`` (by default the process's own) and return its exit status."""
    try:
        _dispatch(list(sys.argv[1:] if args is None else args))
    except Exception as error:
        message = describe_mistake(error)
        if message is None or sys.flags.dev_mode:
            raise
        print(f"lightning-wse: error: {message}", file=sys.stderr)
        return 2
    return 0


def _dispatch(args: list[str]) -> None:
    if args and args[0] in _TRAINER_COMMANDS:
        # `python -m` puts the working directory on the path, but a console script does not.
        if os.getcwd() not in sys.path:
            sys.path.insert(0, os.getcwd())
        RecipeCLI(args[0], args[1:], description=_TRAINER_COMMANDS[args[0]]).run()
    else:
        options = _parser().parse_args(args)
        options.run(options)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="lightning-wse",
        description="Run any LightningModule with weight streaming.",
        epilog="To start: lightning-wse config pull quickstart && lightning-wse fit quickstart.yaml",
    )
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    # Listed here for the help only: their options come from the classes that the recipe names.
    for name, summary in _TRAINER_COMMANDS.items():
        commands.add_parser(name, help=summary)

    summary = "Bundled recipes: `config list` shows them, `config pull NAME` copies one."
    config = commands.add_parser("config", help=summary, description=summary)
    actions = config.add_subparsers(title="actions", metavar="ACTION", required=True)
    actions.add_parser("list", help="Show the bundled recipes.").set_defaults(run=lambda _: list_recipes())
    pull = actions.add_parser("pull", help="Write a bundled recipe to NAME.yaml.")
    pull.add_argument("name", metavar="NAME", help="A name that `config list` shows.")
    pull.add_argument("--force", action="store_true", help="Replace NAME.yaml even if it differs.")
    pull.set_defaults(run=lambda options: pull_recipe(options.name, Path(), force=options.force))
    return parser
