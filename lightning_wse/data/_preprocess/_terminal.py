"""Samples as plain text."""

import shutil
import unicodedata
from collections.abc import Iterator

from lightning_wse.data._preprocess._samples import Token, View, visible

_HEADINGS = ("position", "id", "token", "label", "loss")
_MARGIN = 12


def render(view: View) -> str:
    width = max(shutil.get_terminal_size((120, 0)).columns, 40)
    lines = [f"{visible(view.title)}: {' '.join(view.notes)}"]
    for sample in view.samples:
        lines += ["", f"{visible(sample.title)}: {sample.summary}"]
        for number, document in enumerate(sample.documents, 1):
            lines += ["", f"  --- document {number} ---"]
            lines += [
                f"  {'loss' if loss else 'no loss':<{_MARGIN - 2}}{visible(text)}" for text, loss in document.runs
            ]
            lines += _grid(document.tokens, width - _MARGIN)
    return "\n".join(lines)


def _grid(tokens: list[Token], width: int) -> Iterator[str]:
    bands: list[list[list[str]]] = []
    room = 0
    for token in tokens:
        texts = (visible(text).replace(" ", "·") for text in (token.text, token.label))
        cells = [str(token.position), str(token.id), *texts, str(token.weight)]
        size = max(map(_width, cells)) + 1
        if size > room:
            bands.append([])
            room = width
        bands[-1].append([cell + " " * (size - _width(cell)) for cell in cells])
        room -= size
    for band in bands:
        yield ""
        for heading, cells in zip(_HEADINGS, zip(*band, strict=True), strict=True):  # type: ignore[assignment]
            yield f"  {heading:<{_MARGIN - 2}}{''.join(cells)}".rstrip()


def _width(text: str) -> int:
    return sum(0 if unicodedata.combining(each) else 1 + (unicodedata.east_asian_width(each) in "WF") for each in text)
