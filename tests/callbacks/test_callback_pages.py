"""The pages about callbacks and the Trainer, against the code."""

import inspect
import re
from pathlib import Path

from lightning_wse import callbacks, loggers
from lightning_wse.trainer import _defaults

DOCS = Path(__file__).parents[2] / "docs"


def test_the_tables_have_every_class_with_its_arguments():
    page = (DOCS / "callbacks.md").read_text()
    classes = {name: getattr(module, name) for module in (callbacks, loggers) for name in module.__all__}
    assert {name for name in classes if f"`{name}" not in page} == {"LoopCallback", "Precision"}
    rows = re.findall(r"`([A-Z]\w+)\((.*?)\)`(\*?)", "\n".join(re.findall(r"^\|[^|]*", page, re.MULTILINE)))
    assert {name for name, _, star in rows if star} == set(_defaults.NAMES)
    for name, written, _ in rows:
        parameters = inspect.signature(classes[name]).parameters.values()
        real = [each.name + ("" if each.default is each.empty else f"={each.default!r}") for each in parameters]
        assert written == ", ".join(real).replace("'", '"'), name
