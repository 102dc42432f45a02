"""The ways to run an example. Each takes the example, and the names that its page has defined so far."""

import functools
import shlex
from pathlib import Path
from typing import NamedTuple

import yaml
from manual_pages import ROOT

from lightning_wse.cli import main


def command(line):
    program, *arguments = shlex.split(line, comments=True)
    assert program == "lightning-wse", line
    try:
        status = main(arguments)
    except SystemExit as stop:  # After help or a printed config.
        status = stop.code
    assert status == 0, line


def python(example, names):
    # The blank lines make a traceback point into the page.
    exec(compile("\n" * (example.line - 1) + example.text, ROOT / example.page, "exec"), names)


def adding(options):
    """A command, with options that shorten it."""
    return lambda example, names: command(f"{shlex.join(shlex.split(example.text, comments=True))} {options}")


def saved_as(name, *commands):
    def run(example, names):
        Path(name).write_text(example.text, encoding="utf-8")
        for each in commands:
            command(f"lightning-wse {each}")

    return run


def inside(recipe, path, action="fit"):
    """A part of a recipe. Its keys replace those of ``recipe`` under the dotted ``path``."""

    def run(example, names):
        whole = yaml.safe_load(recipe)
        section = functools.reduce(lambda outer, key: outer.setdefault(key, {}), filter(None, path.split(".")), whole)
        section |= yaml.safe_load(example.text)
        folder = f"line_{example.line}"
        if "init" in whole["trainer"]:
            whole["trainer"]["init"]["model_dir"] = folder
        Path(f"{folder}.yaml").write_text(yaml.safe_dump(whole))
        command(f"lightning-wse {action} {folder}.yaml")

    return run


class NotRun(NamedTuple):
    reason: str

    def __call__(self, example, names):
        print(f"{example.page}:{example.line} is not run: {self.reason}")


def usual(example):
    """None for an example that needs a way of its own."""
    if example.kind == "sh":
        return adding("") if example.text.startswith("lightning-wse ") else None
    return {"python": python, "yaml": saved_as("example.yaml", "config validate example.yaml")}.get(example.kind)
