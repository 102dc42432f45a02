"""Reads the manual's pages: their examples, links and headings."""

import re
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
PAGES = ["README.md", *sorted(path.relative_to(ROOT).as_posix() for path in (ROOT / "docs").rglob("*.md"))]

_FENCED = re.compile(r"^( *)```(\S*)\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)
_COMMAND = re.compile(r"^ *([^#\s](?:.*\\\n)*.*)", re.MULTILINE)
# Output and diagrams.
_PICTURES = ("", "text", "mermaid")


class Example(NamedTuple):
    """A fenced block, or one command of a `sh` block."""

    page: str
    line: int
    kind: str
    text: str


def text_of(page):
    return (ROOT / page).read_text(encoding="utf-8")


def examples(page):
    text = text_of(page)
    for block in _FENCED.finditer(text):
        kind, line = block[2], text.count("\n", 0, block.start(3)) + 1
        if kind == "sh":
            for each in _COMMAND.finditer(block[3]):
                yield Example(page, line + block[3].count("\n", 0, each.start()), kind, each[1].replace("\\\n", " "))
        elif kind not in _PICTURES:
            yield Example(page, line, kind, block[3])


def prose(page):
    return _FENCED.sub("", text_of(page))


def links(page):
    """The file and the anchor of each link that stays in the repository."""
    for target in re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page))):
        path, _, anchor = target.partition("#")
        if "://" not in path:
            yield ((ROOT / page).parent / path).resolve() if path else ROOT / page, anchor


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}
