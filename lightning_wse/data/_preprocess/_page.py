"""Samples as one HTML page, which has no script and loads nothing."""

from pathlib import Path

import jinja2

from lightning_wse._atomic import atomic_write
from lightning_wse.data._preprocess._samples import View, visible

_GENERATOR = '<meta name="generator" content="lightning-wse">'


def write(view: View, path: Path) -> None:
    if path.is_dir():
        raise IsADirectoryError(f"--html: {path} is a folder. Name a file, such as samples.html.")
    if path.is_file():
        with path.open("rb") as file:
            if (start := file.read(512)) and _GENERATOR.encode() not in start:
                raise FileExistsError(f"--html: {path} exists, and is not a page of samples. Name another file.")
    loader = jinja2.PackageLoader(__package__, ".")
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"visible": visible, "lines": lambda text: "\n".join(map(visible, text.split("\n")))}
    with atomic_write(path) as page:
        page.write(environment.get_template("page.html").render(view=view).encode())
